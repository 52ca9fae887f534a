import pickle
import sys
import warnings
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st

import jmcmc as jm
from jmcmc.core.state import Fault
from jmcmc.results.export import _variable_names
from tests.checks import key

HOSTILE = "<script>alert('$x_$')</script> & co"


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


@pytest.mark.quick
def test_arviz_reads_the_tree_as_we_do(run):
    tree = run.to_arviz(dims={"rate": ["pump"]}, coords={"pump": ("left", "right")})
    assert tree.posterior["rate"].dims == ("chain", "draw", "pump")
    np.testing.assert_array_equal(
        tree.posterior["rate"].sel(pump="right"), run.draws["rate"][..., 1]
    )
    np.testing.assert_allclose(array_stats.ess(tree.posterior["mu"].values), run.ess["mu"], 0.01)
    stats = tree.sample_stats
    np.testing.assert_array_equal(stats["lp"], run.logdensity)
    np.testing.assert_array_equal(stats["n_steps"], run.info.steps)
    np.testing.assert_array_equal(stats["acceptance_rate"], run.info.acceptance)
    assert (stats["step_size"] == float(run.kernel.sampler.step_size)).all()
    assert tree.posterior.attrs["inference_library"] == "jmcmc"


def test_faults_become_flags(run):
    faults = np.zeros((4, 1000), np.uint16)
    faults[1, 5], faults[2, 7] = Fault.DIVERGENT, Fault.TREE_DEPTH
    stats = run.replace(info=run.info.replace(faults=faults)).to_arviz().sample_stats
    assert np.argwhere(stats["diverging"].values).tolist() == [[1, 5]]
    assert np.argwhere(stats["reached_max_treedepth"].values).tolist() == [[2, 7]]


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (jm.Metropolis(0.5), set()),
        (jm.HMC(0.5, 3), {"diverging", "n_steps", "step_size"}),
        (jm.Cycle(jm.HMC(0.5, 3), jm.Slice()), {"diverging", "step_size"}),
        (jm.Cycle(jm.HMC(0.5, 3), jm.MALA(0.1)), {"diverging", "n_steps"}),
    ],
)
def test_only_statistics_that_apply_are_given(run, sampler, expected):
    stats = run.replace(kernel=run.kernel.replace(sampler=sampler)).to_arviz().sample_stats
    assert set(stats.data_vars) == {"lp", "acceptance_rate"} | expected


def test_awkward_names_lose_no_data(holding):
    names = ["a.b", "a/b", "chain", "chain_", "draw", "v_dim_0", HOSTILE]
    draws = {name: noise(40, 5) + n for n, name in enumerate(names)}
    draws |= {"a": {"b": noise(40, 5) - 1}, "v": noise(40, 5, 3), "pair": (noise(40, 5) - 2,)}
    with warnings.catch_warnings(action="error"):  # There are more chains than draws.
        posterior = holding(draws).to_arviz().posterior
    for variable, leaf in zip(posterior.data_vars.values(), jax.tree.leaves(draws), strict=True):
        np.testing.assert_array_equal(variable, leaf)
    np.testing.assert_array_equal(posterior["chain_"], draws["chain_"])
    assert "pair.0" in posterior and list(holding(noise(4, 9)).to_arviz().posterior) == ["x"]


