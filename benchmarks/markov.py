"""Finite chains beside QuantEcon, and sparse chains of a million states.

python -m benchmarks.markov [stationary] [batch] [simulate] [sparse] [sparse:NAME]
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jmcmc import MarkovChain

MILLION = 10**6


def seconds(call: Callable[[], Any], repeats: int = 5) -> float:
    """The least time of a call, after one that compiles."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return min(times[1:])


def compare(case: str, ours: float, theirs: float) -> None:
    print(
        f"{case:52} {ours * 1e3:8.2f} ms  QuantEcon {theirs * 1e3:8.2f} ms  {theirs / ours:5.1f}x"
    )


def random_matrices(*shape: int) -> np.ndarray:
    weights = np.random.default_rng(0).exponential(size=(*shape, shape[-1]))
    return weights / weights.sum(-1, keepdims=True)


def stationary() -> None:
    from quantecon import gth_solve

    matrix = random_matrices(2000)
    np.testing.assert_allclose(MarkovChain(matrix).stationary(), gth_solve(matrix), rtol=1e-10)
    theirs = seconds(lambda: gth_solve(matrix), 2)
    compare("stationary, 2,000 states", seconds(lambda: MarkovChain(matrix).stationary()), theirs)
    solve = jax.jit(lambda matrix: MarkovChain(matrix).stationary())
    compare("the same, under jit", seconds(lambda: solve(matrix)), theirs)


def batch() -> None:
    import numba
    from quantecon.markov.gth_solve import _gth_solve_jit, gth_solve

    @numba.njit(parallel=True)
    def compiled_loop(matrices: np.ndarray) -> np.ndarray:
        laws = np.zeros(matrices.shape[:2])
        for index in numba.prange(len(matrices)):
            _gth_solve_jit(matrices[index].copy(), laws[index])
        return laws

    matrices = random_matrices(10_000, 10)
    solve = jax.jit(jax.vmap(lambda matrix: MarkovChain(matrix).stationary()))
    on_device = jax.device_put(matrices)
    np.testing.assert_allclose(solve(on_device), compiled_loop(matrices), rtol=1e-10)
    ours = seconds(lambda: solve(on_device), 20)
    theirs = seconds(lambda: [gth_solve(matrix) for matrix in matrices])
    compare("stationary, 10,000 chains of 10 states", ours, theirs)
    compare(
        "the same, with its private routine in a Numba loop",
        ours,
        seconds(lambda: compiled_loop(matrices), 20),
    )


def simulate() -> None:
    import quantecon

    key, chains, steps = jax.random.key(0), 1024, 10_000
    for size in (2, 10, 100, 2000):
        matrix = random_matrices(size)
        ours, theirs = MarkovChain(matrix), quantecon.MarkovChain(matrix)
        generator = np.random.default_rng(0)
        compare(
            f"simulate, 1,024 chains of 10,000 steps, {size:,} states",
            seconds(lambda ours=ours: ours.simulate(key, steps, 0, chains), 3),
            seconds(
                lambda theirs=theirs, generator=generator: theirs.simulate_indices(
                    steps, 0, chains, generator
                ),
                1,
            ),
        )


def moves_to(targets: list[np.ndarray], weights: np.ndarray) -> sparse.csr_array:
    """The matrix that goes from state i to `targets[k][i]`, with weight `weights[k, i]`."""
    sources = np.tile(np.arange(len(targets[0]), dtype=np.int32), len(targets))
    chances = (weights / weights.sum(0)).ravel()
    return sparse.csr_array((chances, (sources, np.concatenate(targets, dtype=np.int32))))


def lattice(*shape: int) -> list[np.ndarray]:
    """Each state's neighbours, where a step into a wall stays put."""
    states = np.arange(MILLION).reshape(shape)
    return [
        states.take(np.arange(side) + hop, axis, mode="clip").ravel()
        for axis, side in enumerate(shape)
        for hop in (-1, 1)
    ]


def sparse_chain(name: str) -> MarkovChain:
    rng, states = np.random.default_rng(0), np.arange(MILLION)
    targets = {
        "metropolis": lambda: lattice(1000, 1000),
        "ring": lambda: [(states + hop) % MILLION for hop in (-1, 1, 2)],
        "graph": lambda: [(states + 1) % MILLION, *rng.integers(MILLION, size=(4, MILLION))],
        "cube": lambda: lattice(100, 100, 100),
        "square": lambda: lattice(1000, 1000),
    }[name]()
    if name == "metropolis":
        proposal = moves_to(targets, np.ones((4, MILLION)))
        return MarkovChain.metropolis_hastings(rng.exponential(size=MILLION), proposal)
    return MarkovChain(moves_to(targets, rng.uniform(0.5, 1.5, (len(targets), MILLION))))


def solve_sparse(name: str) -> str:
    chain = sparse_chain(name)
    began = time.perf_counter()
    law = chain.stationary()
    elapsed = time.perf_counter() - began
    residual = abs(law @ chain.matrix - law).sum()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"1e6 states, {name:10} {elapsed:5.1f} s  peak {peak:.2f} GiB  residual {residual:.1e}"


def main(parts: list[str]) -> None:
    names = ("metropolis", "ring", "graph", "cube", "square")
    # Each in a process of its own, so that the peak memory is its own.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in names:
            if not parts or "sparse" in parts or f"sparse:{name}" in parts:
                print(pool.submit(solve_sparse, name).result(), flush=True)
    with jax.enable_x64(True):  # as QuantEcon computes
        for part in (stationary, batch, simulate):
            if not parts or part.__name__ in parts:
                part()


if __name__ == "__main__":
    main(sys.argv[1:])
