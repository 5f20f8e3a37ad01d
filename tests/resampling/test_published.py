"""Published answers on public data. Tolerances cover the references' own 200,000 resamples."""

from functools import partial

import numpy as np
import pytest
from support import assert_standard_error, reference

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