@settings(max_examples=50)
@given(
    st.recursive(
        st.just(0),
        lambda inner: st.dictionaries(
            st.sampled_from(["a", "a.a", "a/a", "a_", "", "x", "chain", "chain_", "draw"]), inner
        ),
    )
)
def test_every_leaf_gets_a_legal_name_of_its_own(tree):
    names = _variable_names(tree)
    assert len(set(names) - {"chain", "draw", ""}) == len(jax.tree.leaves(tree))
    assert "/" not in "".join(names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"w": ["i"]}}, "the variables are"),
        ({"dims": {"u": ["chain", "draw", "i"]}}, "leave out chain and draw"),
        ({"dims": {"u": ["i"], "v": ["i", "j"]}}, "length 3 in 'v', but 2"),
        ({"dims": {"v": ["i", "i"]}}, "cannot be called 'i'"),
        ({"dims": {"u": "v"}}, "cannot be called 'v'"),
        ({"dims": {"u": ["draw"]}}, "cannot be called 'draw'"),
        ({"dims": {"u": [3]}}, "list of names"),
        ({"dims": ["i"]}, "must be a dict"),
        ({"dims": {"u": "i"}, "coords": {"i": [1, 2, 3]}}, "must hold 2 labels"),
        ({"coords": {"i": [1, 2]}}, "Name it in dims"),
    ],
)
def test_wrong_dims_are_refused(holding, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        holding({"u": noise(4, 9, 2), "v": noise(4, 9, 3, 3)}).to_arviz(**options)


def test_draws_on_disk_stay_there_until_they_are_read(run, on_disk):
    loaded = on_disk(run)
    tree = loaded.to_arviz()
    assert not any(leaf.values_read for leaf in jax.tree.leaves((loaded.draws, loaded.info)))
    np.testing.assert_array_equal(tree.posterior["rate"][1, :9], run.draws["rate"][1, :9])
    assert loaded.draws["rate"].values_read == 18
    assert tree.load().equals(run.to_arviz())


def test_a_loaded_run_exports_and_shows_as_the_run_did(tmp_path, monkeypatch):
    options = {"checkpoint": tmp_path / "run", "engine": "scan", "warmup": 0, "draws": 4000}
    result = jm.sample(key(), lambda x: -(x**2) / 2, 0.0, jm.Metropolis(2.4), **options)
    monkeypatch.setattr("jmcmc.run.storage.arrays.IN_MEMORY_BYTES", 0)
    loaded = jm.load(tmp_path / "run")
    assert loaded.to_arviz().load().equals(result.to_arviz())
    assert "Metropolis, acceptance 0.4" in loaded._repr_html_()


def batch_of(run):
    return jax.tree.map(lambda x: np.stack([x, x]), run)


@pytest.mark.parametrize(("method", "module"), [("to_arviz", "arviz_base"), ("plot", "matplotlib")])
def test_results_without_one_run_of_draws_are_refused(run, method, module, monkeypatch):
    call = getattr(jm.Result, method)
    with pytest.raises(ValueError, match="store=False"):
        call(run.replace(draws=None))
    with pytest.raises(ValueError, match="none yet"):
        call(run.replace(draw_count=0))
    with pytest.raises(ValueError, match="batch of 2"):
        call(batch_of(run))
    with pytest.raises(TypeError, match="from jit or vmap"):
        jax.eval_shape(call, run)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"jmcmc\[arviz\]"):
        call(run)


def test_the_remedy_for_a_batch_works(run):
    assert jax.tree.map(lambda x: x[0], batch_of(run)).to_arviz().equals(run.to_arviz())


def test_a_notebook_gets_the_same_table_with_text_kept_as_text(holding):
    result = holding({HOSTILE: noise(4, 50), "b": noise(4, 50, 2)})
    doubt = result.checks[0].replace(
        failed=np.True_, details={}, topic="own", severity="doubtful", sentence=HOSTILE
    )
    result = result.replace(checks=(doubt,))
    summary = result.summary()
    page = ElementTree.fromstring(summary._repr_html_())
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert [row[0] for row in rows[1:]] == [HOSTILE, "b[0]", "b[1]"]
    assert isinstance(summary, str) and rows[2] == summary.splitlines()[2].split()
    assert [item.text for item in page.iter("li")] == [HOSTILE] and not list(page.iter("script"))
    assert result._repr_html_() == pickle.loads(pickle.dumps(summary))._repr_html_()

    batch = ElementTree.fromstring(batch_of(result)._repr_html_())
    assert [title.text for title in batch.iter("summary")] == ["Run 0: not ok", "Run 1: not ok"]
    assert len(list(batch.iter("table"))) == 2 and not list(batch.iter("script"))
