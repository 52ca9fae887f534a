"""Every path of every sampler, against enumeration of the whole distribution."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from jmcmc.spins import Ising, Potts, graph, lattice
from tests.spins.exact import LEVEL, fit, independent_draws


def normal(*shape):
    return np.random.default_rng(shape).normal(0.3, 0.7, shape)


def random_graph(sites, edges):
    pairs = np.array(list(itertools.combinations(range(sites), 2)))
    return graph(np.random.default_rng(sites).permutation(pairs)[:edges], sites)


def glass(where, **options):
    return Ising(where, 0.5, normal(where.edge_count), normal(*where.shape), **options)


def potts(where, states, **options):
    return Potts(
        where, states, 0.8, normal(where.edge_count), normal(*where.shape, states), **options
    )


MODELS = {
    "odd torus": lambda: glass(lattice((3, 3))),
    "cylinder, clamped": lambda: glass(lattice((2, 5), (False, True)), clamped={(1, 2): -1}),
    "own colouring": lambda: glass(lattice(6, colouring=[7, 2, 5, 7, 2, 5])),
    "random graph": lambda: glass(random_graph(10, 19), clamped={3: 1}),
    "Potts lattice": lambda: Potts(lattice((2, 3), False), 4, 0.7, field=[0.5, 0, -0.2, 0.1]),
    "Potts graph": lambda: potts(random_graph(7, 11), 3, clamped={1: 2}),
}
SAMPLERS = {
    "gibbs": jm.Chromatic(),
    "metropolis": jm.Chromatic("metropolis"),
    "clusters": jm.SwendsenWang(),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("name", MODELS)
def test_converges_to_the_enumerated_law(name, sampler):
    model = MODELS[name]()
    draws = independent_draws(model, SAMPLERS[sampler])
    assert fit(model, draws) > LEVEL
    assert fit(model.replace(beta=1.15 * model.beta), draws) < LEVEL


def signs(where, values):
    return np.random.default_rng(0).choice(values, where.edge_count)


def diluted():
    where = lattice((4, 4), (False, True))
    return Ising(where, 0.5, signs(where, [-0.7, 0, 0.7, 0.7]), 0.3, clamped={(1, 2): 1})


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        pytest.param(lambda: Ising(lattice((4, 4)), 0.25), "gibbs", marks=pytest.mark.quick),
        (lambda: Ising(lattice((2, 2, 4)), 0.12, -1.3), "metropolis"),
        (lambda: Ising(lattice((2, 6)), 0.4, signs(lattice((2, 6)), [-1, 1])), "gibbs"),
        (diluted, "metropolis"),
    ],
)
def test_packed_spins_converge_to_the_enumerated_law(make, rule):
    model = make()
    draws = independent_draws(model, jm.Chromatic(rule, packed=True), steps=40)
    assert fit(model, draws) > LEVEL
    assert fit(model.replace(beta=1.15 * model.beta), draws) < LEVEL


@pytest.mark.quick
def test_metropolis_is_ergodic_with_no_temperature():
    for beta in (0.0, 1e-6, 0.3):
        model = Ising(lattice(8), beta)
        assert fit(model, independent_draws(model, jm.Chromatic("metropolis"))) > LEVEL


def test_a_bad_colouring_would_be_caught():
    model = glass(lattice((3, 3)))
    checkerboard = jnp.arange(9) % 2
    broken = model.replace(graph=model.graph.replace(colour_count=2, given_colouring=checkerboard))
    assert fit(model, independent_draws(broken, jm.Chromatic())) < LEVEL


@pytest.mark.parametrize("sampler", [jm.Chromatic(), jm.Chromatic("metropolis"), jm.SwendsenWang()])
def test_rungs_use_their_own_temperature_and_any_reference(sampler):
    """The reference is far from uniform, so a rung that ignored it would bias the cold one."""
    model = glass(random_graph(5, 7))
    reference = (
        lambda key: jnp.where(jax.random.bernoulli(key, 0.15, (5,)), 1, -1),
        lambda spins: jnp.where(spins > 0, np.log(0.15), np.log(0.85)).sum(),
    )
    if isinstance(sampler, jm.Chromatic) and sampler.rule == "metropolis":
        tempered = jm.Tempered(sampler, [1, 0.5, 0.1], scans=1)
    else:
        tempered = jm.Tempered(sampler, [1, 0.6, 0.3, 0], reference, scans=1)
    assert fit(model, independent_draws(model, tempered)) > LEVEL


def test_cycles_with_clusters_and_general_samplers():
    model = glass(lattice((2, 3)), clamped={(0, 1): 1})
    for sampler in (jm.Cycle(jm.SwendsenWang(), jm.Chromatic(sweeps=2)), jm.Enumerate()):
        assert fit(model, independent_draws(model, sampler, steps=25)) > LEVEL
