"""Spin models through `jm.sample` and `jm.expectation`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from examples import ising as example
from jmcmc.run import draw, packing
from jmcmc.run.setup import prepare
from jmcmc.spins import Ising, graph, lattice
from tests.spins.exact import energies, enumerated

KEY = jax.random.key(0)
SQUARE = lattice((64, 64))


def assert_within_error(result, expected):
    assert np.all(abs(result.mean - np.array(expected)) <= 4 * result.mcse)


def test_the_default_run_finds_onsager_s_energy_and_compiles_once():
    model = Ising(SQUARE, 0.3)
    result = jm.sample(KEY, model, model.random, keep=model.energy)
    assert result.ok and "bit-packed" in result.kernel.sampler.traits().label
    assert_within_error(result, -0.704499 * SQUARE.sites)
    assert result.state.position.shape == (4, 64, 64)
    np.testing.assert_array_equal(model.energy(result.state.position), result.draws[:, -1])
    np.testing.assert_allclose(result.logdensity, -0.3 * result.draws, rtol=1e-6)

    programs, colder = draw._chunk._cache_size(), Ising(SQUARE, 0.21, coupling=2)
    result = jm.sample(KEY, colder, result, keep=colder.energy)
    assert draw._chunk._cache_size() == programs
    # Kaufman's (1949) solution for this torus. The infinite lattice has -1.226055.
    assert_within_error(result, 2 * -1.226637 * SQUARE.sites)


def test_the_ordered_phase_has_yang_s_magnetisation():
    model = Ising(SQUARE, 0.5)
    start, keep = np.ones((64, 64)), lambda s: jnp.stack([model.energy(s), model.magnetisation(s)])
    for packed in (True, False):
        sampler = jm.Chromatic("metropolis", sweeps=8, packed=packed)
        result = jm.sample(KEY, model, start, sampler, keep=keep, warmup=50)
        assert_within_error(result, [-1.745565 * SQUARE.sites, 0.911319])
        assert result.state.position.dtype == np.float32
        assert 0.04 < result.acceptance[""].mean() < 0.07


def test_energy_and_magnetisation_read_only_the_words():
    signs = np.random.default_rng(0).choice([-1, 1], SQUARE.edge_count)
    model = Ising(SQUARE, 0.4, signs, field=0.25)

    def compiled_keep(keep):
        setup = prepare(KEY, model, model.random, None, None, 1, 0, "scan")
        coded, keep, _ = packing.packed(setup, keep)
        words = jax.tree.map(lambda x: x[0], coded.start.positions)
        compiled = jax.jit(lambda f, x: f(x)).lower(keep, words).compile()
        return compiled.as_text(), compiled(keep, words), setup.start.positions[0]

    text, values, spins = compiled_keep(lambda s: (model.energy(s), model.magnetisation(s)))
    assert "[64,64]" not in text and "[4096]" not in text
    assert values == (energies(model, np.reshape(spins, (1, -1)))[0], spins.mean())
    text, value, spins = compiled_keep(lambda s: model.energy(-s))
    assert "[4096]" in text and value == energies(model, -np.reshape(spins, (1, -1)))[0]


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")
@pytest.mark.slow
def test_a_run_makes_the_steps_of_its_kernel():
    """The run keeps its spins packed throughout, and the kernel packs them for each step."""
    model, sampler = Ising(lattice((16, 16)), 0.4, clamped={(3, 4): -1}), jm.Chromatic(packed=True)
    start = np.asarray(model.random(KEY))
    result = jm.sample(KEY, model, start, sampler, chains=1, warmup=0, draws=3)
    kernel = jm.kernel(model, sampler)
    state = kernel.init(start)
    for step in range(3):
        state = kernel(jm.core.random.fold(KEY, step), state)
        np.testing.assert_array_equal(state.position, result.draws[0, step])
    assert (result.draws[..., 3, 4] == -1).all() and (result.draws[0, 0] != start).any()


def test_vmap_over_temperatures_and_a_bad_start_under_it():
    where, betas = lattice((3, 4)), np.array([0.1, 0.3, 0.3], np.float32)

    def run(beta, start):
        model = Ising(where, beta, field=0.2)
        return jm.sample(KEY, model, start, keep=model.energy)

    results = jax.vmap(run)(betas, np.array([1, 1, 0])[:, None, None] * np.ones((3, 4), int))
    assert results.ok.tolist() == [True, True, False] and np.isnan(results.mean[2])
    for beta, mean, mcse in zip(betas[:2], results.mean, results.mcse, strict=False):
        model = Ising(where, beta, field=0.2)
        spins, probabilities = enumerated(model)
        assert abs(mean - probabilities @ energies(model, spins)) < 4 * mcse


def test_gradients_in_beta_couplings_and_fields():
    where = graph([(0, 1), (1, 2), (2, 0), (2, 3), (3, 4)])
    parameters = np.array([0.6, 1, -0.5, 0.8, 0.3, -1, 0.2, 0, -0.4, 0.5, 0.1], np.float32)

    def build(p):
        return Ising(where, p[0], p[1:6], p[6:])

    def estimate(p, key):
        return jm.expectation(key, build(p).energy, build(p), build(p).random, draws=500).value

    def exact(p):
        spins = enumerated(build(parameters))[0]
        return jax.nn.softmax(build(p)(spins)) @ build(p).energy(spins)

    slopes = jax.jit(jax.vmap(jax.grad(estimate), (None, 0)))(parameters, jax.random.split(KEY, 24))
    error = slopes.std(0, ddof=1) / 24**0.5
    assert error.max() < 0.02
    assert (abs(slopes.mean(0) - jax.jit(jax.grad(exact))(parameters)) < 4.5 * error).all()


@pytest.mark.parametrize("where", [lattice(5), graph([(0, 1), (1, 2), (2, 0), (2, 3), (3, 4)])])
def test_keep_may_measure_the_sampled_model_or_another(where):
    model, other = Ising(where, 0.5, field=0.3), Ising(where, 0.5, -2)

    def keep(spins):
        return spins, model.energy(spins), other.energy(spins)

    spins, *found = jm.sample(KEY, model, model.random, keep=keep, warmup=0).draws
    for each, energy in zip((model, other), found, strict=True):
        expected = energies(each, np.reshape(spins, (-1, 5)))
        np.testing.assert_allclose(energy.ravel(), expected, atol=1e-5)


def test_tempering_visits_both_ground_states():
    model = Ising(lattice((3, 4)), 1.0, field=0.03)
    sampler = jm.Tempered(jm.Chromatic())
    result = jm.sample(KEY, model, -np.ones((3, 4), int), sampler, keep=model.magnetisation)
    spins, probabilities = enumerated(model)
    assert_within_error(result, probabilities @ spins.mean(1))


def test_large_models_get_a_whole_gpu(monkeypatch):
    def engine(side, sampler):
        model = Ising(lattice((side, side)), 0.4)
        return prepare(KEY, model, np.ones((side, side), int), sampler, None, 1, 1, "auto").engine

    assert engine(1024, jm.Chromatic()) == "auto"
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert engine(1024, jm.Chromatic(sweeps=10)) == "scan" != engine(256, jm.Chromatic())
    assert engine(64, jm.Cycle(jm.Chromatic(), jm.SwendsenWang())) == "scan"


@pytest.mark.slow
def test_the_example_follows_onsager_and_yang():
    betas, results = example.main(side=32, betas=(0.3, 0.5))
    assert results.ok.all() and len(betas) == 2
    assert (
        abs(results.mean["energy"] - np.array([-0.704499, -1.745565])) < 4 * results.mcse["energy"]
    ).all()
    assert abs(results.mean["order"][1] - 0.911319) < 4 * results.mcse["order"][1]
