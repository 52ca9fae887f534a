"""Earlier tuning is reused where the request is the same, and new settings are honoured."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from tests.checks import assert_trees_equal, doubtful, key


def logdensity(x):
    return (4 * x - jnp.exp(x)).sum()


def sample(init, sampler=None, **options):
    return doubtful(key(), logdensity, init, sampler, draws=200, **options)


START = np.zeros(2)


@pytest.mark.quick
@pytest.mark.parametrize("warmup", [None, 300])
def test_a_new_acceptance_and_metric_are_tuned_for(warmup):
    first = sample(START)
    second = sample(first, jm.HMC(acceptance=0.99, metric="diagonal"), warmup=warmup)
    assert second.kernel.sampler.traits().label == "HMC, diagonal metric"
    assert second.acceptance[""].mean() > 0.975 > first.acceptance[""].mean()
    third = sample(second, jm.HMC(acceptance=0.99, metric="diagonal"))
    assert (third.state.count == second.state.count + 200).all()


def test_new_settings_inside_tempered_are_used():
    first = sample(START, jm.Tempered(jm.NUTS(), 3, scans=1))
    second = sample(first, jm.Tempered(jm.NUTS(max_depth=3), 3, scans=1))
    assert second.kernel.sampler.samplers[0].max_depth == 3


def test_new_settings_inside_gibbs_by_coordinate_are_used():
    def sampler(scale):
        return jm.Gibbs(jm.Cycle(jm.Metropolis(), jm.Metropolis(scale)))

    second = sample(sample(START, sampler(2.0)), sampler(0.1))
    np.testing.assert_allclose(second.kernel.sampler.samplers[0].samplers[1].scale, 0.1)


def test_gibbs_by_coordinate_takes_over_its_tuning():
    first = sample(START, jm.Gibbs(jm.HMC()))
    assert_trees_equal(
        sample(first, jm.Gibbs(jm.HMC()), warmup=0).kernel.sampler, first.kernel.sampler
    )


def test_a_block_whose_request_is_unchanged_keeps_its_tuning():
    def run(init, second):
        sampler = jm.Gibbs({"a": jm.Metropolis(), "b": second})
        return doubtful(
            key(), lambda p: logdensity(p["a"] + 0 * p["b"]) + logdensity(p["b"]), init, sampler
        )

    first = run({"a": 0.0, "b": 0.0}, jm.Metropolis())
    kept, changed = run(first, jm.Metropolis(0.3)).kernel.sampler.samplers
    assert_trees_equal(kept, first.kernel.sampler.samplers[0])
    assert changed.scale == np.float32(0.3) and changed.metric is None


def test_keep_is_carried_on_unless_another_is_given():
    first = sample(START, keep=lambda x: {"total": x.sum()})
    second = sample(first)
    np.testing.assert_allclose(second.draws["total"][:, -1], second.state.position.sum(1), 1e-5)
    assert sample(second, keep=lambda x: x).draws.shape == (4, 200, 2)


def test_replace_takes_settings_as_the_constructor_does():
    changed = jm.HMC().replace(acceptance=0.99, metric="diagonal")
    made = jm.HMC(acceptance=0.99, metric="diagonal")
    assert jax.tree.structure(changed) == jax.tree.structure(made)
    assert_trees_equal(changed, made)
    with pytest.raises(TypeError, match="no setting 'aceptance'"):
        made.replace(aceptance=0.9)
    with pytest.raises(ValueError, match="between 0 and 1"):
        made.replace(acceptance=2)


def test_a_changed_setting_is_seen_under_jit():
    first = sample(START, jm.Metropolis())
    same, changed = jax.jit(lambda r: (sample(r, jm.Metropolis()), sample(r, jm.Slice())))(first)
    assert (same.state.count == first.state.count + 200).all()
    assert jax.tree.structure(same) == jax.tree.structure(first)
    assert (changed.state.count > same.state.count).all()


def test_tempered_keeps_its_tuning_beside_a_new_function():
    def sampler(width):
        def propose(key, x):
            return x + width * jax.random.normal(key, x.shape)

        return jm.Tempered(jm.Cycle(jm.Metropolis(), jm.Metropolis(propose=propose)), 3, scans=1)

    first = sample(START, sampler(1e-4))
    second = sample(first, sampler(1e4))
    assert (second.state.count == first.state.count + 200).all()
    assert_trees_equal(second.kernel.sampler.rows, first.kernel.sampler.rows)
    assert second.acceptance["1 Metropolis"].mean() < 0.01 < first.acceptance["1 Metropolis"].mean()
