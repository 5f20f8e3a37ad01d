"""Users' text stays text wherever it is drawn or printed, and each plot says what it takes."""

import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import jaxboot as jb
from jaxboot.plot._corner import _edges

LABELS = ["$0-$10", "US$ 5% off, CA$ 7% off", "_a", r"$\frac$"]
X = np.random.default_rng(0).normal(size=(40, 4))


@pytest.fixture(scope="module")
def chains():
    return jb.metropolis(
        0, lambda p: -sum((x - 1) ** 2 for x in p.values()) / 2, dict.fromkeys(LABELS, 0.0)
    )


def drawn_as_text(plot, *arguments, panels=1, **options):
    figure = Figure()
    plot(*arguments, axes=figure.subplots(panels), **options)
    figure.draw_without_rendering()
    return {text.get_text() for text in figure.findobj(Text) if not text.get_parse_math()}


def test_labels_of_results_and_legends_stay_text():
    result = jb.bootstrap(0, pd.DataFrame(X, columns=LABELS))
    assert drawn_as_text(jb.plot.forest, result) >= set(LABELS)
    assert drawn_as_text(jb.plot.forest, jb.bootstrap(0, X[:, 0], by=LABELS * 10)) >= set(LABELS)
    assert drawn_as_text(jb.plot.distribution, result, entry=LABELS[1]) == {LABELS[1]}
    for plot in jb.plot.forest, jb.plot.distribution:
        assert drawn_as_text(plot, dict.fromkeys(LABELS, jb.bootstrap(0, X[:, 0]))) > set(LABELS)
    run = jb.bandits.Simulation(np.arange(4), X, X, None, None, None)
    assert drawn_as_text(jb.plot.regret, dict.fromkeys([*LABELS, "a\x1bb"], run)) == {
        *LABELS,
        r"a\x1bb",
    }


@pytest.mark.parametrize("plot", [jb.plot.trace, jb.plot.density, jb.plot.forest])
def test_names_of_parameters_stay_text(plot, chains):
    assert drawn_as_text(plot, chains, panels=4) >= set(LABELS)


def test_a_summary_keeps_a_line_and_a_width_for_each_row():
    names = ["two\nlines", "\x1b[31mred", "東京", "\u202eback"]
    summary = jb.bootstrap(0, pd.DataFrame(X, columns=names)).summary()
    _, header, *rows = repr(summary).splitlines()
    assert [row.split()[0] for row in rows] == [
        r"two\nlines",
        r"\x1b[31mred",
        "東京",
        r"\u202eback",
    ]
    assert [len(header) - len(row) for row in rows] == [0, 0, 2, 0]
    assert list(summary.to_pandas().index) == names
    with pytest.warns(jb.ReliabilityWarning, match=r"degenerate for two\\nlines"):
        jb.bootstrap(0, pd.DataFrame(X * [0, 1, 1, 1], columns=names))
    policy = jb.bandits.Thompson(names)
    assert len(repr(policy.summary(0, policy.init())).splitlines()) == 6


def test_entries_that_read_alike_keep_rows_of_their_own():
    result = jb.bootstrap(0, pd.DataFrame(X, columns=["a", "b", "a", "c"]))
    assert len(jb.plot.forest(result, axes=Figure().subplots()).get_yticks()) == 4


def test_chains_and_predictions_are_drawn(chains):
    ax = jb.plot.forest(chains, axes=Figure().subplots())
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, [[1 - 1.96, 1 + 1.96]] * 4, atol=0.06)
    prediction = chains.predict(lambda p: {"shifted": p["_a"] + 10})
    (ax,) = jb.plot.density(prediction, axes=Figure().subplots())
    assert ax.get_xlabel() == "shifted"
    assert np.mean(ax.get_xlim()) == pytest.approx(11, abs=0.6)


@pytest.mark.parametrize("name", jb.plot.__all__)
def test_a_plot_says_what_it_takes(name):
    with pytest.raises(TypeError, match=f"jb.plot.{name} takes .*, not ndarray"):
        getattr(jb.plot, name)(X)


@pytest.fixture(scope="module")
def tilted():
    precision = np.linalg.inv([[1, 1.6], [1.6, 4]])
    return jb.metropolis(0, lambda x: -(x - 5) @ precision @ (x - 5) / 2, np.zeros(2))


def test_a_corner_plots_regions_hold_their_shares_and_its_titles_the_intervals(tilted):
    grid = jb.plot.corner(tilted, truths={"x[1]": 20})
    points = np.random.default_rng(0).multivariate_normal([5, 5], [[1, 1.6], [1.6, 4]], 20_000)
    inside = [path.contains_points(points).mean() for path in grid[1, 0].collections[1].get_paths()]
    np.testing.assert_allclose(inside, [0.95, 0.68], atol=0.04)
    title = [float(x) for x in re.findall(r"[\d.]+", grid[1, 1].get_title())]
    np.testing.assert_allclose(title, [5, 2, 2], atol=0.11)
    assert grid[1, 0].get_ylim()[1] > 20 < grid[1, 1].get_xlim()[1]
    assert not grid[0, 1].get_visible()


