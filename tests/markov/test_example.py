import numpy as np

from examples import finite_chains


def test_three_matrices_share_one_law_but_not_its_time(tmp_path):
    machine, *samplers = finite_chains.main(tmp_path).values()
    assert not machine.is_reversible()
    np.testing.assert_allclose(machine.hitting_times(5)[0], sum(1 / finite_chains.RATES[:5]), 1e-6)
    for sampler in samplers:
        np.testing.assert_allclose(sampler.stationary(), machine.stationary(), rtol=1e-6)
        assert sampler.is_reversible()
        assert sampler.hitting_times(5)[0] < machine.hitting_times(5)[0] / 2
    assert len(list(tmp_path.glob("*.png"))) == 2
