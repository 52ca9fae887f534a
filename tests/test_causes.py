"""A run that fails says why, and one that is sound is not blamed."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jmcmc as jm
from benchmarks.calibration import targets
from benchmarks.calibration.verdicts import verdicts
from tests.checks import assert_moments, doubtful, key

SKEWED = jm.Conditional(lambda key, x: jax.random.exponential(key))


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")
def test_a_heavy_tail_is_wrong_and_ok_no_more_often_than_with_exact_draws():
    runs, exact_rate = 100, 0.086  # of 4,000 exact draws of t(3), by simulation
    plain = {"sampler": jm.HMC(reparameterise=False)}
    found = verdicts(targets.Case(targets.student(3), plain), runs, 0)
    limit = runs * exact_rate + 3 * (runs * exact_rate * (1 - exact_rate)) ** 0.5
    assert (found.wrong & found.ok).sum() < limit < found.wrong.sum()


def test_the_advice_on_a_heavy_tail_works():
    model = targets.student(3)
    advised, arguments = 0, (model.logdensity, model.init, jm.HMC(reparameterise=False))
    for seed in range(10):
        text = " ".join(doubtful(key(seed), *arguments).problems)
        if "thin=" in text:
            thin = int(text.split("thin=")[1].split(",")[0])
            assert jm.sample(key(seed), *arguments, thin=thin).ok
            advised += 1
    assert advised >= 5


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")
def test_starts_that_cover_two_modes_find_both():
    # Four starts alone would miss one in 12 of 100 runs.
    assert not verdicts(targets.Case(targets.two_modes(20)), 100, 0).ok.any()


@pytest.mark.slow
def test_starts_that_cover_two_modes_find_both_under_vmap_among_many_coordinates():
    def logdensity(x):
        first = jax.nn.logsumexp(stats.norm.logpdf(x[0], np.array([-7.0, 13])))
        return first + stats.norm.logpdf(x[1:], 2).sum()

    def sample(key):
        return jm.sample(
            key, logdensity, lambda key: 3 + 10 * jax.random.normal(key, (20,)), draws=300
        )

    means = jax.vmap(sample)(jax.random.split(key(), 40)).draws[..., 0].mean(2)
    assert (np.ptp(means, axis=1) > 15).all()


@pytest.mark.parametrize("low, high", [(-1e7, 1e7), (-1e7, 3e8), (-1e8, np.inf), (-np.inf, 1e8)])
def test_distant_bounds_cost_no_precision_near_zero(low, high):
    result = jm.sample(
        key(), lambda x: stats.norm.logpdf(x, 3), 0.0, support=jm.interval(low, high)
    )
    assert_moments(result.draws, 3, 1)
    assert len(np.unique(result.draws)) > 2000


def test_a_coordinate_too_coarse_for_its_target_is_not_ok():
    def logdensity(x):
        return stats.norm.logpdf(x, 1000, 0.002)

    with pytest.warns(jm.SamplingWarning, match="spacing of floats"):
        jm.sample(key(), logdensity, 1000.0, support=jm.positive)


def test_a_narrow_integer_start_is_widened_for_an_open_support():
    result = jm.sample(
        key(), lambda n: stats.norm.logpdf(n, 240, 10), np.uint8(240), support=jm.integer(0)
    )
    assert result.draws.max() > 255
    assert_moments(result.draws, 240, 10)


def test_integers_that_reach_the_end_of_their_dtype_are_not_ok():
    def propose(key, n):
        return n + jax.random.randint(key, (), -(10**8), 10**8)

    def logdensity(n):
        return stats.norm.logpdf(n, 2.2e9, 1e8)

    result = doubtful(
        key(), logdensity, 2 * 10**9, jm.Metropolis(propose=propose), support=jm.integer(0)
    )
    assert "too large for their dtype" in " ".join(result.problems)


@pytest.mark.parametrize("how", ["stored", "streamed", "traced"])
def test_large_integers_keep_their_sd(how):
    sampler = jm.Conditional(lambda key, n: 10**9 + jax.random.poisson(key, 9.0))

    def sample(store):
        return jm.sample(key(), None, 10**9, sampler, store=store)

    exact = np.asarray(sample(True).draws, float)
    result = jax.jit(lambda: sample(True))() if how == "traced" else sample(how == "stored")
    assert result.ok and result.sd == pytest.approx(exact.std(ddof=1), rel=1e-4)
    assert result.mean == pytest.approx(exact.mean(), rel=1e-7)
    if how == "traced":
        expected = jm.diagnostics.mcse(exact)
        assert jax.jit(jm.diagnostics.mcse)(result.draws) == pytest.approx(expected, rel=1e-3)


def test_tail_ess_has_one_definition():
    def draw(key, k):
        stay, new = jax.random.split(key)
        fresh = jax.random.categorical(new, jnp.log(jnp.array([0.02, 0.58, 0.4])))
        return jnp.where(jax.random.bernoulli(stay, 0.6), k, fresh)

    for sign in (1, -1):
        result = jm.sample(key(), None, 1, jm.Conditional(draw), keep=lambda k, s=sign: s * k)
        assert result.ess_tail == pytest.approx(jm.diagnostics.ess_tail(result.draws), rel=1e-3)
    assert result.ess_tail > result.ess * 0.5


def test_a_low_tail_ess_is_called_that():
    def draw(key, x):
        stay, new = jax.random.split(key)
        fresh = jax.random.normal(new)
        return jnp.where(
            (x > 2) & jax.random.bernoulli(stay, 0.75) & (fresh < 9), x + 1e-3 * fresh, fresh
        )

    result = doubtful(key(), None, 0.0, jm.Conditional(draw), draws=500)
    assert result.ess_tail < 400 < result.ess
    assert f"tail effective sample size of x is {float(result.ess_tail):.0f}" in " ".join(
        result.problems
    )


def test_a_step_size_that_noise_has_collapsed_is_named():
    def move(key, x, scale):
        jump, noise = jax.random.normal(key, (2,))
        new = x + scale * jump
        return new, (x**2 - new**2) / 2 + 1.5 * 2**0.5 * noise - 1.5**2

    for seed in range(3):
        (problem,) = doubtful(key(seed), None, 1.0, jm.RatioMetropolis(move, max_scale=10)).problems
        assert "collapsed" in problem and "Tempered" not in problem


def test_tempering_is_not_advised_for_a_sampler_that_it_would_refuse():
    sampler = jm.Conditional(lambda key, x: jnp.sign(x) * (10 + jax.random.exponential(key)))
    result = doubtful(key(), None, jax.random.normal, sampler, chains=16)
    assert "add a move that jumps" in result.problems[0] and "Tempered" not in str(result.problems)


@pytest.mark.parametrize("chains, draws", [(4, 1), (4, 5), (40, 1)])
def test_too_few_exact_draws_are_not_said_to_disagree(chains, draws):
    (problem,) = doubtful(key(), None, 1.0, SKEWED, chains=chains, draws=draws).problems
    assert "too short" in problem


def test_one_exact_draw_from_each_of_many_chains_is_ok():
    assert jm.sample(key(), None, 1.0, SKEWED, chains=2048, draws=1).ok


def test_float16_is_not_called_improper():
    result = jm.sample(key(), lambda x: stats.norm.logpdf(x, 100, 0.5), np.float16(100))
    assert_moments(result.draws, 100, 0.5)


def test_a_scale_that_starts_at_zero_is_blamed_and_not_a_solvers_constants():
    times = jnp.linspace(0, 1, 4)

    def logdensity(p):
        term, saves = diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.SaveAt(ts=times)
        path = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, p["rate"], saveat=saves)
        return stats.norm.logpdf(jnp.exp(-times), path.ys, p["sd"]).sum()

    with pytest.raises(ValueError, match="finite with another value of sd") as caught:
        jm.sample(key(), logdensity, {"rate": 2.0, "sd": 0.0}, jm.Metropolis())
    assert "data" not in str(caught.value)


@pytest.mark.parametrize(
    "value, total, words",
    [
        (np.inf, jnp.sum, r"holds inf, first at index \[2\]"),
        (np.nan, jnp.nansum, "holds NaN.*nansum"),
    ],
)
def test_data_that_spoils_the_start_is_named(value, total, words):
    y, cuts = np.array([0.3, 1.2, value, 0.8]), np.array([-np.inf, 0, np.inf])

    def logdensity(x):
        return total(stats.norm.logpdf(y, x)) + jnp.tanh(cuts).sum()

    with pytest.raises(ValueError, match=rf"shape \(4,\) {words}") as caught:
        jm.sample(key(), logdensity, 0.0)
    assert "Metropolis" not in str(caught.value)


def test_nuts_sees_a_turn_between_subtrees():
    def steps(size):
        init = np.random.default_rng(0).normal(size=1000)
        result = doubtful(key(), lambda x: -x @ x / 2, init, jm.NUTS(size), warmup=0, draws=20)
        return result.info.steps.max()

    # An orbit takes 63 steps of 0.1, and half of one is a U-turn.
    assert max(map(steps, (0.09, 0.1, 0.11))) <= 63


@pytest.mark.parametrize("other, advice", [([4, -1], "label switching"), ([4, 7], "jm.Tempered")])
def test_label_switching_is_told_from_true_modes(other, advice):
    modes = np.array([[-1, 4], other], np.float32)

    def logdensity(p):
        return jax.nn.logsumexp(-(((p["means"] - modes) / 0.3) ** 2).sum(1) / 2) - p["a"] ** 2

    def init(key):
        return {"a": 0.0, "means": jnp.asarray(modes)[jax.random.bernoulli(key).astype(int)]}

    said = " ".join(doubtful(key(), logdensity, init, chains=8, draws=200).problems)
    assert advice in said and ("label switching" in said) != ("jm.Tempered" in said)
