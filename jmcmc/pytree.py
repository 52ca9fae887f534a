"""Frozen dataclasses that are pytrees, and helpers for the trees that users give."""

import dataclasses
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
# Concrete values often stay in NumPy, where an operation costs no compilation.
Array = jax.Array | np.ndarray
_MANY_LEAVES = 32


def static(default: Any = dataclasses.MISSING, **options: Any) -> Any:
    """Mark a field as part of the program, not an array: a name, a flag, a loop count."""
    return dataclasses.field(default=default, metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Frozen:
    """Subclasses are frozen dataclasses and pytrees. Only their constructor validates."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(
            cls,  # type: ignore[call-overload]
            frozen=True,
            eq=False,
            init="__init__" not in vars(cls),
            repr="__repr__" not in vars(cls),
        )
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        arrays = [field.name for field in fields if field.name not in fixed]
        keys = [jax.tree_util.GetAttrKey(name) for name in arrays]

        def flatten(node: Frozen) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(node)
            return [values[name] for name in arrays], tuple([values[name] for name in fixed])

        def flatten_with_keys(node: Frozen) -> tuple[Iterable[Any], tuple[Any, ...]]:
            children, settings = flatten(node)
            return list(zip(keys, children, strict=True)), settings

        def unflatten(settings: tuple[Any, ...], children: Iterable[Any]) -> Frozen:
            node = object.__new__(cls)
            vars(node).update(zip(arrays + fixed, (*children, *settings), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A field that is newer than a pickle takes its default."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        vars(self).update({f.name: f.default for f in fields if f.name not in state}, **state)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        node = object.__new__(type(self))
        vars(node).update(vars(self), **changes)
        return node


def select(condition: Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`jnp.where` over two trees, with one scalar condition."""
    condition = computed_once(condition, chosen)
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)


def computed_once(value: Any, users: PyTree) -> Any:
    """`value`, which XLA would otherwise compute again, and compile again, for each of `users`."""
    many = len(jax.tree.leaves(users)) > _MANY_LEAVES
    return jax.lax.optimization_barrier(value) if many else value


def take(tree: PyTree, index: Any) -> PyTree:
    """Index every leaf's leading axis."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def repeat_rows(tree: PyTree, rows: int) -> PyTree:
    """Give every leaf a leading axis of so many copies."""
    xp = namespace(tree)
    return jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (rows, *xp.shape(leaf))), tree)


def with_row(tree: PyTree, row: jax.Array | int | slice, new: PyTree) -> PyTree:
    """`tree`, with that row of each leaf set from `new`."""
    return jax.tree.map(lambda rows, leaf: rows.at[row].set(leaf), tree, new)


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is abstract, so that nothing can be read from it or raised about it."""
    kinds = set(map(type, jax.tree.leaves(tree)))
    return any(issubclass(kind, jax.core.Tracer) for kind in kinds)


def on_host(array: Any) -> bool:
    """Whether NumPy can read `array` where it lies: it is not traced, nor on an accelerator."""
    if isinstance(array, jax.core.Tracer):
        return False
    return not isinstance(array, jax.Array) or all(d.platform == "cpu" for d in array.devices())


def namespace(tree: PyTree) -> ModuleType:
    """NumPy for concrete values, where each eager JAX operation would cost a compilation."""
    return jnp if is_traced(tree) else np


def is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def as_array(value: Any, what: str) -> Any:
    """`value` with the dtype that JAX would give it, kept on the host if it is there."""
    if isinstance(value, jax.Array):
        return value.astype(value.dtype) if jax.typeof(value).weak_type else value
    if is_traced(value):
        return as_array(jnp.asarray(value), what)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{what} must hold real numbers, but got {value!r}.")
    converted = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind != "f" and (converted != array).any():
        raise ValueError(f"{what} does not fit in {converted.dtype}. Turn on jax_enable_x64.")
    return converted


def as_arrays(tree: PyTree, what: str) -> PyTree:
    """A tree of arrays. A list of numbers, nested or not, is one array, as it is for NumPy."""

    def is_numbers(node: Any) -> bool:
        return (
            isinstance(node, list)
            and len(node) > 0
            and all(isinstance(item, int | float | np.generic) or is_numbers(item) for item in node)
        )

    return jax.tree.map(lambda leaf: as_array(leaf, what), tree, is_leaf=is_numbers)


def leaf_names(tree: PyTree, root: str = "x") -> list[str]:
    """Readable names in leaf order, such as `tau` and `layer.weight`. A lone array is `root`."""
    names = []
    for path, _ in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        names.append(f"{root}.{name}" if name[:1].isdigit() else name or root)
    return names


def entry_name(tree: PyTree, index: int) -> str:
    """The name of entry `index` of the flattened tree, such as `beta[2]`."""
    for name, leaf in zip(leaf_names(tree), jax.tree.leaves(tree), strict=True):
        if index < leaf.size:
            where = ", ".join(map(str, np.unravel_index(index, leaf.shape)))
            return f"{name}[{where}]" if where else name
        index -= leaf.size
    raise IndexError(index)


def describe(position: PyTree) -> str:
    """A concrete position on one short line."""
    return ", ".join(
        f"{name} = {np.array2string(np.asarray(leaf), precision=4, threshold=8, separator=', ')}"
        for name, leaf in zip(leaf_names(position), jax.tree.leaves(position), strict=True)
    ).replace("\n", "")


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def to_bits(leaf: Any) -> Any:
    """A key's words. Any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def from_bits(words: Any, like: Any) -> Any:
    """Undo `to_bits(like)`."""
    return jax.random.wrap_key_data(words, dtype=like.dtype) if is_key(like) else words
