import contextlib
import errno
import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import rewrite

from jaxboot.bandits import Histogram, Hybrid, Linear, Thompson, saved_arms

FIXTURES = Path(__file__).parents[1] / "fixtures"
POLICIES = [Thompson(3, (0, 10)), Histogram(3, (0, 10), grid=4), Linear(3, 2)]
each = pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)


def learn(policy, state):
    extra = {"contexts": [[1, 0.1], [1, 2], [1, -3]]} if isinstance(policy, Linear) else {}
    return policy.update(state, [0, 1, 1], [0.1, 10, 7], **extra)


@each
def test_save_load_and_go_on_equals_the_uninterrupted_run(policy, tmp_path):
    state = learn(policy, policy.init())
    policy.save(tmp_path / "state", state)
    resumed = learn(policy, policy.load(str(tmp_path / "state")))
    np.testing.assert_array_equal(resumed._totals, learn(policy, state)._totals)
    assert os.listdir(tmp_path) == ["state"]


@each
def test_a_format_1_file_opens_whole(policy):
    state = policy.load(FIXTURES / f"format_1_{type(policy).__name__.lower()}.npz")
    expected = learn(policy, policy.init())
    np.testing.assert_allclose(
        *(np.asarray(s._totals, float).sum(0) for s in (state, expected)), 1e-13
    )


def test_files_that_cannot_be_used_are_refused_with_the_cause(tmp_path):
    policy, path = POLICIES[0], tmp_path / "state.npz"
    policy.save(path, policy.init())
    with pytest.raises(ValueError, match="kind Thompson, not Histogram"):
        POLICIES[1].load(path)
    with pytest.raises(ValueError, match="bounds"):
        Thompson(3, (0, 1)).load(path)
    whole = path.read_bytes()
    for length in 0, 10, len(whole) // 2, len(whole) - 1:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            policy.load(path)
    np.savez(path, format=5)
    with pytest.raises(ValueError, match="Upgrade"):
        policy.load(path)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    policy, path = POLICIES[0], tmp_path / "state.npz"
    policy.save(path, learn(policy, policy.init()))

    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        policy.save(path, policy.init())
    np.testing.assert_array_equal(policy.load(path).counts, [1, 2, 0])
    assert os.listdir(tmp_path) == ["state.npz"]


@pytest.mark.parametrize(
    "damage",
    [
        {"totals": np.zeros((2, 4, 3), np.float32)},
        {"totals": np.zeros((2, 3, 2), np.float32)},
        {"totals": np.full((2, 3, 3), np.nan, np.float32)},
        {"totals": np.full((2, 3, 3), -1, np.float32)},
        {"totals": np.full((2, 3, 3), "1")},
        {"totals": None},
        {"num_rejected": None},
        {"num_rejected": [0, 0]},
        {"feature_names": np.frombuffer(b'["x"]', np.uint8)},
        {"arms": None},
        {"num_decays": None},
        {"owner": "[1]"},
    ],
)
def test_a_damaged_state_is_refused(damage, tmp_path):
    policy, path = POLICIES[0], tmp_path / "state.npz"
    policy.save(path, policy.init())
    rewrite(path, **damage)
    with pytest.raises(ValueError, match="damaged"):
        policy.load(path)


def test_a_changed_byte_is_refused_or_changes_nothing(tmp_path):
    policy, path = POLICIES[0], tmp_path / "state.npz"
    state = learn(policy, policy.init())
    policy.save(path, state)
    whole = path.read_bytes()
    for place in np.random.default_rng(0).integers(len(whole), size=400):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x21]) + whole[place + 1 :])
        try:
            np.testing.assert_array_equal(policy.load(path)._totals, state._totals)
        except ValueError as error:
            assert "damaged" in str(error)


def test_a_state_that_could_not_be_loaded_does_not_replace_a_good_one(tmp_path):
    policy, path = POLICIES[0], tmp_path / "state.npz"
    state = learn(policy, policy.init())
    policy.save(path, state)
    with pytest.raises(ValueError, match="NaN"):
        policy.save(path, replace(state, _totals=state._totals * np.nan))
    np.testing.assert_array_equal(policy.load(path).counts, [1, 2, 0])


