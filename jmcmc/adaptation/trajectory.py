"""How long a Hamiltonian trajectory should be.

In white coordinates a Gaussian direction of sd s oscillates with period 2 pi s, and a quarter of
that carries a draw to an independent one. So the length follows the widest direction.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import fisher
from jmcmc.adaptation.fisher import Draw
from jmcmc.adaptation.metric import Diagonal, matmul
from jmcmc.core.adapter import Adapter, Settings, Window
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import State
from jmcmc.core.target import Target, float_dtype
from jmcmc.pytree import PyTree, static

# As many as Stan's default tree depth allows.
MAX_STEPS = 1024
# Enough to find a direction that is twice as wide as the rest among thousands.
_POWER_ITERATIONS = 8
# The width that noise alone gives a round target.
_ROUND_ENOUGH = 1.15
# A little over a quarter period, which makes up for the draws that rejections repeat.
_ROUND_LENGTH = 1.75
# A round number, not optimised. docs/warmup.md has what repeats gain.
_MOST_REPEATS = 3
# Recording a draw of a few chains and judging it take about as long as this many operations.
_DRAW_OVERHEAD = 30_000


class TrajectoryLength(Adapter):
    """Learn the integration time of a Hamiltonian `jm.Unconstrained` sampler with unit momentum.

    Args:
        setting: the name of the sampler's field.
        metric: the name of its field that holds a `Metric`, if it has one.
    """

    value: jax.Array
    setting: str = static()
    metric: str | None = static()

    def __init__(self, setting: str, metric: str | None = None) -> None:
        vars(self).update(setting=setting, metric=metric, value=None)

    def settings(self) -> Settings:
        return {self.setting: self.value}

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        return self.replace(value=np.asarray(_ROUND_LENGTH, float_dtype(position)))

    def init(self, sampler: Sampler, target: Target, state: State) -> Draw:
        return Draw.at(target, state)

    def update(self, target: Target, state: State, adaptation: Draw) -> Draw:
        return Draw.at(target, state)

    def end_window(
        self, sampler: Sampler, adaptation: Draw, history: Draw, window: Window
    ) -> tuple[Self, Draw]:
        identity = Diagonal(jnp.ones_like(adaptation.coordinates[0]))
        metric = identity if self.metric is None else getattr(sampler, self.metric)
        return self.taking(fisher.measure(metric, history, window), window), adaptation

    def taking(self, fit: fisher.MetricFit, window: Window) -> Self:
        """With the length that suits a window's draws.

        :meta private:
        """
        new = length(width(fit, window))
        # The last window is the shortest of the late ones, so it only confirms the one before.
        return self.replace(value=jnp.where(window.end >= 1, jnp.maximum(new, self.value), new))


def width(fit: fisher.MetricFit, window: Window) -> jax.Array:
    """The largest sd of a window's white draws, in any direction.

    The widest direction is found in half of the chains and measured in the rest. On the same
    draws, noise alone would make it 1 + sqrt(d / n) wide. A lone chain is split in time.
    """
    white, rows = fit.white, len(window.filled)
    chains = len(white) // rows
    if chains > 1:
        held_out = jnp.repeat(jnp.arange(chains) % 2 == 1, rows) & jnp.tile(window.filled, chains)
    else:
        held_out = window.filled & (2 * jnp.arange(rows) >= window.filled.sum())

    def sharpen(_: jax.Array, direction: jax.Array) -> jax.Array:
        image = matmul(jnp.where(held_out, 0, matmul(white, direction)), white)
        return image / (jnp.linalg.norm(image) + jnp.finfo(white.dtype).tiny)

    direction = jax.lax.fori_loop(0, _POWER_ITERATIONS, sharpen, white[0])
    along = matmul(white, direction)
    along -= along.mean(where=held_out)
    force = matmul(fit.gradients, fit.metric.matvec(direction))
    variance, covariance = (along * jnp.stack([along, force])).mean(1, where=held_out)
    sd = jnp.nan_to_num(fisher.corrected_sd(jnp.sqrt(variance), covariance))
    return jnp.maximum(sd, fit.widest)


def length(width: jax.Array) -> jax.Array:
    """A quarter period, and up to twice that where the metric could not make the target round.

    Such a target is curved or heavy-tailed. Longer paths cost no more for each effective draw
    there, and they reach its tails.
    """
    return _ROUND_LENGTH * width * jnp.clip(1 + 2.5 * (width - _ROUND_ENOUGH), 1, 2)


def leapfrog_cost(density_cost: int, dimension: int) -> int:
    """Roughly the operations in a leapfrog step of a small model, whose metric is dense."""
    return density_cost + 2 * dimension**2


def may_repeat(cost: int) -> bool:
    """Whether `repeats` could give more than one, for leapfrog steps of this cost."""
    return cost * 16 <= _DRAW_OVERHEAD


def repeats(length: jax.Array, work: jax.Array, curvature_varies: jax.Array) -> jax.Array:
    """How many trajectories a draw should be, if one for each chain takes `work` operations.

    One does for a round target. On any other, more are taken while they cost less than the draw.
    """
    curved = curvature_varies | (length > _ROUND_LENGTH * _ROUND_ENOUGH)
    return jnp.clip(curved * _DRAW_OVERHEAD / work, 1, _MOST_REPEATS).astype(np.uint32)


def step_limit(length: jax.Array, force: jax.Array, window: Window) -> jax.Array:
    """The most leapfrog steps that are worth taking next, where the force is typically `force`.

    Early on, the metric is too poor for long paths to pay. And steps so short that the force hardly
    acts cannot be what is rejected: boundaries and discontinuities are, and need shorter paths.
    """
    early = 4 * 2 ** (16 * window.end)
    return jnp.clip(jnp.minimum(16 * length * force, early), 1, MAX_STEPS)


def jittered(length: jax.Array, count: jax.Array) -> jax.Array:
    """The length that all chains share at a step. Golden-ratio strides spread it evenly.

    Paths of a half period only flip a round direction's sign, so longer ones vary more.
    """
    turn = (count * jnp.uint32(0x9E3779B9)).astype(jnp.int32).astype(length.dtype) * 2.0**-31
    return length + turn * jnp.clip(length - 1.1, 0.3 * length, 0.7 * length)
