"""The options of `jm.sample`, and its contracts on reproducibility, data and composition."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jmcmc as jm
from jmcmc.engines import scan
from jmcmc.tracing.staging import stage
from tests.checks import assert_moments, assert_trees_equal, doubtful, key
from tests.contract_cases import SMOOTH

INIT = {"a": 1.0, "b": [0.0, 0.0]}
shift = np.zeros(1)


def smooth(init=INIT, sampler=None, **options):
    return doubtful(key(), SMOOTH.logdensity, init, sampler, support=SMOOTH.support, **options)


def walk(**options):
    return smooth(**{"sampler": jm.Metropolis(0.5), "warmup": 0, **options})


@pytest.mark.quick
@pytest.mark.parametrize("engine", ["scan", "fused"])
def test_the_same_bits_whatever_the_chunking(engine, capsys):
    whole, pieces = (
        smooth(engine=engine, draws=990),
        smooth(engine=engine, draws=990, progress=True),
    )
    assert_trees_equal(
        (whole.draws, whole.info, whole.state), (pieces.draws, pieces.info, pieces.state)
    )
    assert "1290/1290" in capsys.readouterr().err
    assert whole.ok and whole.engine == engine and whole.draws["b"].shape == (4, 990, 2)
    assert_moments(whole.draws["a"], 3, 3**0.5, within=0.3)
    for statistic, function in [
        (whole.mean, lambda x: x.mean((0, 1))),
        (whole.sd, lambda x: x.std((0, 1), ddof=1)),
        (whole.mcse, jm.diagnostics.mcse),
        (whole.ess, jm.diagnostics.ess_bulk),
        (whole.ess_tail, jm.diagnostics.ess_tail),
        (whole.rhat, jm.diagnostics.rhat),
    ]:
        np.testing.assert_allclose(
            statistic["b"], function(np.asarray(whole.draws["b"])), rtol=1e-3
        )


def test_a_step_depends_on_the_key_the_chain_and_the_count_alone():
    plain = walk(draws=60)
    thinned, more = walk(draws=20, thin=3, keep=lambda p: p["b"].sum()), walk(draws=60, chains=7)
    np.testing.assert_allclose(thinned.draws, plain.draws["b"][:, 2::3].sum(-1), rtol=1e-4)
    np.testing.assert_allclose(more.draws["b"][:4], plain.draws["b"], rtol=1e-4)
    carried_on = walk(init=walk(draws=30), draws=30)
    np.testing.assert_allclose(
        carried_on.draws["b"], plain.draws["b"][:, 30:], rtol=1e-3, atol=1e-4
    )


def test_carrying_on_keeps_the_tuning_and_recomputes_what_was_cached():
    def target(centre):
        return lambda x: stats.norm.logpdf(x, centre, 2).sum() + 100 * centre.sum()

    first = jm.sample(key(), target(np.ones(1)), 0.0, chains=6)
    for sampler in (None, jm.HMC()):
        second = jm.sample(key(), target(np.zeros(1)), first, sampler)
        assert_trees_equal(second.kernel.sampler, first.kernel.sampler)
        assert (second.state.count == first.state.count + 1000).all()
        assert_moments(second.draws, 0, 2)
    with pytest.raises(ValueError, match="run of 6 chains"):
        jm.sample(key(), target(np.zeros(1)), first, chains=2)


def test_carrying_on_never_swaps_a_new_proposal_for_an_old_one():
    def sampler(jump):
        return jm.Gibbs(jm.Cycle(jm.Metropolis(), jm.Metropolis(propose=lambda key, x: jump - x)))

    def run(init, jump, **options):
        return doubtful(key(), lambda x: -x @ x, init, sampler(jump), engine="scan", **options)

    first = run(np.zeros(2), 1.0, draws=10)
    second = run(first, 2.0, draws=10, warmup=0).kernel.sampler
    assert_trees_equal(second.rows, first.kernel.sampler.rows)
    propose = second.samplers[0].samplers[1].propose
    assert propose(np.zeros(2, np.float32), key(), np.float32(0.5))[0] == 1.5


def test_running_statistics_agree_with_stored_draws():
    stored, streamed = walk(draws=50_000), walk(draws=50_000, store=False, progress=True)
    assert streamed.draws is None and streamed.ok
    np.testing.assert_allclose(streamed.mean["b"], stored.mean["b"], rtol=1e-4)
    np.testing.assert_allclose(streamed.sd["b"], stored.sd["b"], rtol=1e-4)
    np.testing.assert_allclose(streamed.mcse["b"], stored.mcse["b"], rtol=0.4)
    traced = jax.jit(lambda: walk(draws=50_000, store=False, progress=True))()
    np.testing.assert_allclose(traced.mean["b"], stored.mean["b"], rtol=1e-4)


@pytest.mark.quick
def test_fifty_data_sets_compile_once_and_each_gets_its_own_posterior(compilations):
    def sample(data, scale):
        def logdensity(x):
            return stats.norm.logpdf(data, x).sum()

        return jm.sample(key(), logdensity, 0.0, jm.Metropolis(scale), draws=2000)

    sets = np.random.default_rng(0).normal(np.arange(50)[:, None], size=(50, 9))
    sample(sets[0], 0.7)
    with compilations() as compiled:
        results = [sample(data, 0.7 + n / 1000) for n, data in enumerate(sets)]
    assert not compiled
    assert_moments(np.stack([result.draws for result in results], -1), sets.mean(1), 1 / 3)


def test_a_rebound_global_is_seen_by_the_density_the_callbacks_and_a_subclass():
    global shift

    class Exact(jm.Sampler):
        def step(self, key, target, state):
            position = shift[0] + jax.random.normal(key)
            info = jm.Info.of(True, 1)
            return state.replace(position=position, logdensity=target(position), info=info)

    def logdensity(x):
        return stats.norm.logpdf(x, shift).sum()

    conditional = jm.Conditional(lambda key, x: (shift + jax.random.normal(key))[0])
    for sampler in (jm.Slice(3.0), conditional, Exact()):
        for centre in (0.0, 5.0):
            shift = np.full(1, centre)
            assert_moments(jm.sample(key(), logdensity, centre, sampler).draws, centre, 1)


@pytest.mark.quick
def test_programs_differ_by_whatever_changes_their_behaviour():
    def program(function):
        return stage(function, np.float32(0)).program

    def with_rule(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda x, t: (x[0], slope * t[0]))
        return function

    def in_loop(data):
        inner = jax.jit(lambda x: (x * data).sum())
        return lambda x: jax.lax.fori_loop(0, 2, lambda _, x: inner(x), x)

    def callback(function):
        return lambda x: jax.pure_callback(function, x, x)

    assert program(lambda x: x * 2) is program(lambda y: y * 2)
    assert program(lambda x: x * 2) != program(lambda x: x * 2.000001)
    assert program(with_rule(1.0)) == program(with_rule(1.0)) != program(with_rule(2.0))
    assert program(in_loop(jnp.ones(3))) != program(in_loop(jnp.zeros(3)))
    assert program(callback(np.sin)) != program(callback(np.cos))


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_large_data_is_an_argument_even_inside_a_jitted_density(wrap):
    data = jnp.ones(1_000_000)
    staged = stage(wrap(lambda x: (x * data).sum()), np.float32(0))
    assert [item.shape for item in staged.data] == [data.shape]
    assert len(jax.jit(lambda f: f(np.float32(2))).lower(staged).as_text()) < 5000


def test_modules_as_density_and_as_position():
    class Density(eqx.Module):
        centre: jax.Array

        def __call__(self, layer):
            return (
                stats.norm.logpdf(layer(jnp.zeros(1)), self.centre).sum() - layer.weight.sum() ** 2
            )

    result = jm.sample(key(), Density(jnp.full(1, 4.0)), eqx.nn.Linear(1, 1, key=key()))
    assert_moments(result.draws.bias, 4, 1)
    assert "weight[0, 0]" in result.summary()


def test_refresh_recomputes_the_density_and_the_gradient():
    kernels = [jm.kernel(lambda x, c=c: -((x - c) ** 2), jm.MALA(0.5)) for c in (0.0, 3.0)]
    state = kernels[0](key(), kernels[0].init(1.0))
    fresh = kernels[1].init(state.position).replace(count=state.count, info=state.info)
    assert_trees_equal(kernels[1].refresh(state), fresh)
    assert fresh.logdensity != state.logdensity


def test_coordinates_are_a_loop_and_not_a_longer_program():
    def program_length(size):
        def run(key):
            sampler = jm.Gibbs(jm.Metropolis())
            return jm.warmup(key, lambda x: -x @ x, np.zeros(size), sampler, engine="scan")

        return len(jax.jit(run).lower(key()).as_text().splitlines())

    assert program_length(1000) < 1.1 * program_length(10)


def test_draws_refuse_to_be_differentiated():
    def mean(centre):
        density = lambda x: -((x - centre) ** 2)  # noqa: E731
        return jm.sample(key(), density, 0.0, jm.Metropolis(1.0), warmup=0, draws=8).draws.mean()

    with pytest.raises(TypeError, match=r"jm\.expectation"):
        jax.eval_shape(jax.grad(mean), 1.0)


@pytest.mark.parametrize("first, last", [(0, 0), (3, 6), (3, 14), (0, 8)])
def test_an_unrolled_loop_takes_every_turn_in_order(first, last):
    loop = jax.jit(lambda *ends: scan.loop(*ends, lambda n, x: 3 * x + n, jnp.uint32(1), 4))
    total = loop(np.uint32(first), np.uint32(last))
    assert total == functools.reduce(lambda x, n: 3 * x + n, range(first, last), 1)
