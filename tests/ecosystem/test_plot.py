import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.patches import StepPatch


@pytest.fixture(autouse=True)
def no_windows():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def titles(figure):
    return [axes.get_title("left").split("    ")[0] for axes in figure.axes[::2]]


def pooled(axes):
    return next(patch for patch in axes.patches if isinstance(patch, StepPatch)).get_data()


@pytest.mark.quick
def test_it_draws_each_chain_and_their_marginal(run):
    figure = run.plot()
    assert titles(figure) == ["mu", "rate[0]", "rate[1]"]
    traces, marginal = figure.axes[4:]
    np.testing.assert_array_equal([x.get_ydata() for x in traces.lines], run.draws["rate"][..., 1])
    shares, edges, _ = pooled(marginal)
    expected = np.histogram(run.draws["rate"][..., 1], edges)[0] / 4000
    np.testing.assert_allclose(shares, expected, atol=1e-3)


def test_odd_chains_stand_out_among_thousands(holding, rng):
    draws = rng.normal(size=(4096, 40))
    draws[3001], draws[77] = 0.1, draws[77] + 30
    traces = holding(draws).plot().axes[0]
    lines = {line.get_label(): line.get_ydata() for line in traces.lines}
    assert len(lines) <= 4 and (lines["stuck: chain 3001"] == 0.1).all()
    assert 28 < np.median(lines["highest: 77"]) < traces.get_ylim()[1]


def test_it_shows_the_worst_of_many_quantities_and_reads_only_those(holding, on_disk, rng):
    draws = rng.normal(size=(4, 60, 2000))
    draws[..., 1234] = draws[..., 1234].cumsum(1)
    result = on_disk(holding({"w": draws}))
    shown = titles(result.plot())
    assert len(shown) == 10 and "w[1234]" in shown
    assert result.draws["w"].values_read == 10 * 4 * 60


def test_a_long_run_is_thinned_before_it_is_read(holding, on_disk):
    draws = np.broadcast_to(np.arange(10**6, dtype=np.float32), (8, 10**6))
    result = on_disk(holding(draws[:, :9]).replace(draws=draws, draw_count=10**6))
    steps, values = result.plot().axes[0].lines[0].get_data()
    assert len(steps) <= 1000 and steps[-1] > 990_000 and (steps == values).all()
    assert result.draws.values_read <= draws.size / 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(4, 200), (20, 1), (1, 3)])
def test_any_kind_of_quantity_and_name_can_be_drawn(holding, rng, shape):
    name = r"$\cost_$ in $"
    counts = rng.integers(3, size=shape)
    counts.flat[:3] = 0, 1, 2
    draws = {name: counts, "flag": counts > 0, "level": np.full(shape, 7.0), "y" * 500: counts / 3}
    result = holding(draws | {"nan": counts, "tail": counts})
    tail = np.where(counts == 1, np.inf, rng.standard_cauchy(shape))
    figure = result.replace(draws=draws | {"nan": np.full(shape, np.nan), "tail": tail}).plot()
    figure.canvas.draw()
    assert titles(figure)[0] == name and len(titles(figure)[-1]) < 40
    shares, edges, _ = pooled(figure.axes[1])
    np.testing.assert_allclose(shares, np.bincount(counts.ravel()) / counts.size)
    assert edges.tolist() == [-0.5, 0.5, 1.5, 2.5]
    assert figure.axes[5].texts[0].get_text() == "always 7"


def test_names_choose_the_rows(holding, rng):
    draws = {"net": {"w": rng.normal(size=(2, 9, 2, 2))}, "tau": rng.normal(size=(2, 9))}
    result = holding(draws)
    assert titles(result.plot("tau")) == ["tau"]
    assert titles(result.plot(["net.w[1]", "tau"])) == ["net.w[1, 0]", "net.w[1, 1]", "tau"]
    figure = result.plot("net")
    np.testing.assert_array_equal(
        figure.axes[2].lines[1].get_ydata(), draws["net"]["w"][1, :, 0, 1]
    )
    for wrong in ("sigma", "tau[0]", "net.w[2]", []):
        with pytest.raises(ValueError, match="no quantity"):
            result.plot(wrong)
