"""Published answers on public data. Tolerances cover the references' own 200,000 resamples."""

from functools import partial

import numpy as np
import pytest
from support import Z, assert_standard_error, reference

import jaxboot as jb


def test_law():
    law = reference("law")
    result = jb.bootstrap(0, (law.LSAT, law.GPA), jb.stats.correlation, 200_000)
    assert result.estimate == pytest.approx(0.7763745, abs=1e-7)
    assert result.standard_error == pytest.approx(0.1334, rel=0.012)


def test_patch():
    patch = reference("patch")
    result = jb.bootstrap(0, (patch.y, patch.z), jb.stats.ratio, 1e6)
    assert result.estimate == pytest.approx(-0.0713061, abs=1e-7)
    assert result.replicates.mean() - result.estimate == pytest.approx(0.0077605, abs=4.5e-4)
    assert_standard_error(result, 0.1023138)


def test_rubin():
    flow = reference("rubin_bloodflow")
    result = jb.bayesian_bootstrap(0, (flow.dye, flow.efp), jb.stats.correlation, 1e6)
    quantiles = np.quantile(result.replicates, [0.1, 0.5, 0.9])
    np.testing.assert_allclose(quantiles, [0.8958, 0.9519, 0.9788], atol=1e-3)


def test_presidents():
    result = jb.bayesian_bootstrap(0, reference("presidents").height_cm, num_resamples=1e6)
    assert result.estimate == pytest.approx(184.5)
    assert_standard_error(result, 1.185135)


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize(
    ("name", "mean", "sd"),
    [
        ("numacc1", 10000002, 1),
        ("numacc3", 1000000.2, 0.1),
        ("numacc4", 10000000.2, 0.1),
        ("michelso", 299.8524, 0.0790105478190518),
    ],
)
def test_nist(name, mean, sd):
    y = reference(f"nist_{name}").y
    result = jb.bootstrap(0, y, num_resamples=100_000)
    assert result.estimate == pytest.approx(mean, rel=1e-14)
    assert_standard_error(result, sd * np.sqrt(len(y) - 1) / len(y))
    assert jb.bootstrap(0, y, partial(np.std, ddof=1)).estimate == pytest.approx(sd, rel=1e-8)


def assert_interval(result, level, method, expected, reference_resamples=200_000):
    """Within our Monte Carlo error and the reference's, and the reference's last digit."""
    errors = np.array(result.interval_error(level, method))
    errors *= np.sqrt(1 + result.num_resamples / reference_resamples)
    misses = np.abs(np.subtract(result.interval(level, method), expected))
    assert (misses < Z * errors + 1.2e-3 * np.abs(expected)).all()


def test_spatial():
    result = jb.bootstrap(0, reference("spatial").A, np.var, 200_000)
    assert (result.estimate, result.acceleration) == pytest.approx(
        (171.534024, 0.0612401), rel=1e-6
    )
    assert_interval(result, 0.9, "bca", (115.8, 261.2))
    assert_interval(result, 0.9, "studentized", (111.2, 291.3))


def test_law_bca():
    law = reference("law")
    result = jb.bootstrap(0, (law.LSAT, law.GPA), jb.stats.correlation, 200_000)
    assert_interval(result, 0.9, "bca", (0.432, 0.927))


def test_mouse():
    days = dict(list(reference("mouse").groupby("group").days))
    result = jb.compare(0, days["control"], days["treatment"], num_resamples=1e6)
    assert (result.estimate, result.acceleration) == pytest.approx(
        (30.634921, 0.0110082283), rel=1e-7
    )
    assert_standard_error(result, 26.89893)


def test_aircondit():
    result = jb.bootstrap(0, reference("aircondit").hours, num_resamples=200_000)
    assert result.acceleration == pytest.approx(0.093798, abs=1e-6)
    assert_interval(result, 0.95, "percentile", (46.8, 191.1))
    assert_interval(result, 0.95, "studentized", (47.1, 292.6))
    assert_interval(result, 0.95, "bca", (56.8, 225.6))


def test_city():
    city = reference("city")
    assert_interval(
        jb.bootstrap(0, (city.x, city.u), jb.stats.ratio, 200_000), 0.95, "bca", (1.247, 2.089)
    )


def test_against_r():
    result = jb.bootstrap(0, reference("scipy_vs_r").x, num_resamples=200_000)
    assert_interval(result, 0.95, "basic", (23.77, 79.12), 1e6)
    assert_interval(result, 0.95, "percentile", (28.86, 84.21), 1e6)
    assert_interval(result, 0.95, "bca", (32.31, 91.43), 1e6)


def test_gravity():
    table = reference("gravity")
    series = table.groupby("series").g
    result = jb.bootstrap(0, table.g, num_resamples=200_000, strata=table.series)
    assert_standard_error(result, np.sqrt((series.var() * series.size()).sum()) / len(table))


LONGLEY = [
    *(-3482258.63459582, 15.0618722713733, -0.0358191792925910, -2.02022980381683),
    *(-1.03322686717359, -0.0511041056535807, 1829.15146461355),
]


@pytest.mark.filterwarnings("ignore:The statistic is undefined")
@pytest.mark.parametrize(
    ("name", "certified"),
    [("norris", [-0.262323073774029, 1.00211681802045]), ("longley", LONGLEY)],
)
def test_nist_regressions(name, certified):
    table = reference(f"nist_{name}")
    x, y = np.column_stack([np.ones(len(table)), table.drop(columns="y")]), table.y.to_numpy()
    result = jb.bootstrap(0, (x, y), jb.stats.ols, 30)
    np.testing.assert_allclose(result.estimate, certified, rtol=1e-9)
    sizes = np.abs(x).max(0)
    for counts, found in zip(
        np.asarray(jb.weights.multinomial(0, len(y), 30)), result.replicates, strict=True
    ):
        expected = np.linalg.lstsq((x / sizes).repeat(counts, 0), y.repeat(counts))[0] / sizes
        assert (np.abs(found - expected) < 1e-4 * result.standard_error).all()
