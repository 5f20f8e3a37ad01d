import os
from pathlib import Path

import numpy as np
import pytest

from jaxboot.bandits import Histogram, Linear, Thompson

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
    np.savez(path, format=2)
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
