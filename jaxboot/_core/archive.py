"""Saved state: a versioned ``.npz`` with no pickle, written atomically.

A zip file checks the bytes of each member, but not its own list of them. So a state lists its
members, and one that damage has hidden is missed.
"""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

PathLike = str | os.PathLike[str]

_FAILURES_OF_THE_DISK = errno.EIO, errno.ENOSPC, errno.EDQUOT


def save(path: PathLike, version: int, owner: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """``owner`` holds the settings under which the arrays have their meaning."""
    target = Path(path).resolve()
    contents: dict[str, Any] = {"format": version, "owner": json.dumps(owner), **arrays}
    contents["members"] = json.dumps(list(contents))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist.")
    # A digest, since the name itself may be too long to extend.
    prefix = "." + hashlib.blake2b(os.fsencode(target.name), digest_size=8).hexdigest()
    for left_by_a_killed_save in target.parent.glob(f"{prefix}-*.partial"):
        with suppress(OSError):
            left_by_a_killed_save.unlink()
    while not _write(target.with_name(f"{prefix}-{uuid.uuid4().hex}.partial"), target, contents):
        pass
    with _where_supported():  # the rename lasts through a power cut only once the folder is synced
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _where_supported() -> Iterator[None]:
    """Windows and some network drives refuse to sync a folder or to set a mode, at no loss."""
    try:
        yield
    except OSError as error:
        if error.errno in _FAILURES_OF_THE_DISK:
            raise


def _write(partial: Path, target: Path, contents: Mapping[str, Any]) -> bool:
    """False if a save that began meanwhile took ``partial`` for a leftover."""
    file = partial.open("xb")
    try:
        with file:
            np.savez(file, **contents)
            file.flush()
            os.fsync(file.fileno())
        with _where_supported():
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


def read(path: PathLike) -> dict[str, np.ndarray]:
    """Return all the members of a state, unless some are missing."""
    with open(path, "rb") as file, refusing_damage(path):
        contents = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        if len(contents) != _num_members(file):
            raise ValueError("its zip directory hides a member")
        if "members" in contents:
            for name in set(json.loads(str(contents["members"]))) - contents.keys():
                raise KeyError(name)
    return contents


def _num_members(file: BinaryIO) -> int:
    """Read the count that ends a zip file. It guards formats 1 and 2, which list no members."""
    file.seek(max(file.seek(0, os.SEEK_END) - 2**17, 0))
    end_record = file.read().rpartition(b"PK\x05\x06")[2]
    return int.from_bytes(end_record[6:8], "little")


def load(path: PathLike, newest: int, owner: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the arrays that the same ``owner`` saved, in a format up to ``newest``."""
    contents = read(path)
    with refusing_damage(path):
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


def packed(names: Iterable[str | int]) -> np.ndarray:
    """Return the bytes of a JSON list.

    An array of strings would pad each to the longest, and would drop a NUL at the end of one.
    """
    text = json.dumps(list(names), ensure_ascii=False, separators=(",", ":"))
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)


def unpacked(array: np.ndarray) -> list[Any]:
    return list(json.loads(array.tobytes().decode(errors="surrogatepass")))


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
