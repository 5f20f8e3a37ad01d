"""An accumulator inside jit, scan, vmap and shard_map."""

import re
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, assert_law, assert_mean, assert_standard_error, cuda_text, finish, start

import jaxboot as jb

RNG = np.random.default_rng(0)
X = (1000 + RNG.lognormal(size=(300, 2))).astype(np.float32)
Y = (RNG.gamma(2, size=300) + X[:, 0] - 1000).astype(np.float32)
LABELS, GUESSES = RNG.integers(4, size=(2, 300))
USERS, ARMS = np.arange(300) % 60 - 30, np.arange(300) % 3
# Six batches, with padding in their midst, and one with nothing else.
IS_REAL = np.array([RNG.permutation(64) < count for count in (64, 0, 51, 64, 57, 64)])


def padded(array):
    batches = np.full(
        (*IS_REAL.shape, *array.shape[1:]), np.nan if array.dtype.kind == "f" else -99
    )
    batches[IS_REAL] = array
    return batches.astype(array.dtype)


def scanned(accumulator, data, key=0, **options):
    def step(state, batch):
        return accumulator.update(state, batch[0], **batch[1]), None

    batches = data, {"where": IS_REAL} | options
    state = accumulator.init(key, like=jax.tree.map(lambda x: x[0], data))
    return jax.lax.scan(step, state, batches)[0]


def in_a_scan(accumulator, data, **options):
    return scanned(accumulator, jax.tree.map(padded, data), **jax.tree.map(padded, options))


def assert_same(result, expected):
    np.testing.assert_allclose(result.estimate, expected.estimate, 1e-6)
    errors = np.abs(result.replicates - expected.replicates) / expected.standard_error
    assert errors.max() < 2e-3


@pytest.mark.parametrize(
    ("statistic", "data"),
    [
        (jb.stats.mean, X),
        (partial(jb.stats.f1, average="macro", classes=4), (LABELS, GUESSES)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (jb.stats.total, Y),
                (jb.stats.correlation, (X, Y)),
                (jb.stats.ols, (np.column_stack([np.ones(300, np.float32), X]), Y)),
                (partial(jb.stats.recall, average=None, classes=4), (LABELS, GUESSES)),
            ]
        ),
    ],
)
def test_a_scan_over_padded_batches_gives_the_replicates_in_memory(statistic, data):
    accumulator = jb.Accumulator(statistic, 50)
    state = in_a_scan(accumulator, data)
    assert (state.num_rows, state.next_row) == (300, 300)
    assert_same(accumulator.result(state), jb.bayesian_bootstrap(0, data, statistic, 50))


