"""Saved state: a versioned ``.npz`` with no pickle, written atomically."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

PathLike = str | os.PathLike[str]


def save(path: PathLike, version: int, owner: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """``owner`` holds the settings under which the arrays have their meaning."""
    target = Path(path).resolve()
    contents: dict[str, Any] = {"format": version, "owner": json.dumps(owner), **arrays}
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist.")
    # A digest, since the name itself may be too long to extend.
    prefix = "." + hashlib.blake2b(os.fsencode(target.name), digest_size=8).hexdigest()
    for left_by_a_killed_save in target.parent.glob(f"{prefix}-*.partial"):
        with suppress(OSError):
            left_by_a_killed_save.unlink()
    while not _write(target.with_name(f"{prefix}-{uuid.uuid4().hex}.partial"), target, contents):
        pass
    if os.name == "posix":  # the rename lasts through a power cut only once the folder is synced
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _write(partial: Path, target: Path, contents: Mapping[str, Any]) -> bool:
    """False if a save that began meanwhile took ``partial`` for a leftover."""
    file = partial.open("xb")
    try:
        with file:
            np.savez(file, **contents)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except FileNotFoundError:
        return False
    finally:
        partial.unlink(missing_ok=True)
    return True


@contextmanager
def refusing_damage(path: PathLike) -> Iterator[None]:
    """Damaged bytes can make a reader raise nearly anything."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is truncated, damaged, or not a jaxboot state: {cause}"
        ) from error


def load(path: PathLike, newest: int, owner: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The arrays that the same ``owner`` saved, in a format up to ``newest``."""
    with open(path, "rb") as file, refusing_damage(path):
        contents = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        version = int(contents["format"])
        known = version <= newest or "owner" in contents
        saved_by = dict(json.loads(str(contents["owner"]))) if known else owner
    # Each kind of state numbers its own formats.
    check_owner(str(path), saved_by, {"kind": owner["kind"]})
    if version > newest:
        raise ValueError(
            f"{path} has format {version}, and this jaxboot reads up to {newest}. Upgrade jaxboot."
        )
    check_owner(str(path), saved_by, json.loads(json.dumps(owner)))
    return contents


def check_array(name: str, array: Any, kinds: str, *shapes: tuple[int, ...]) -> None:
    """``kinds`` are NumPy's letters for the types that it may have."""
    array = np.asarray(array)
    if array.dtype.kind not in kinds or array.shape not in shapes:
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}, not shape {shapes[0]}.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or an infinite value.")


def check_owner(what: str, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for setting, value in wanted.items():
        if found.get(setting) != value:
            raise ValueError(f"{what} was made with {setting} {found.get(setting)}, not {value}.")
