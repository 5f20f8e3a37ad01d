"""Helpers that tests share."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"

# The suite makes a few hundred random checks, and each may fail by chance this often.
ALPHA = 1e-5
Z = stats.norm.isf(ALPHA / 2)


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"the reference file ../shared/{path} is absent")
    return SHARED / path


def reference(name, folder="bootstrap"):
    return pd.read_csv(shared(f"data/{folder}/{name}.csv"))


def reference_moments(posterior):
    return json.loads(shared(f"data/posteriors/{posterior}.json").read_text())["reference"]


def assert_law(draws, law):
    assert stats.kstest(np.asarray(draws, float).ravel(), law.cdf).pvalue > ALPHA


def assert_frequencies(counts, probabilities):
    """A chi-squared test, with the rare cells pooled."""
    counts = np.asarray(counts)
    expected = np.asarray(probabilities, float) / np.sum(probabilities, dtype=float) * counts.sum()
    assert counts[expected == 0].sum() == 0
    rare = expected < 10
    if expected[rare].sum() < 10:
        rare[np.where(rare, np.inf, expected).argmin()] = True
    pooled = [np.append(cells[~rare], cells[rare].sum()) for cells in (counts, expected)]
    assert stats.chisquare(*pooled).pvalue > ALPHA


def assert_same_law(a, b):
    """A two-sample test that ties and rounding do not upset."""
    a, b = (np.round(np.asarray(draws, float), 9) for draws in (a, b))
    assert stats.ks_2samp(a, b, method="asymp").pvalue > ALPHA


def assert_mean(draws, expected):
    draws = np.asarray(draws, float)
    assert np.all(np.abs(draws.mean(0) - expected) <= Z * draws.std(0) / np.sqrt(len(draws)))


def assert_standard_error(result, expected):
    """Within the Monte Carlo error of a standard deviation, given the replicates' kurtosis."""
    draws = np.asarray(result.replicates, float)
    kurtosis = stats.kurtosis(draws - draws[0], fisher=False)
    tolerance = Z * np.sqrt((kurtosis - 1) / (4 * len(draws)))
    assert np.all(np.abs(np.asarray(result.standard_error) / expected - 1) < tolerance)


@contextlib.contextmanager
def compilations():
    """Collects an entry for each computation that is compiled inside the block."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def cuda_text(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def assert_no_tf32(text):
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


def _sorts_in_place(x):
    x.sort()
    return x[len(x) // 2]


def _sorts_a_copy(x):
    y = x.copy()
    y.sort()
    return y[len(y) // 2]


def _hides_scipy(x):
    try:
        return stats.trim_mean(x, 0.2)
    except Exception:
        return x.mean()


# Each traces without an error, into something that it does not compute.
IMPURE = {
    "sorts in place": _sorts_in_place,
    "sorts a copy": _sorts_a_copy,
    "draws": lambda x: x[np.random.permutation(len(x))[:10]].mean(),
    "hides SciPy": _hides_scipy,
    "asks the type": lambda x: x.mean() if isinstance(x, np.ndarray) else x.max(),
}


def rewrite(path, **changes):
    """Replace members of a saved state, or with None remove them."""
    with np.load(path) as file:
        arrays = {
            name: value for name, value in (dict(file) | changes).items() if value is not None
        }
    np.savez(path, **arrays)


def start(module, call):
    """Run a function of a test module in a fresh process."""
    code = f"import sys; sys.path.append('tests'); from {module} import *; {call}"
    filters = "-Werror", "-Wignore:Error reading persistent compilation cache entry"
    return subprocess.Popen([sys.executable, *filters, "-c", code], cwd=ROOT)


def finish(*processes, timeout=300):
    try:
        assert [process.wait(timeout) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