@pytest.mark.parametrize("bayesian", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ids_and_groups_have_the_weights_of_for_ids_eagerly_or_in_a_scan(bayesian):
    accumulator = jb.Accumulator(num_resamples=50, bayesian=bayesian, num_groups=3)
    weights = np.asarray(jb.weights.for_ids(0, USERS, 50, bayesian), float)
    is_member = ARMS[:, None] == np.arange(3)
    expected = (weights * Y) @ is_member / (weights @ is_member)
    eager = accumulator.init(0)
    for y, ids, by, where in zip(*map(padded, (Y, USERS, ARMS)), IS_REAL, strict=True):
        eager = accumulator.update(eager, y, ids=ids, by=by, where=where)
    for state in eager, in_a_scan(accumulator, Y, ids=USERS, by=ARMS):
        np.testing.assert_allclose(accumulator.result(state).replicates, expected, 1e-6)


@pytest.mark.parametrize("num_groups", [3, pytest.param(150, marks=pytest.mark.slow)])
def test_groups_take_the_weights_of_their_rows(num_groups):
    accumulator, by = (
        jb.Accumulator(num_resamples=50, num_groups=num_groups),
        np.arange(300) % num_groups,
    )
    weights, is_member = (
        np.asarray(jb.weights.dirichlet(0, 300, 50), float),
        by[:, None] == np.arange(num_groups),
    )
    eager = accumulator.update(accumulator.init(0), Y[:101], by=by[:101])
    eager = accumulator.update(eager, Y[101:], by=by[101:])
    for state in eager, in_a_scan(accumulator, Y, by=by):
        replicates = accumulator.result(state).replicates
        np.testing.assert_allclose(
            replicates, (weights * Y) @ is_member / (weights @ is_member), 1e-5
        )


def test_named_groups_arrive_in_any_chunk_and_are_compared(tmp_path):
    rng, accumulator = (
        np.random.default_rng(1),
        jb.Accumulator(num_resamples=10_000, bayesian=False),
    )
    arms = np.repeat(["new", "control", "lone", "b"], [400, 500, 1, 300])
    y, state = rng.normal(5 + 0.1 * (arms == "new")), accumulator.init(0)
    for rows in np.split(np.arange(1201), [350, 901]):
        accumulator.save(tmp_path / "state", accumulator.update(state, y[rows], by=arms[rows]))
        state = accumulator.load(tmp_path / "state")
    with pytest.warns(jb.ReliabilityWarning, match="'lone'"):
        result = accumulator.result(state)
        table = result.against("control").summary().to_pandas()
        doubled = result.against("control").map(lambda gap: 2 * gap)
    assert result.groups == ["b", "control", "lone", "new"]
    welch = stats.ttest_ind(y[:400], y[400:900], equal_var=False)
    ends = table.loc["new", ["low", "high"]].to_numpy(float)
    np.testing.assert_allclose(ends, welch.confidence_interval(), atol=0.008)
    np.testing.assert_allclose(np.array(doubled.interval())[:, -1], 2 * ends)
    assert table.loc["new", ["n_control", "n_treatment"]].tolist() == [500, 400]
    assert np.nanargmax(result.best().probability) == 3
    assert result.ranks().estimate[3] == 1


def test_a_format_4_file_goes_on(tmp_path):
    accumulator, y = jb.Accumulator(jb.stats.var, 50), np.arange(150.0)
    by = np.array(["a", "b", "c"])[np.arange(150) % 3]
    path = shutil.copy(ROOT / "tests/fixtures/format_4_accumulator.npz", tmp_path)
    state = accumulator.update(accumulator.load(path), y[100:], by=by[100:])
    whole = accumulator.update(accumulator.init(0), y, by=by)
    assert_same(accumulator.result(state), accumulator.result(whole))


def test_a_saved_state_goes_on_under_jit():
    accumulator = jb.Accumulator(jb.stats.var, 50)
    state = accumulator.load(ROOT / "tests/fixtures/format_1_accumulator.npz")
    result = accumulator.result(jax.jit(accumulator.update)(state, np.arange(100, 150)))
    assert_same(result, jb.bayesian_bootstrap(0, np.arange(150), np.var, 50))


@pytest.mark.slow
def test_gaps_are_omitted_in_a_scan():
    x = np.where(np.random.default_rng(1).random(X.shape) < 0.3, np.nan, X)
    accumulator = jb.Accumulator(jb.stats.std, 50, nan_policy="omit")
    result = accumulator.result(in_a_scan(accumulator, x))
    assert_same(result, accumulator.result(accumulator.update(accumulator.init(0), x)))
    np.testing.assert_allclose(result.estimate, np.nanstd(x.astype(float), 0))
    np.testing.assert_array_equal(result.num_omitted, np.isnan(x).sum(0))


@pytest.mark.slow
def test_models_under_vmap_and_a_result_under_jit():
    accumulator = jb.Accumulator(num_resamples=2000, num_groups=3)

    def gaps(y):
        result = accumulator.result(scanned(accumulator, y, by=padded(ARMS)))
        return result.against(0).interval(), result.best().probability

    both = jax.jit(jax.vmap(gaps))(np.stack([padded(Y), -padded(Y)]))
    eager = accumulator.result(accumulator.update(accumulator.init(0), Y, by=ARMS))
    np.testing.assert_allclose(np.array(both[0])[:, 0], eager.against(0).interval(), atol=2e-3)
    np.testing.assert_allclose(both[1][0], eager.best().probability, atol=2e-3)
    states = jax.vmap(lambda y: scanned(accumulator, y, by=padded(ARMS)))(np.stack([padded(Y)] * 2))
    assert states.num_rows == [300, 300]
    np.testing.assert_allclose(accumulator.result(states).estimate[1], eager.estimate, 1e-6)


@pytest.mark.slow
def test_a_billion_rows_keep_their_digits():
    accumulator, batch = jb.Accumulator(num_resamples=2), 1e4 + RNG.random(2**14, np.float32)

    def step(state, number):
        return accumulator.update(state, batch + number % 2), None

    state, _ = jax.lax.scan(step, accumulator.init(0, 2**32 - 9, like=batch), jnp.arange(2**16))
    result = accumulator.result(state)
    assert (state.num_rows, state.next_row) == (2**30, 2**32 - 9 + 2**30)
    assert result.estimate == pytest.approx(batch.mean(dtype=float) + 0.5, abs=1e-9)
    assert 0 < abs(result.replicates - result.estimate).max() < 5 * 0.58 / 2**15


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"chunk": Y[:4] * [1, 1, np.nan, 1]}, "missing, infinite"), ({"by": ARMS[:4] + 1}, "label")],
)
def test_a_fault_in_a_trace_is_named_when_the_result_is_asked_for(options, cause, tmp_path):
    accumulator = jb.Accumulator(num_resamples=50, num_groups=3)
    state = jax.jit(accumulator.update)(
        accumulator.init(0), **{"chunk": Y[:4], "by": ARMS[:4]} | options
    )
    for attempt in accumulator.result, partial(accumulator.save, tmp_path / "state"):
        with pytest.raises(ValueError, match=cause):
            attempt(state)
    assert np.isnan(jax.jit(accumulator.result)(state).estimate).all()


