"""Graphs, bit layouts, coins and components, each against a plain account of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from jmcmc.spins import Ising, Potts, coins, components, graph, lattice
from jmcmc.spins.layout import Layout
from jmcmc.spins.slotted import Slotted
from tests.spins.exact import LEVEL, energies

few = settings(max_examples=8, derandomize=True, deadline=None, database=None)


def random_edges(seed, sites, count, hubs=1):
    """With more `hubs`, a few sites hold most of the edges."""
    pairs = (np.random.default_rng(seed).random((count, 2)) ** [hubs, 1] * sites).astype(int)
    return np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)


@few
@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=4))
def test_a_lattice_s_colouring_and_energy_fit_its_edges(axes):
    where = lattice(*zip(*axes, strict=True))
    generator = np.random.default_rng(0)
    model = Ising(where, 1, generator.normal(size=where.edge_count), 0.3)
    spins = generator.choice([-1, 1], (3, *where.shape))
    colours, energy = jax.jit(lambda m: (m.graph.colouring, m.energy(spins)))(model)
    first, second = np.ravel(colours)[where.edges].T
    assert len(first) == where.edge_count and (first != second).all()
    np.testing.assert_allclose(energy, energies(model, spins.reshape(3, -1)), atol=1e-4)


@settings(few, max_examples=25)
@given(st.integers(0, 99), st.integers(1, 2000), st.integers(0, 8), st.integers(1, 6))
def test_a_graph_s_rows_hold_every_site_once_and_no_edge(seed, sites, density, hubs):
    edges = random_edges(seed, sites, density * sites, hubs)
    where = graph(edges, sites)
    slots, seen, first = np.asarray(where.slots), [], 0
    assert len(set(slots.tolist())) == sites
    for rows, neighbours, bonds in jax.device_get(where.batches):
        own = first + np.arange(rows.size).reshape(len(rows), 1, -1)
        real = bonds < len(edges)
        assert not (real & (neighbours >= own[..., :1]) & (neighbours <= own[..., -1:])).any()
        ends = np.stack([np.broadcast_to(own, real.shape)[real], neighbours[real]], 1)
        assert (np.sort(ends) == np.sort(slots[edges[bonds[real]]])).all()
        seen, first = [*seen, *bonds[real]], first + rows.size
    assert (np.bincount(np.array(seen, int), minlength=len(edges)) == 2).all()


def test_bipartite_graphs_get_two_colours_and_hubs_little_padding():
    shuffled = np.random.default_rng(0).permutation(400)[lattice((20, 20)).edges]
    assert graph(shuffled).colouring.max() == 1
    star = graph([(0, leaf) for leaf in range(1, 20_000)])
    assert sum(batch.neighbours.size for batch in star.batches) < 1.2 * 2 * star.edge_count


@pytest.mark.parametrize("backwards", [False, True])
def test_a_sweep_of_a_graph_with_hubs_knows_its_energy(backwards):
    generator, where = np.random.default_rng(1), graph(random_edges(0, 300, 2000, hubs=5), 300)
    assert len(where.batches) > 1
    coupling, field = generator.normal(size=where.edge_count), generator.normal(size=(300, 3))
    model = Potts(where, 3, 0.4, coupling, field)

    @jax.jit
    def sweep(model, key):
        form = Slotted.of(model, np.dtype(np.int32))
        code = form.sweep(key, form.encode(model.random(key)), "gibbs", backwards)
        return form.decode(code), code.energy

    spins, energy = sweep(model, jax.random.key(0))
    assert energy == pytest.approx(energies(model, np.asarray(spins)[None])[0], abs=1e-3)


@pytest.mark.parametrize("shape", [(128,), (64, 4), (20, 28), (8, 12, 16), (4, 4, 2, 6)])
def test_packed_neighbours_are_the_lattice_s(shape):
    layout, flags = Layout.of(shape), np.random.default_rng(0).random(shape) < 0.5
    ways = [(axis, step) for axis in range(len(shape)) for step in (1, -1)]

    @jax.jit
    def shifted(flags):
        words = layout.pack(flags)
        return [
            layout.unpack([layout.neighbours(words[1 - c], c, *way) for c in (0, 1)])
            for way in ways
        ]

    for (axis, step), found in zip(ways, shifted(flags), strict=True):
        np.testing.assert_array_equal(found, np.roll(flags, -step, axis))


@pytest.mark.quick
def test_philox_gives_its_published_words():
    """The known answer from the digits of pi, in Random123."""
    key = np.array([0xA4093822, 0x299F31D0], np.uint32)
    counter = np.array([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], np.uint32)
    words = jax.jit(coins.philox, static_argnums=2)(tuple(key), tuple(counter), 10)
    assert list(map(int, words)) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_coins_have_their_biases_and_are_independent(backend, monkeypatch):
    """Below 2**-9 every success comes from a tie break."""
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    chances, count = np.array([0.3, 0.0019, 1e-5, 0.9991, 0, 1], np.float32), 2**18
    kind = np.repeat(np.arange(7), count)
    masks = [jnp.asarray(np.where(kind == k, 2**32 - 1, 0), np.uint32) for k in range(7)]
    toss = jax.jit(lambda key, masks: coins.toss(key, masks[:6], chances, [(masks[6], 7 / 8)]))
    words = np.asarray(toss(jax.random.key(0), masks)).reshape(7, count)
    bits = np.unpackbits(words.view(np.uint8).reshape(7, count, 4), axis=-1)
    for chance, tosses in zip([*chances.tolist(), 7 / 8], bits, strict=True):
        chance = min(chance, 1 - 2**-24)
        by_bit = stats.binom(count, chance).cdf(tosses.sum(0, int) - [[1], [0]])
        assert (by_bit[0] < 1 - LEVEL / 32).all() and (by_bit[1] > LEVEL / 32).all()
        assert stats.binomtest(tosses.sum(dtype=int), tosses.size, chance).pvalue > LEVEL
        several = int((tosses.sum(1, int) > 1).sum())
        assert stats.binomtest(several, count, stats.binom(32, chance).sf(1)).pvalue > LEVEL


@pytest.mark.parametrize("method", [components.edge_by_edge, components.all_at_once])
def test_components_agree_with_scipy(method):
    sites, generator = 500, np.random.default_rng(0)
    path = generator.permutation(sites)
    cases = [*generator.integers(sites, size=(6, 2, sites)), np.stack([path, np.roll(path, 1)])]
    for edges, used in zip(cases, (0, 100, 200, 250, 300, 500, 500), strict=True):
        edges[1, used:] = edges[0, used:]
    find = jax.jit(jax.vmap(lambda edges: method(jnp.arange(sites, dtype=np.int32), *edges)))
    for edges, roots in zip(cases, find(np.array(cases, np.int32)), strict=True):
        matrix = sparse.coo_array((np.ones(sites), tuple(edges)), (sites, sites))
        labels = sparse.csgraph.connected_components(matrix, directed=False)[1]
        np.testing.assert_array_equal(roots, np.unique(labels, return_index=True)[1][labels])
