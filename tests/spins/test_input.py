"""Every way to give a model, and a clear error for each wrong one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jmcmc as jm
from jmcmc.spins import Ising, Potts, graph, lattice

KEY = jax.random.key(0)
TORUS, TRIANGLE = lattice((4, 4)), [(0, 1), (1, 2), (0, 2)]
WEIGHTED = np.array([[0, 2, -1], [2, 0, 0.5], [-1, 0.5, 0]])
MODEL = Ising(TORUS, 0.4)


def run(init=MODEL.random, sampler=None, model=MODEL, **options):
    return jm.sample(KEY, model, init, sampler, **options)


@pytest.mark.quick
def test_lists_arrays_and_matrices_give_one_model():
    models = [
        Ising(TRIANGLE, 0.5, [2, 0.5, -1]),
        Ising(graph(jnp.array(TRIANGLE)), np.float64(0.5), np.array([2, 0.5, -1])),
        Ising(sparse.csr_array(WEIGHTED), 0.5),
        Ising(graph(sparse.coo_matrix(np.tril(WEIGHTED / 4))), 0.5, coupling=4),
    ]
    for model in models:
        assert model.energy([1, -1, -1]) == 0.5 and model([1.0, 1.0, 1.0]) == 0.75


def test_measurements_take_batches():
    spins = np.ones((2, 3, 4, 4), np.int8)
    spins[1, 2, 0] = -1
    assert MODEL.energy(spins).tolist() == [[-32] * 3, [-32, -32, -16]]
    assert MODEL.magnetisation(spins)[1].tolist() == [1, 1, 0.5]
    by_axis = Ising(TORUS, 1, np.stack([np.full((4, 4), 3), np.ones((4, 4))]))
    assert by_axis.energy(spins[1, 2]) == -3 * 0 - 16
    assert Potts(TRIANGLE, 3, 1).magnetisation([[0, 1, 2], [2, 2, 2]]).tolist() == [0, 1]


def test_a_large_lattice_stores_nothing():
    assert sum(x.size for x in jax.tree.leaves(Ising(lattice((4096, 4096)), 0.4))) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: graph([(0, 1), (2, 2)]), "Site 2 has a self-loop"),
        (lambda: graph(sparse.eye_array(3)), "self-loop"),
        (lambda: graph([(0, 1), (1, 2), (1, 0)]), r"\(0, 1\) is a duplicate"),
        (lambda: graph([(0, -1)]), "numbered from 0"),
        (lambda: graph([(0, 2 * 10**9)]), "2,000,000,001.*no edge. To turn identifiers"),
        (lambda: Ising([(5, 3_000_000)], 1), "pass sites=3000001"),
        (lambda: graph(TRIANGLE, sites=2 * 10**9), "no edge"),
        (lambda: graph(sparse.coo_array(([1], ([0], [1])), (10**9, 10**9))), "no edge"),
        (lambda: graph(np.ma.masked_equal(TRIANGLE, 2)), "masked"),
        (lambda: graph([(0, 1.5)]), "whole numbers"),
        (lambda: graph(np.ones((3, 3), int)), "coo_array"),
        (lambda: graph(TRIANGLE, sites=2), "sites must be from 3"),
        (lambda: graph(sparse.csr_array([[0, 1], [2, 0]])), "symmetric"),
        (lambda: graph(sparse.csr_array(np.ones((2, 3)))), "square"),
        (lambda: graph(TRIANGLE, colouring=[0, 1, 0]), "neighbours 0 and 2 the same colour"),
        (lambda: lattice((3, 3), colouring=np.indices((3, 3)).sum(0) % 2), "same colour"),
        (lambda: lattice((4, 4), colouring=[0, 1]), "one colour for each site"),
        (lambda: lattice((4, 0)), "side"),
        (lambda: lattice((4, 2.5)), "whole number"),
        (lambda: lattice(()), "at least one axis"),
        (lambda: lattice((4, 4), periodic="no"), "periodic"),
        (lambda: lattice((2**16, 2**16)), "has more"),
        (lambda: Ising(TORUS, [0.3, 0.4]), "vmap"),
        (lambda: Ising(TORUS, np.inf), "beta must be finite"),
        (lambda: Ising(TORUS, 1, np.ones(16)), "each of the 32 edges"),
        (lambda: Ising(TORUS, 1, field=np.ones(4)), "field must have"),
        (lambda: Ising(sparse.csr_array(WEIGHTED), 1, np.ones(3)), "already holds"),
        (lambda: Ising(TORUS, 1, clamped=np.eye(4, dtype=bool)), "clamped must hold"),
        (lambda: Ising(TORUS, 1, clamped={(0, 0): 2}), "holds 2"),
        (lambda: Ising(TORUS, 1, clamped={(0, 0): 0}), "holds 0"),
        (lambda: Ising(TORUS, 1, clamped={(4, 0): 1}), "no site"),
        (lambda: Ising(TORUS, 1, clamped={2: 1}), "no site"),
        (lambda: Potts(TORUS, 1, 0.5), "states"),
        (lambda: Potts(TORUS, 3, 0.5, field=0.2), "change nothing"),
        (lambda: Potts(TORUS, 3, 0.5).energy(np.full((4, 4), 3)), "one is 3"),
        (lambda: MODEL.energy(np.eye(4)), r"from \[-1, 1\], but one is 0"),
        (lambda: MODEL.energy(np.ones(16)), r"shape \(4, 4\), but got shape \(16,\)"),
        (lambda: jm.Chromatic("glauber"), "rule"),
        (lambda: jm.Chromatic(sweeps=0), "sweeps"),
        (lambda: run(np.eye(4, dtype=int)), r"spins from \[-1, 1\]"),
        (lambda: run(np.eye(4), jm.Chromatic(packed=True)), r"spins from \[-1, 1\]"),
        (lambda: run(np.ones((4, 4), np.uint8)), "cannot hold"),
        (lambda: run(np.ones((4, 5))), "shape"),
        (lambda: run({"s": np.ones((4, 4))}), "a dict"),
        (lambda: run(np.ones((4, 4)), model=Ising(TORUS, 1, clamped={(0, 0): -1})), "clamped"),
        (lambda: run(support=jm.discrete([0, 1])), "own support"),
        (lambda: run(sampler=jm.Chromatic(), model=lambda s: 2 * MODEL(s)), "model itself"),
        (lambda: run(sampler=jm.Gibbs(jm.SwendsenWang())), "model itself"),
        (lambda: run(np.ones(3), jm.Chromatic(packed=True), Ising(TRIANGLE, 1)), "packed=True"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_packing_is_chosen_only_where_it_is_exact():
    def is_packed(where, *arguments):
        kernel = jm.kernel(Ising(where, 0.4, *arguments), jm.Chromatic())
        return kernel.bind(np.ones(where.shape))[0].sampler.packing is not None

    square, generator = lattice((64, 64)), np.random.default_rng(0)
    assert is_packed(square) and is_packed(lattice((100, 100), False), -2.0, 0.1)
    assert is_packed(square, generator.choice([-1.5, 0, 1.5], square.edge_count))
    assert not is_packed(square, generator.choice([-1, 2], square.edge_count))
    assert not is_packed(square, 1, generator.normal(size=square.shape))
    assert not is_packed(lattice((64, 65)))