def test_what_a_stream_cannot_take_is_refused():
    plain, grouped = jb.Accumulator(num_resamples=9), jb.Accumulator(num_resamples=9, num_groups=2)
    total, state = jb.Accumulator(jb.stats.total), plain.update(plain.init(0), Y)
    refusals = {
        "needs by=": lambda: grouped.update(grouped.init(0), Y),
        "by= with every chunk": lambda: plain.update(state, Y, by=ARMS),
        "num_groups": lambda: jax.jit(lambda by: plain.update(plain.init(0), Y, by=by))(ARMS),
        "True or False": lambda: plain.update(state, Y, where=Y),
        "each of the 300 rows": lambda: plain.update(state, Y, where=Y[1:] > 0),
        "different orders": lambda: plain.update(state, pd.Series(Y), where=pd.Series(Y > 0)[::-1]),
        "must be told": lambda: jb.Accumulator(partial(jb.stats.f1, average="macro")),
        "cannot count": lambda: total.update(total.init(0), Y, ids=USERS),
        "must be integers": lambda: jax.jit(partial(jb.weights.for_ids, 0, num_resamples=2))(Y),
    }
    for cause, attempt in refusals.items():
        with pytest.raises((TypeError, ValueError), match=cause):
            attempt()


def test_the_step_calls_no_host_on_a_gpu():
    accumulator = jb.Accumulator(num_resamples=50)
    text = cuda_text(accumulator.update, accumulator.init(0, like=X), X)
    assert "callback" not in text


def test_an_id_has_its_weights_in_any_batch_and_spelling():
    ids = np.array([-1, 7, 2**31 - 1, 7])
    weights = jb.weights.for_ids(0, ids, 5000)
    traced = jax.jit(partial(jb.weights.for_ids, 0, num_resamples=5000))
    np.testing.assert_allclose(traced(ids[::-1])[:, ::-1], weights, 1e-6)
    np.testing.assert_allclose(
        jb.weights.for_ids(0, [7.0, 2**32 + 7], 10)[:, 0], weights[:10, 1], 1e-6
    )
    assert_law(weights[:, :3], stats.expon)
    counts = np.asarray(jb.weights.for_ids(1, ["a", "b", "a\0"], 5000, bayesian=False))
    assert_mean(np.column_stack([counts, (counts - 1) ** 2, counts[:, 0] * counts[:, 2]]), 1)


