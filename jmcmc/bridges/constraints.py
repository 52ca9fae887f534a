"""NumPyro's constraints as supports."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from jmcmc.core import support as supports
from jmcmc.core.support import Shape, Support
from jmcmc.pytree import is_traced, static
from jmcmc.tracing.staging import Staged, stage

# How far a point may move on a trip through its coordinates, as a share of its largest entry.
_ROUND_TRIP = 1e-3
_OWN = {
    type(constraints.real): supports.real,
    type(constraints.positive): supports.positive,
    type(constraints.nonnegative): supports.positive,
    type(constraints.softplus_positive): supports.positive,
    type(constraints.boolean): supports.integer(0, 1),
    type(constraints.simplex): supports.simplex,
    type(constraints.ordered_vector): supports.ordered,
    type(constraints.corr_cholesky): supports.correlation_cholesky,
}
_RANGES = (
    constraints.greater_than,
    constraints.less_than,
    constraints.interval,
    constraints.integer_greater_than,
    constraints.integer_interval,
)


class Bijected(Support):
    """The image of one of NumPyro's bijections, for a leaf of one shape."""

    forward: Staged
    inverse: Staged
    name: str = static()
    is_triangular: bool = static()
    has_unit_diagonal: bool = static()
    is_entrywise: ClassVar[bool] = False

    def check(self, name: str, leaf: Any) -> None:
        if leaf.shape != (shape := self.forward.shape()[0].shape):
            raise ValueError(f"The model's {name} has shape {shape}, but got {leaf.shape}.")

    # NumPyro's own test may take eigenvalues, and has tolerances too tight for float32.
    def contains(self, x: jax.Array) -> jax.Array:
        free = self.unconstrain(x)
        returns = abs(self.constrain(free)[0] - x) <= _ROUND_TRIP * abs(x).max()
        return jnp.isfinite(free).all() & returns.all()

    def free_shape(self, shape: Shape) -> Shape:
        return self.inverse.shape().shape

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, log_jacobian = self.forward(z)
        if self.has_unit_diagonal:
            x = jnp.where(np.eye(x.shape[-1], dtype=bool), 1, x)  # Or its rounding is diagnosed.
        return x, log_jacobian

    def unconstrain(self, x: jax.Array) -> jax.Array:
        return self.inverse(jnp.asarray(x))

    def movable(self, shape: Shape) -> np.ndarray:
        if self.is_triangular or self.has_unit_diagonal:
            return np.broadcast_to(np.tri(shape[-1], k=-self.has_unit_diagonal, dtype=bool), shape)
        return np.full(shape, self.inverse.shape().size > 0)

    def __repr__(self) -> str:
        return self.name


def entrywise(constraint: Any) -> Any:
    """The constraint without the wrapper that only regroups its axes."""
    is_wrapped = isinstance(constraint, constraints.independent)
    return constraint.base_constraint if is_wrapped else constraint


def bounds(constraint: Any) -> dict[str, Any]:
    """The `low` and `high` of a range, as far as it has them."""
    if not isinstance(constraint, _RANGES):
        return {}
    ends = {"low": "lower_bound", "high": "upper_bound"}
    return {
        end: getattr(constraint, name) for end, name in ends.items() if hasattr(constraint, name)
    }


def between(is_discrete: bool, ends: dict[str, Any]) -> Support:
    make = supports.integer if is_discrete else supports.interval
    return make(ends.get("low"), ends.get("high"))


def fixed_support(name: str, constraint: Any, like: jax.ShapeDtypeStruct) -> Support:
    """The support of site `name`, leaving out any bounds that are not known before it runs."""
    # Our own simplex and Cholesky factor refuse the size at which they are a single point.
    if type(constraint) in _OWN and not (constraint.event_dim and like.shape[-1] == 1):
        return _OWN[type(constraint)]
    if ends := bounds(constraint):
        known = {end: bound for end, bound in ends.items() if not is_traced(bound)}
        return between(constraint.is_discrete, known)
    if isinstance(constraint, type(constraints.sphere)):
        raise ValueError(
            f"Site {name!r} lies on a sphere, which has no unconstrained coordinates. Use "
            "ProjectedNormal with numpyro.infer.reparam.ProjectedNormalReparam."
        )
    try:
        transform = biject_to(constraint)
    except NotImplementedError:
        transform = None
    if transform is None or is_traced(transform) or constraint is constraints.complex:
        raise ValueError(
            f"Site {name!r} has the support {constraint}, which jmcmc cannot move in. Observe the "
            "site, or build it from sites with simpler supports."
        )

    def forward(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, steps = transform.call_with_intermediates(z)
        return x, transform.log_abs_det_jacobian(z, x, steps).sum()

    inverse = stage(transform.inv, like)
    return Bijected(
        stage(forward, inverse.shape()),
        inverse,
        str(constraint),
        isinstance(constraint, type(constraints.lower_cholesky)),
        isinstance(constraint, type(constraints.corr_matrix)),
    )
