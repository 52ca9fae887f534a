"""BlackJAX and NumPyro: warm-up and sampling as one function of a key, ready for one `jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.unconstrain import Unconstrained


def blackjax_nuts(
    key: jax.Array, target: Unconstrained, metric: str, warmup: int, draws: int
) -> jax.Array:
    """One chain, with the metric "fisher_diag", "welford_dense" or "low_rank"."""
    import blackjax
    from blackjax.adaptation.base import get_filter_adapt_info_fn as keep_only

    warmup_key, key = jax.random.split(key)
    if metric == "low_rank":
        record = keep_only(state_keys={"position"}, adapt_state_keys={"mu_star"})
        adaptation = blackjax.window_adaptation_low_rank(
            blackjax.nuts, target.logdensity, adaptation_info_fn=record
        )
        (_, settings), trace = adaptation.run(warmup_key, target.start, warmup)
        # Its own restart, from mu_star, lands far out on kidiq and sblrc and spoils those runs.
        state = blackjax.nuts.init(trace.state.position[-1], target.logdensity)
    else:
        adaptation = blackjax.staged_adaptation(
            blackjax.nuts, target.logdensity, metric, adaptation_info_fn=keep_only()
        )
        (state, settings), _ = adaptation.run(warmup_key, target.start, warmup)
    step = blackjax.nuts(target.logdensity, **settings).step
    return _positions(step, state, jax.random.split(key, draws))


def numpyro_nuts(
    key: jax.Array, target: Unconstrained, metric: str, warmup: int, draws: int
) -> jax.Array:
    """One chain, with the metric "diag" or "dense"."""
    from numpyro.infer import NUTS

    kernel = NUTS(potential_fn=lambda x: -target.logdensity(x), dense_mass=metric == "dense")

    def step(state: Any, _: None) -> tuple[Any, jax.Array]:
        state = kernel.sample(state, (), {})
        return state, state.z

    state = kernel.init(key, warmup, target.start, (), {})
    return jax.lax.scan(step, state, length=warmup + draws)[1][warmup:]


def blackjax_chees(
    key: jax.Array, target: Unconstrained, chains: int, warmup: int, draws: int
) -> jax.Array:
    """All chains (chain, draw, size), tuned together by ChEES."""
    import blackjax
    import optax
    from blackjax.adaptation.base import get_filter_adapt_info_fn as keep_only

    adaptation = blackjax.chees_adaptation(
        target.logdensity, chains, adaptation_info_fn=keep_only(), mass_matrix_estimation="diagonal"
    )
    warmup_key, key = jax.random.split(key)
    starts, optimiser = jnp.tile(target.start, (chains, 1)), optax.adam(0.1, b1=0, b2=0.95)
    (states, settings), _ = adaptation.run(warmup_key, starts, 0.1, optimiser, warmup)
    step = jax.vmap(blackjax.dhmc(target.logdensity, **settings).step)
    return _positions(step, states, jax.random.split(key, (draws, chains))).swapaxes(0, 1)


NUTS = {"blackjax": blackjax_nuts, "numpyro": numpyro_nuts}


def _positions(step: Callable, state: Any, keys: jax.Array) -> jax.Array:
    def advance(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        state, _ = step(key, state)
        return state, state.position

    return jax.lax.scan(advance, state, keys)[1]