def test_the_next_save_clears_what_a_killed_one_left_and_syncs_the_folder(tmp_path, monkeypatch):
    policy, path = POLICIES[0], tmp_path / "state[1].npz"
    script = (
        "import os, sys, jaxboot as jb\n"
        "os.fsync = lambda _: os._exit(9)\n"
        "policy = jb.bandits.Thompson(3)\n"
        "policy.save(sys.argv[1], policy.init())"
    )
    assert subprocess.call([sys.executable, "-c", script, path]) == 9
    assert len(os.listdir(tmp_path)) == 1
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, path.exists()))
    )
    policy.save(path, policy.init())
    assert os.listdir(tmp_path) == [path.name]
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_saves_from_several_threads_all_succeed(tmp_path):
    policy, path = POLICIES[0], tmp_path / "state.npz"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(policy.save, [path] * 40, [learn(policy, policy.init())] * 40))
    assert os.listdir(tmp_path) == [path.name]
    np.testing.assert_array_equal(policy.load(path).counts, [1, 2, 0])


def test_a_format_2_file_opens_whole():
    path = FIXTURES / "format_2_thompson.npz"
    policy = Thompson(saved_arms(path), (0, np.inf), num_groups=2)
    state = policy.update(policy.load(path), "red", 1, groups=0)
    assert (policy.arms, state.num_rejected) == (("green", "blue"), 1)
    expected = [[0, 0, 0], [0, 0, 0], [2, 17, 149], [0, 0, 0]]
    np.testing.assert_array_equal(state._totals.sum(0), expected)


def test_a_format_3_file_opens_whole():
    path = FIXTURES / "format_3_linear.npz"
    policy = Linear(saved_arms(path), 2)
    state = policy.update(policy.load(path), ["red"], [1], contexts=[[1, 1]])
    assert (policy.arms, state.feature_names) == (("grün", "blue\0"), ("one", "age"))
    assert (state.num_rejected, state._num_decays) == (1, 1)
    expected = [[0.5, *np.outer([1, 3, 7], [1, 3, 7]).ravel() / 2], [0] * 10]
    np.testing.assert_array_equal(state._totals.sum(0), expected)


def test_format_4_files_open_whole():
    state = Thompson(2, (-np.inf, np.inf)).load(FIXTURES / "format_4_signed.npz")
    np.testing.assert_array_equal(state._totals.sum(0), [[2, -1, 13], [1, 5, 25]])
    state = Hybrid(["red", "green"], 1).load(FIXTURES / "format_4_hybrid.npz")
    np.testing.assert_array_equal(state._totals.sum(0), [[0, 0, 0], [1, 3, -7]])
    np.testing.assert_array_equal(state._shared.sum(0), [*np.outer([1, 3, -7], [1, 3, -7]).flat, 7])


def test_an_older_file_of_rewards_that_may_be_negative_is_measured_from_zero():
    policy = Thompson(2, (-10, np.inf))
    state = policy.load(FIXTURES / "format_3_thompson.npz")
    np.testing.assert_array_equal(state._totals.sum(0), [[1, -4, 16], [2, 5, 37]])


@pytest.mark.parametrize("released", [True, False], ids=["format 2", "this format"])
def test_a_directory_that_hides_members_is_refused(released, tmp_path):
    path = tmp_path / "state.npz"
    policy = Thompson(["blue", "green"], (0, np.inf), num_groups=2)
    path.write_bytes((FIXTURES / "format_2_thompson.npz").read_bytes())
    if not released:
        policy.save(path, policy.load(path))
    whole = path.read_bytes()
    entries = [match.start() for match in re.finditer(b"PK\x01\x02", whole)]
    assert len(entries) >= 6
    for start in entries[:-1]:
        # A long comment on one entry swallows those that follow it.
        path.write_bytes(whole[: start + 33] + b"\x10" + whole[start + 34 :])
        for read in policy.load, saved_arms:
            with pytest.raises(ValueError, match="damaged"):
                read(path)


@pytest.mark.parametrize(
    "names",
    [
        [*map(str, range(100_000)), "x" * 2000],
        ["a", "a\0", "\ud800", ""],
        [-1, 2**63, 2**70],
    ],
    ids=["one long", "odd text", "huge integers"],
)
def test_names_are_stored_whole_and_at_their_own_length(names, tmp_path):
    policy, path = Thompson(names), tmp_path / "state.npz"
    policy.save(path, policy.update(policy.init(), names[1], 1))
    assert path.stat().st_size < 5000 + 35 * len(names)
    assert saved_arms(path) == tuple(names)
    assert policy.load(path).counts.argmax() == 1


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_folder_that_cannot_be_synced_fails_a_save_only_if_the_disk_has(
    code, tmp_path, monkeypatch
):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    policy, path = POLICIES[0], tmp_path / "state.npz"
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError) if code == errno.EIO else contextlib.nullcontext():
        policy.save(path, learn(policy, policy.init()))
    np.testing.assert_array_equal(policy.load(path).counts, [1, 2, 0])
