"""Statistics of ranks on long data, which take a tile of resamples in one pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score
from support import assert_same_law

import jaxboot as jb
from jaxboot._core.execution.hardware import GPU, formulated_for
from jaxboot.stats import Tile

RNG = np.random.default_rng(0)
N = 10_001
LABELS = RNG.random(N) < 0.3
SCORES = LABELS[:, None] + RNG.normal(size=(N, 2))
QUANTILES = jb.stats.quantile([0, 0.1, 0.5, 1])


def of_tile(statistic, data, weights):
    """Apply it to a tile with these weights, a row a resample, in float64."""
    with jax.enable_x64(True):
        frame = statistic.frame(*data)
        parts = statistic._prepare_in(np.dtype(float), frame, *data)
        run = jax.jit(lambda c, p, w: statistic._evaluate_tile(c, p, Tile(w, False, slots, None)))
        slots = jnp.arange(len(data[0]), dtype=jnp.int32)
        return frame.origin + frame.scale * np.asarray(run(*parts, weights.T))


@pytest.mark.parametrize("digits", [0, 1, 9], ids=["long ties", "short ties", "no ties"])
def test_a_tile_of_counts_gives_what_the_repeated_rows_do(digits):
    rng = np.random.default_rng(digits)
    labels, scores = LABELS[:301], SCORES[:301, 0].round(digits)
    counts = rng.poisson(rng.choice([0.1, 1, 4], (12, 1)), (12, 301)).astype(np.int32)
    repeated = [(labels.repeat(row), scores.repeat(row)) for row in counts]
    peers = {
        jb.stats.auc: roc_auc_score,
        jb.stats.average_precision: average_precision_score,
        jb.stats.trimmed_mean(0.1): lambda _, x: stats.trim_mean(x, 0.1),
        jb.stats.trimmed_mean(0.49): lambda _, x: stats.trim_mean(x, 0.49),
        jb.stats.trimmed_mean(0): lambda _, x: x.mean(),
        QUANTILES: lambda _, x: np.quantile(x, QUANTILES.q),
    }
    for statistic, peer in peers.items():
        data = (labels, scores)[-len(statistic.arguments) :]
        expected = np.array([peer(*rows) for rows in repeated])
        found = of_tile(statistic, data, counts).reshape(expected.shape)
        np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=statistic.name)


def test_a_trimmed_outlier_costs_the_rest_no_digits():
    x = np.append(SCORES[:99, 0], -1e30)
    found = of_tile(jb.stats.trimmed_mean(0.1), (x,), np.ones((2, 100), np.int32))
    np.testing.assert_allclose(found, stats.trim_mean(x, 0.1), rtol=1e-9)


CASES = {
    "auc": ((LABELS, SCORES), jb.stats.auc),
    "average precision": ((LABELS, SCORES), jb.stats.average_precision),
    "trimmed mean": (SCORES, jb.stats.trimmed_mean(0.2)),
    "quantiles": (SCORES, QUANTILES),
}
DESIGNS = {
    "plain": {},
    "strata": {"strata": np.arange(N) % 7 * LABELS},
    "clusters": {"clusters": SCORES[:, 0].argsort().argsort() // 5},
    "weights": {"sample_weights": RNG.poisson(2, N)},
    "frequencies": {"frequencies": RNG.poisson(2, N)},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
@pytest.mark.parametrize(("case", "design"), [*zip(CASES, DESIGNS, strict=False)])
def test_a_posterior_has_the_very_weights_of_the_rows(case, design):
    found, expected = (
        jb.bayesian_bootstrap(0, *CASES[case], 100, rowwise=flag, **DESIGNS[design]).replicates
        for flag in (False, True)
    )
    # A rounding may move a quantile to the next row.
    assert np.isclose(found, expected, rtol=1e-5, atol=1e-6).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("case", ["auc", "quantiles"])
def test_the_counts_have_the_law_of_drawing_rows(case, design):
    found, expected = (
        jb.bootstrap(0, *CASES[case], 4000, rowwise=flag, **DESIGNS[design]).replicates
        for flag in (False, True)
    )
    if case == "quantiles":
        found, expected = found[:, 2], expected[:, 2]
    for contrast in [1, 0], [0, 1], [1, -1]:
        assert_same_law(found @ contrast, expected @ contrast)


@pytest.mark.slow
def test_separate_calls_jit_and_an_accelerator_share_the_resamples():
    def areas(scores):
        return jb.bootstrap(0, (LABELS, scores), jb.stats.auc, 100).replicates

    both = areas(SCORES)
    np.testing.assert_allclose(areas(SCORES[:, 1]), both[:, 1], rtol=1e-9)
    np.testing.assert_allclose(jax.jit(areas)(SCORES), both, atol=2e-6)
    with formulated_for(GPU):
        np.testing.assert_allclose(areas(SCORES), both, rtol=1e-6)


@pytest.mark.slow
def test_a_swept_trimmed_mean_has_a_gradient_and_maps():
    def replicate(x):
        return jb.bootstrap(0, x, jb.stats.trimmed_mean(0.1), 4).replicates[0]

    slopes = jax.jit(jax.vmap(jax.grad(replicate)))(SCORES.T)
    np.testing.assert_allclose(slopes.sum(1), 1, rtol=1e-4)
