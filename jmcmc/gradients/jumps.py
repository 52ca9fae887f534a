"""Find discontinuities of f or the log-density that move with the parameters.

Mass crosses such a jump, and no frozen draw can tell. Each end of a segment is evaluated on its
own branches and on those of the other end. The two *gaps* are 0 if no suspect switches between
the ends, and both are the height of a jump if there is one. At a kink they shrink with the
segment. So screen many segments, and bisect the likeliest to the resolution of floats.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jmcmc.gradients.batches import map_in_batches
from jmcmc.gradients.branches import PARAMETERS, Marked, Source, mark
from jmcmc.gradients.continuation import evaluate, guided
from jmcmc.gradients.forward import with_forward_mode
from jmcmc.gradients.lines import NUDGE, Integrand, Lines, irregular, under_nudges
from jmcmc.pytree import PyTree, take

_BISECTED = 64
_HALVINGS = 24
# Half the segments are whole lines. The rest are halved up to so many times, to isolate a jump.
_SHORTEST = 10
# Rounding is measured at so many points on each side of a jump, this share of a line apart.
_PROBES, _PROBE_SPACING = 8, 2.0**-12
# Gaps that differ by less than this share count as equal.
_EQUAL = 0.1
# A solver's jumps are its error if each is under the first share of the function's sd among the
# draws, and if they sum to under the second share of what a parameter does to it.
_SOLVER_JUMP, _SOLVER_SUM = 0.1, 0.01

Function = Callable[[Integrand, PyTree], jax.Array]


def density_jumps(
    model: Integrand, lines: Lines, varied: Sequence[int], transport: bool, order: int = 0
) -> jax.Array:
    """For each of the `varied` leaves, whether it moves a jump in this derivative of log p."""
    search = _Search.of(lambda m, x: m.target(x)[None], model, lines, varied, transport, order)
    if search is None:
        return jnp.zeros(len(varied), bool)
    negligible, vanished = lines.levels(lines.spaced(_BISECTED).heights(model.target, 0))
    return search._replace(negligible=negligible, vanished=None if order else vanished).run(lines)


def f_jumps(
    model: Integrand, lines: Lines, varied: Sequence[int], transport: bool, order: int = 0
) -> jax.Array:
    """For each of the `varied` leaves, whether it moves a jump in this derivative of f."""

    def flat(model: Any, position: PyTree) -> jax.Array:
        return ravel_pytree(model.f(position))[0]

    search = model.f and _Search.of(flat, model, lines, varied, transport, order)
    return search.run(lines) if search else jnp.zeros(len(varied), bool)


class _Bracket(NamedTuple):
    """Two fractions of a line, the function there, and its gaps. The ends are the last axis."""

    ends: jax.Array
    values: jax.Array
    gaps: jax.Array
    # False where a branch is undefined at the other end, so a gap is the function's whole change.
    exact: jax.Array

    @property
    def height(self) -> jax.Array:
        """What both gaps agree on."""
        agree = jnp.sign(self.gaps).prod(-1) > 0
        return jnp.where(agree, abs(self.gaps).min(-1), 0)

    @property
    def jump(self) -> jax.Array:
        """The change that is due to suspects, once the ends are too close for any other."""
        change = abs(self.values[..., 1] - self.values[..., 0])
        return jnp.minimum(change, abs(self.gaps).max(-1))

    @property
    def rounding(self) -> jax.Array:
        floats = jnp.finfo(self.values.dtype)
        return 4 * floats.eps * abs(self.values).max(-1) + floats.tiny

    @property
    def evenness(self) -> jax.Array:
        """The height over the difference of the gaps, which is large for jumps alone."""
        slack = abs(self.gaps[..., 1] - self.gaps[..., 0]) + self.rounding
        ratio = (self.height + 1e-3 * abs(self.gaps).sum(-1)) / slack
        return jnp.nan_to_num(jnp.where(self.exact, ratio, jnp.minimum(ratio, 1)))


class _Search(NamedTuple):
    """The search of one function, from `(model, position)` to a vector.

    Attributes:
        carried: whether draws move in a way that nudging the model does not show.
        negligible: a log-density under which no jump matters.
        vanished: if the function is the log-density, the level that stands for minus infinity.
    """

    marked: Marked
    model: Integrand
    varied: Sequence[int]
    carried: bool
    negligible: jax.Array | None = None
    vanished: jax.Array | None = None

    @staticmethod
    def of(
        function: Function,
        model: Integrand,
        lines: Lines,
        varied: Sequence[int],
        transport: bool,
        order: int,
    ) -> "_Search | None":
        """`None` if the program has no suspect."""
        position = take(lines.positions, 0)
        sources = model.sources(position, varied, transport)
        for _ in range(order):
            function = functools.partial(_directional_derivative, function, sources)
        marked = mark(jax.make_jaxpr(function)(model, position), sources)
        if Source.SUSPECT not in marked.sources:
            return None
        values_move = PARAMETERS in sources[len(jax.tree.leaves(model)) :]
        return _Search(marked, model, varied, transport or values_move)

    def run(self, everywhere: Lines) -> jax.Array:
        lines, entries, first, spread = self._screen(everywhere)
        # The least share of a line that floats resolve.
        starts = everywhere.starts
        grain = jnp.nanmax(jnp.finfo(starts.dtype).eps * abs(starts).max(0) / starts.std(0))
        last, summed = self._bisect(lines, entries, first)
        noise = self._map(self._noise, 2 * _PROBES, lines, entries, last.ends, grain)
        isolated, summed = last.jump > noise + last.rounding, summed > 4 * noise
        if self.negligible is not None:
            sides = last.values
            if self.vanished is None:
                sides = lines.heights(self.model.target, last.ends[:, 0])[:, None]
            matters = sides.max(1) > self.negligible
            isolated, summed = isolated & matters, summed & matters

        moved = jnp.full(len(self.varied), (isolated | summed).any())
        if not self.carried:
            widened = last._replace(ends=last.ends + 8 * grain * jnp.array([-1, 1], grain.dtype))
            moved = self._moved(lines, entries, widened, isolated) | (summed & ~isolated).any()
        if Source.SOLVER in self.marked.sources:
            largest = jnp.where(isolated, last.jump / spread[entries], 0).max()
            small = (largest < _SOLVER_JUMP) & ~summed.any()
            moved &= ~self._is_solver_error(everywhere, largest * spread, moved.any() & small)
        return moved

    def _map(self, function: Callable[..., Any], calls: int, lines: Lines, *rest: Any) -> Any:
        """`function` on each line, with that line's part of any argument that is no scalar."""
        cost = self.model.target.cost + (self.model.f.program.cost if self.model.f else 0)
        rows = [x if jnp.ndim(x) else jnp.full(len(lines.starts), x) for x in rest]
        return map_in_batches(function, calls * cost, lines, *rows)

    def _read(self, line: Lines, fraction: jax.Array, model: Integrand) -> jax.Array:
        position, term = line.at(model.target, fraction.astype(line.starts.dtype))
        (values,) = evaluate(self.marked, *jax.tree.leaves((model, position)))
        if self.vanished is not None:
            # A solver may fail at rare points. `boundaries` finds a region of failures.
            floor = np.nan if Source.SOLVER in self.marked.sources else self.vanished
            values = jnp.where(values + term < self.vanished, floor, values + term)
        return jnp.where(jnp.isfinite(values) & (term < np.inf), values, np.nan)

    def _bracket(self, line: Lines, ends: jax.Array, entry: Any = None) -> _Bracket:
        """For one entry of the function, or with a leading axis for all of them."""
        read = guided(lambda fraction: self._read(line, fraction, self.model), (0, 1, 1, 0))
        found = read(jnp.tile(ends, 2))
        near, far, near_as_far, far_as_near = found if entry is None else found[:, entry]
        gaps = jnp.stack([near_as_far - near, far - far_as_near], -1)
        filled = jnp.where(jnp.isnan(gaps), jnp.nan_to_num(far - near)[..., None], gaps)
        values = jnp.stack([near, far], -1)
        ends = jnp.broadcast_to(ends, values.shape)
        return _Bracket(ends, values, filled, ~jnp.isnan(gaps).any(-1))

    def _screen(self, lines: Lines) -> tuple[Lines, jax.Array, _Bracket, jax.Array]:
        """The likeliest lines, with the entry and the bracket on each; and all entries' sds."""

        def likeliest(line: Lines, length: jax.Array) -> tuple[jax.Array, _Bracket, jax.Array]:
            bracket = self._bracket(line, jnp.stack([0 * length, length]))
            entry = bracket.evenness.argmax()
            return entry, take(bracket, entry), bracket.values[:, 0]

        numbers = np.arange(len(lines.starts))
        lengths = 0.5 ** (numbers % 2 * (1 + numbers // 2 % _SHORTEST))
        entries, brackets, values = self._map(
            likeliest, 4, lines, lengths.astype(lines.starts.dtype)
        )
        chosen = jax.lax.top_k(brackets.evenness, _BISECTED)[1]
        return take(lines, chosen), entries[chosen], take(brackets, chosen), jnp.nanstd(values, 0)

    def _bisect(
        self, lines: Lines, entries: jax.Array, first: _Bracket
    ) -> tuple[_Bracket, jax.Array]:
        """The last brackets, and the largest sum of many jumps that was met on the way.

        Steps too small to tell from rounding show in their sum. It is even, and is shared out
        between the halves of a bracket, whereas that of kinks falls faster than the width.
        """

        def halve(line: Lines, entry: jax.Array, *whole: jax.Array) -> tuple[_Bracket, jax.Array]:
            bracket = _Bracket(*whole)
            marks = jnp.insert(bracket.ends, 1, bracket.ends.mean())
            halves = jax.vmap(lambda ends: self._bracket(line, ends, entry))(
                jnp.stack([marks[:2], marks[1:]])
            )
            parts, total = halves.gaps.sum(-1), bracket.gaps.sum()
            adds_up = (abs(parts.sum() - total) < _EQUAL * abs(total)) & (parts / total > 0.2).all()
            even = jnp.minimum(halves.evenness.min(), bracket.evenness) > 1 / _EQUAL
            return take(halves, abs(parts).argmax()), (adds_up & even) * halves.height.min()

        def step(_: object, loop: tuple[_Bracket, jax.Array, jax.Array]) -> Any:
            brackets, earlier, largest = loop
            brackets, summed = self._map(halve, 8, lines, entries, *brackets)
            # Twice running, since kinks of both signs can add up once by chance.
            return brackets, summed, jnp.maximum(largest, jnp.minimum(earlier, summed))

        nothing = jnp.zeros_like(first.height)
        halvings = first.gaps.any() * _HALVINGS
        last, _, largest = jax.lax.fori_loop(0, halvings, step, (first, nothing, nothing))
        return last, largest

    def _noise(self, line: Lines, entry: jax.Array, ends: jax.Array, grain: jax.Array) -> jax.Array:
        """A bound on rounding, from fourth differences along the branch on each side."""
        spacing = jnp.maximum(_PROBE_SPACING, 4 * grain)
        fractions = ends[:, None] + spacing * np.outer([-1, 1], np.arange(_PROBES))
        guides = (0,) * _PROBES + (_PROBES,) * _PROBES
        read = guided(lambda fraction: self._read(line, fraction, self.model), guides)
        values = read(fractions.ravel())[:, entry].reshape(2, _PROBES)
        rough, slope = (jnp.nan_to_num(abs(jnp.diff(values, n))).max() for n in (4, 1))
        return 2 * rough + 4 * slope * grain / spacing

    def _moved(
        self, lines: Lines, entries: jax.Array, brackets: _Bracket, isolated: jax.Array
    ) -> jax.Array:
        """For each leaf, whether it takes any of the `isolated` jumps out of its bracket."""

        def heights(nudged: Integrand) -> jax.Array:
            found = self._map(
                self._replace(model=nudged)._bracket, 4, lines, brackets.ends, entries
            )
            return jnp.where(jnp.isnan(found.values).any(1), np.nan, abs(found.gaps).max(1))

        # The large nudge is for a jump that moves slowly. It could make a solver raise.
        large = () if Source.SOLVER in self.marked.sources else (1, -1)
        sizes, height = (0, NUDGE, -NUDGE, *large), brackets.jump
        found = under_nudges(heights, self.model, self.varied, sizes, isolated.any(), height)
        crowded = abs(found[:, 0] - height) > height / 2
        # A jump whose height is nudged to nothing in one direction has not moved.
        gone = (
            (found[:, 1:] < _EQUAL * height).reshape(len(found), -1, 2, len(height)).all(2).any(1)
        )
        return (isolated & (gone | crowded)).any(1)

    def _is_solver_error(self, lines: Lines, largest: jax.Array, wanted: jax.Array) -> jax.Array:
        """For each leaf, whether the jumps that it takes past the draws add up to very little."""

        def adds_little(nudged: Integrand) -> jax.Array:
            def changes(line: Lines) -> jax.Array:
                def read(shifted: jax.Array) -> jax.Array:
                    model = jax.tree.map(
                        lambda new, old: old if new is old else jnp.where(shifted, new, old),
                        *(nudged, self.model),
                    )
                    return self._read(line, shifted * NUDGE * self.carried, model)

                before, after, smooth = guided(read, (0, 1, 0))(jnp.array([False, True, True]))
                # A gap far above any jump is the solver failing on steps that are not its own.
                gaps = jnp.where(abs(after - smooth) < 2 * largest, after - smooth, 0)
                return jnp.nan_to_num(jnp.stack([gaps, abs(after - before)]))

            jumped, changed = self._map(changes, 3, lines).sum(0)
            return (abs(jumped) <= _SOLVER_SUM * changed).all() & changed.any()

        found = under_nudges(
            adds_little, self.model, self.varied, [NUDGE], wanted, jnp.bool_(False)
        )
        return found[:, 0]


def _directional_derivative(
    function: Function, sources: list[Source], model: Integrand, position: PyTree
) -> jax.Array:
    """Along an irregular direction in all that the parameters move. A kink is a jump in this."""
    leaves, structure = jax.tree.flatten((with_forward_mode(model), position))

    def moved(distance: jax.Array) -> jax.Array:
        shifted = [
            leaf + (distance / (1 + n) ** 0.5).astype(leaf.dtype) * irregular(leaf)
            if PARAMETERS in source
            else leaf
            for n, (leaf, source) in enumerate(zip(leaves, sources, strict=True))
        ]
        return function(*structure.unflatten(shifted))

    return jax.jvp(moved, (jnp.zeros(()),), (jnp.ones(()),))[1]