def on_three_devices():
    jax.config.update("jax_num_cpu_devices", 3)
    accumulator, rows = jb.Accumulator(num_resamples=2000), Y.reshape(5, 60)
    expected = jb.bayesian_bootstrap(0, Y, num_resamples=2000)
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        mesh = jax.make_mesh((3,), ("rows",), (kind,))
        batches = jax.device_put(rows, jax.NamedSharding(mesh, jax.P(None, "rows")))
        on_shards = partial(jax.shard_map, mesh=mesh, out_specs=jax.P())

        def loop(batches):
            state = accumulator.init(0, like=batches[0])
            return jax.lax.scan(lambda s, y: (accumulator.update(s, y), None), state, batches)[0]

        def merged(batches):
            return accumulator.merge(loop(batches), axis_name="rows")

        def step(state, y, ids=None):
            return accumulator.merge(accumulator.update(state, y, ids=ids), axis_name="rows")

        assert_same(accumulator.result(jax.jit(loop)(batches)), expected)
        for check in True, False:
            whole = jax.jit(on_shards(merged, in_specs=jax.P(None, "rows"), check_vma=check))
            assert_same(accumulator.result(whole(batches)), expected)
        collectives = r" (all-gather|all-reduce|all-to-all|collective-permute)(-start)?\("
        assert len(re.findall(collectives, whole.lower(batches).compile().as_text())) == 1

        def with_padding(batches, is_real):
            def step(state, batch):
                return accumulator.update(state, batch[0], where=batch[1]), None

            state = accumulator.init(0, like=batches[0])
            state, _ = jax.lax.scan(step, state, (batches, is_real))
            return accumulator.merge(state, axis_name="rows")

        sharded = jax.device_put((padded(Y)[:, :63], IS_REAL[:, :63]), batches.sharding)
        state = jax.jit(on_shards(with_padding, in_specs=jax.P(None, "rows")))(*sharded)
        kept, result = padded(Y)[:, :63][IS_REAL[:, :63]], accumulator.result(state)
        assert state.num_rows == len(kept)
        np.testing.assert_allclose(result.estimate, kept.mean(), 1e-6)
        np.testing.assert_allclose(result.standard_error, stats.sem(kept), 0.08)

        # A replicated state's earlier rows count once, or where that cannot be known are refused.
        specs = jax.P(), jax.P("rows"), jax.P("rows")
        for check, ids in (True, None), (False, None), (True, USERS), (False, USERS):
            one_step, state = (
                jax.jit(on_shards(step, in_specs=specs, check_vma=check)),
                accumulator.init(0),
            )
            for i in range(5):
                own = ids if ids is None else ids.reshape(5, 60)[i]
                state = one_step(
                    state, *jax.device_put((rows[i], own), jax.NamedSharding(mesh, specs[1]))
                )
            if check:
                at_once = accumulator.update(accumulator.init(0), Y, ids=ids)
                assert_same(accumulator.result(state), accumulator.result(at_once))
            else:
                with pytest.raises(ValueError, match="overlap"):
                    accumulator.result(state)


@pytest.mark.slow
def test_shards_take_turns_and_merge_in_one_collective():
    finish(start("resampling.test_loops", "on_three_devices()"))


@pytest.mark.slow
def test_shards_under_vmap_need_row_numbers_of_their_own():
    accumulator = jb.Accumulator(num_resamples=5000)

    @partial(jax.vmap, axis_name="shards", out_axes=None)
    def merged(y, first_row):
        return accumulator.merge(
            accumulator.update(accumulator.init(0, first_row), y), axis_name="shards"
        )

    result = accumulator.result(merged(Y.reshape(3, 100), np.array([0, 100, 5000])))
    assert_standard_error(result, Y.std() / 301**0.5)
    with pytest.raises(ValueError, match="overlap"):
        accumulator.result(merged(Y.reshape(3, 100), np.zeros(3, int)))


