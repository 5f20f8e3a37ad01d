"""The summary of a contrast, as a table and in a notebook."""

from xml.etree import ElementTree

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxboot as jb

RNG = np.random.default_rng(0)
LOG = pd.DataFrame({"user": RNG.integers(200, size=900), "a": RNG.gamma(2, size=900)})
LOG["arm"] = np.array(["control", "B", "C"])[LOG.user % 3]
LOG["b"] = RNG.gamma(2, size=900) + 0.3 * (LOG.arm == "B")
LOG["device"] = np.resize(["desk", "phone"], 900)
ARMS = ["n_control", "control", "n_treatment", "treatment"]


@pytest.mark.parametrize("statistic", ["mean", "median"])
@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize(("by", "reference"), [("arm", "control"), ("device", "desk")])
def test_each_arm_has_its_count_and_value(statistic, clustered, by, reference):
    options = {"by": LOG[by], "clusters": LOG.user if clustered else None}
    result = jb.bootstrap(0, LOG.a, getattr(jb.stats, statistic), 200, **options)
    table, groups = result.against(reference).summary().to_pandas(), LOG.groupby(by)
    counts, values = groups.user.nunique() if clustered else groups.size(), groups.a.agg(statistic)
    for name, row in table.iterrows():
        expected = counts[reference], values[reference], counts[name], values[name]
        np.testing.assert_allclose(row[ARMS], expected)


def test_counts_allow_for_frequencies_gaps_and_pairs():
    clicks = jb.compare(0, [0, 1], [0, 1], frequencies=([3e9, 1000], [8800, 1200])).summary()
    assert (clicks["n_control"], clicks["n_treatment"]) == (3_000_001_000, 10_000)
    gaps = LOG[["a", "b"]].assign(b=LOG.b.where(LOG.device == "desk"))
    table = jb.bootstrap(0, gaps, by=LOG.arm, nan_policy="omit").against("control").summary()
    np.testing.assert_array_equal(table["n_treatment"], gaps.groupby(LOG.arm).count()[:2].stack())
    paired = jb.bootstrap(0, gaps, nan_policy="omit").against("a").summary().to_pandas()
    np.testing.assert_allclose(paired[ARMS], [[900, gaps.a.mean(), 450, gaps.b.mean()]])


@pytest.mark.slow
def test_a_result_from_a_trace_counts_only_real_clusters():
    run = jax.jit(lambda y, users: jb.compare(0, y, y + 1, clusters=(users, users // 2)))
    table = run(LOG.a.to_numpy(), LOG.user.to_numpy()).summary()
    assert (table["n_control"], table["n_treatment"]) == (LOG.user.nunique(), 100)


def test_the_test_is_that_of_the_interval():
    gaps = jb.bootstrap(0, LOG[["a", "b"]], by=LOG.arm).against("control", "ratio")
    for options, same in (
        ({}, {}),
        ({"method": "bca"}, {"method": "bca"}),
        ({"adjust": "fdr"}, {"adjust": "fdr"}),
        ({"simultaneous": True}, {"adjust": "max"}),
    ):
        np.testing.assert_array_equal(
            gaps.summary(**options)["p_value"], gaps.p_value(**same).ravel()
        )
    assert "p_value" not in gaps.summary(method="basic").columns
    with pytest.raises(ValueError, match="classical contrast"):
        jb.bootstrap(0, LOG.a).summary(adjust="holm")


@pytest.mark.parametrize("effect", ["difference", "ratio", "lift"])
def test_the_chance_to_win_is_that_of_being_higher_whatever_the_effect(effect):
    table = jb.compare(0, -LOG.a, 0.05 - LOG.a, bayesian=True, effect=effect).summary()
    z = 0.05 / (2 * LOG.a.var() / 900) ** 0.5
    assert table["probability_higher"] == pytest.approx(stats.norm.cdf(z), abs=0.02)


def test_labels_stay_text_in_a_notebook():
    labels = ["<b>&amp;", "$5 or $6", "two\nlines"]
    result = jb.bootstrap(0, LOG.a, by=np.resize(labels, 900)).against(labels[0])
    page = ElementTree.fromstring(result.summary()._repr_html_())
    assert labels[0] in page[0].text
    shown = ["".join(row[0].itertext()) for row in page.iter("tr")]
    assert shown == ["", "$5 or $6", r"two\nlines"]
    assert all(text.count("$") < 2 for text in page.itertext())
    assert page.find(".//tbody/tr/td").text == "300"


def test_the_note_on_gaps_names_the_pairs_that_have_them():
    table = LOG[["a", "b"]].assign(b=LOG.b.where(LOG.device == "desk"), c=LOG.a**2)
    (note,) = jb.bootstrap(0, table, nan_policy="omit").pairwise().summary().notes
    assert "b - a" in note and "c - b" in note and "c - a" not in note
