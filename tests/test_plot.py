"""Users' text stays text wherever it is drawn or printed, and each plot says what it takes."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import jaxboot as jb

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
    assert drawn_as_text(jb.plot.forest, result) == set(LABELS)
    assert drawn_as_text(jb.plot.forest, jb.bootstrap(0, X[:, 0], by=LABELS * 10)) == set(LABELS)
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
    assert drawn_as_text(plot, chains, panels=4) == set(LABELS)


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