def test_a_corner_label_is_a_formula_only_if_it_is_written_as_one(tilted):
    grid = jb.plot.corner(tilted, labels=[r"$\alpha$ (days)", "$0-$10"], truths=[None, 5])
    grid[0, 0].figure.canvas.draw()
    assert [ax.xaxis.label.get_parse_math() for ax in grid[1]] == [True, False]
    with pytest.raises(ValueError, match=r"labels needs one for each of x\[0\], x\[1\]"):
        jb.plot.corner(tilted, labels=["a"])
    with pytest.raises(ValueError, match="truths names 'y'"):
        jb.plot.corner(tilted, truths={"y": 1})


def test_a_band_follows_the_quantiles_in_the_order_of_x(tilted):
    x = np.array([2.0, 0, 1])
    prediction = tilted.predict(lambda p: {"line": p[0] * x, "top": p[0]})
    ax = jb.plot.band(prediction, x, 0.9)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 0], [1, 5], [2, 10]], atol=0.2)
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(2 * (5 + 1.645), abs=0.3)
    with pytest.raises(ValueError, match="one entry for each of 3 values"):
        jb.plot.band(prediction, [0, 1])
    months = jb.plot.band(prediction, pd.Series(["Jan", "Feb", "Mar"]))
    assert [tick.get_text() for tick in months.get_xticklabels()] == ["Jan", "Feb", "Mar"]


def test_a_forest_of_lifts_names_the_effect_and_gives_each_row_its_numbers():
    rng = np.random.default_rng(0)
    arms = np.repeat(["$a$", "b", "c", "tiny"], [2000, 2000, 2000, 4])
    spend = pd.Series(rng.gamma(4, np.where(arms == "b", 1.2, 1)), name="spend")
    lifts = jb.bootstrap(0, spend, by=arms).against("$a$", effect="lift")
    ax = jb.plot.forest(lifts, axes=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert ax.get_xlabel() == "lift in mean spend, against $a$ (95% intervals)"
    assert not ax.xaxis.label.get_parse_math()
    assert all(tick.get_text().endswith("%") for tick in ax.get_xticklabels())
    low, high = lifts.interval()
    texts = [text.get_text() for text in ax.texts]
    assert texts[0] == f"{lifts.estimate[0]:+.1%}  ({low[0]:+.1%} to {high[0]:+.1%})"
    assert texts[-1] == "no effect"
    # The tiny arm's interval runs off both edges, and the others keep the axis.
    assert low[2] < ax.get_xlim()[0] < low[1] < high[0] < ax.get_xlim()[1] < high[2]
    assert [line.get_marker() for line in ax.lines[-2:]] == ["<", ">"]


def test_a_wide_interval_that_lies_apart_stays_on_the_axis():
    result = jb.bootstrap(0, X * [1, 1, 1, 100] + [0, 0, 0, 1000])
    assert (
        jb.plot.forest(result, axes=Figure().subplots()).get_xlim()[1] > result.interval().high[3]
    )


@pytest.mark.parametrize("top", [0, 1, 48, 49, 96, 97])
def test_the_bins_of_whole_numbers_reach_the_largest(top):
    draws = np.arange(top + 1.0).repeat(5000)
    assert np.histogram(draws, _edges(draws))[0].sum() == len(draws)


def test_labels_and_truths_follow_the_order_of_the_names(tilted):
    grid = jb.plot.corner(tilted, ["x[1]", "x[0]"], labels=["wide", "narrow"], truths=[20, 5])
    assert [ax.get_xlabel() for ax in grid[1]] == ["wide", "narrow"]
    title = [float(x) for x in re.findall(r"[\d.]+", grid[0, 0].get_title())]
    np.testing.assert_allclose(title, [5, 2, 2], atol=0.11)
    assert grid[0, 0].get_xlim()[1] > 20 > grid[1, 1].get_xlim()[1]
    with pytest.raises(ValueError, match="in the order of names or in that of a position"):
        jb.plot.corner(tilted, ["x[1]", "x[0]"], truths=np.array([20, 5]))
    with pytest.raises(ValueError, match="No parameter is named 'typo'"):
        jb.plot.density(tilted, ["x[0]", "typo"])
    with pytest.raises(ValueError, match="which is no parameter"):
        jb.plot.corner(tilted, truths=pd.Series({"x[1]": 20, "x[O]": 5}))
