"""One of two processes that share a run. `test_devices.py` starts them."""

import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jmcmc as jm
from jmcmc.run.storage import memory
from tests.checks import assert_trees_equal, key
from tests.long import model


def main(address, rank, folder):
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    whole = model.sample(chains=7)
    assert whole.engine == "fused" and whole.engine.devices == 4 and whole.ok
    np.savez(folder / f"{rank}.npz", **whole.draws)
    # The result is this process's own: using it waits for no other.
    if rank == 0:
        assert abs(whole.draws["shift"].mean() - whole.mean["shift"]) < 1e-4

    model.sample(chains=7, draws=500, checkpoint=folder / "run")
    resumed = model.sample(chains=7, checkpoint=folder / "run")
    assert_trees_equal((resumed.draws, resumed.state), (whole.draws, whole.state))

    with pytest.raises(jm.CheckpointError, match="key"):
        model.sample(chains=7, key=key(1), checkpoint=folder / "run")
    with pytest.raises(ValueError, match="differ in its data"):
        model.sample(chains=7, logdensity=model.density(model.SHAPES + rank))

    # Ctrl-C in one process stops both, after the same chunk.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    add_chunk = memory.Storage.add_chunk
    if rank == 1:
        memory.Storage.add_chunk = lambda *parts: (
            add_chunk(*parts),
            signal.raise_signal(signal.SIGINT),
        )
    with pytest.warns(jm.SamplingWarning, match="interrupted after 32 of"):
        model.assert_same_draws(model.sample(chains=7, progress=True), whole)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