def test_a_gap_in_the_row_numbers_hides_no_overlap_from_a_trace():
    accumulator = jb.Accumulator(num_resamples=50)
    first = accumulator.update(accumulator.init(0), Y)
    both = accumulator.update(first, Y, first_row=5000)
    with pytest.raises(ValueError, match="overlap"):
        accumulator.result(jax.jit(accumulator.merge)(both, first))


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.slow)])
def test_shards_that_differ_only_in_their_groups_do_not_overlap(wrap):
    accumulator = jb.Accumulator(num_resamples=50, num_groups=2)
    update = partial(wrap(accumulator.update), accumulator.init(0), np.zeros(300), ids=USERS)
    shards = [update(by=np.full(300, group)) for group in range(2)]
    assert accumulator.merge(*shards).num_rows == 600


def test_groups_cannot_begin_late_or_change_their_kind():
    accumulator = jb.Accumulator(num_resamples=50, nan_policy="omit")
    with pytest.raises(ValueError, match="by= with every chunk"):
        accumulator.update(accumulator.update(accumulator.init(0), Y), Y * np.nan, by=ARMS)
    with pytest.raises(ValueError, match="needs num_groups"):
        accumulator.update(accumulator.init(0, like=Y), Y, by=ARMS)
    with pytest.raises(TypeError, match="text in some chunks"):
        accumulator.update(accumulator.update(accumulator.init(0), Y, by=ARMS), Y, by=["a"] * 300)


def test_a_dict_is_refused_since_jit_would_sort_its_arrays():
    accumulator = jb.Accumulator(jb.stats.ratio)
    batch = {"numerator": jnp.ones(8), "denominator": 2 * jnp.ones(8)}
    for update in accumulator.update, jax.jit(accumulator.update):
        with pytest.raises(TypeError, match="not a dict"):
            update(accumulator.init(0), batch)
    with pytest.raises(TypeError, match="not a dict"):
        accumulator.init(0, like=batch)


def test_a_total_with_gaps_can_be_scanned():
    accumulator = jb.Accumulator(jb.stats.total, 200, nan_policy="omit")
    y = np.where(np.arange(300) % 7, Y, np.nan)
    result = accumulator.result(in_a_scan(accumulator, y))
    assert_same(result, accumulator.result(accumulator.update(accumulator.init(0), y)))
    np.testing.assert_allclose(result.estimate, np.nansum(y), 1e-6)


@pytest.mark.parametrize("average", ["micro", None])
def test_a_traced_label_out_of_range_is_no_gap_to_omit(average):
    f1 = partial(jb.stats.f1, average=average, classes=3)
    accumulator = jb.Accumulator(f1, 20, nan_policy="omit")
    update = partial(jax.jit(accumulator.update), accumulator.init(0))
    labels = LABELS.astype(np.float32)
    with pytest.raises(ValueError, match="invalid value"):
        accumulator.result(update((labels, GUESSES % 3)))
    with_gaps = accumulator.result(update((np.where(labels < 3, labels, np.nan), GUESSES % 3)))
    assert np.all(with_gaps.num_omitted == np.sum(LABELS == 3))


@pytest.mark.parametrize("num_models", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_many_classes_are_summed_as_they_are_in_memory(num_models):
    rng = np.random.default_rng(2)
    labels = rng.integers(140, size=300)
    guesses = np.where(rng.random((2, 300)) < 0.6, labels, rng.integers(140, size=(2, 300))).T
    data = labels, guesses if num_models else guesses[:, 0]
    f1 = partial(jb.stats.f1, average="weighted", classes=list(range(5, 140)))
    accumulator = jb.Accumulator(f1, 100)
    expected = jb.bayesian_bootstrap(0, data, f1, 100)
    assert_same(accumulator.result(in_a_scan(accumulator, data)), expected)
    assert_same(accumulator.result(accumulator.update(accumulator.init(0), data)), expected)

    grouped = jb.Accumulator(f1, 100, num_groups=3, nan_policy="omit")
    is_kept = (ARMS == 2) & (np.arange(300) % 7 > 0)
    with_gaps = np.where(np.arange(300) % 7, labels, np.nan), data[1]
    result = grouped.result(in_a_scan(grouped, with_gaps, by=ARMS, ids=USERS))
    alone = accumulator.update(accumulator.init(0), data, where=is_kept, ids=USERS)
    np.testing.assert_allclose(result.replicates[:, 2], accumulator.result(alone).replicates, 1e-4)
