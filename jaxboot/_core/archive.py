"""Saved state: a versioned ``.npz`` with no pickle, written atomically.

Beside its arrays, a file holds three members. ``format`` is its version. ``owner`` is the JSON of
the settings under which the arrays have their meaning, among them the ``kind`` of object that saved
it. ``members`` lists the other members. A zip file checks the bytes of each but not its own
directory, so this list is what reveals a member that damage has hidden.

A state is all that is needed to go on later: a bandit's sums of rewards, the chains of Metropolis,
or the running sums of an accumulator, which bootstraps data a chunk at a time. One that was loaded
wrongly would spoil all that is added to it, so damage is refused.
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
# A zip file ends with a record that starts with this signature, and lies within this many bytes.
_END_SIGNATURE = b"PK\x05\x06"
_END_RECORD_REACH = 2**17


def save(path: PathLike, version: int, owner: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write ``arrays`` to ``path``, so that a crash leaves either the old file or the new one.

    The contents go to a hidden partial file, which is synced and then renamed. Partial files that
    earlier saves left for this path are removed first.
    """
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
    is_written = False
    while not is_written:
        partial = target.with_name(f"{prefix}-{uuid.uuid4().hex}.partial")
        is_written = _write(partial, target, contents)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk. Only then does a rename last through a power cut."""
    with _where_supported():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _where_supported() -> Iterator[None]:
    """Ignore an ``OSError`` in this scope, unless it shows that the disk is full or failing.

    Windows and some network drives refuse to sync a folder or to set a mode, at no loss.
    """
    try:
        yield
    except OSError as error:
        if error.errno in _FAILURES_OF_THE_DISK:
            raise


def _write(partial: Path, target: Path, contents: Mapping[str, Any]) -> bool:
    """Write ``partial`` and rename it to ``target``, keeping the permissions of any old file.

    Return False if a save that began meanwhile took ``partial`` for a leftover and removed it.
    """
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
    """Turn any error in this scope into a ``ValueError`` that calls the file damaged.

    Damaged bytes can make a reader raise nearly anything. Only a ``MemoryError`` is let through.
    Loaders also put their own reading and checking of the members in this scope.
    """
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
    """Return all the members of a saved file by name, or refuse it if any is damaged or missing.

    Unlike ``load``, it asks for no owner. That suits a caller who looks into a file to learn its
    settings, such as the arms of a saved bandit.
    """
    with open(path, "rb") as file, refusing_damage(path):
        contents = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        if len(contents) != _num_members(file):
            raise ValueError("its zip directory hides a member")
        if "members" in contents:
            missing = set(json.loads(str(contents["members"]))) - contents.keys()
            if missing:
                raise KeyError(missing.pop())
    return contents


def _num_members(file: BinaryIO) -> int:
    """Return the count of members that the end record of a zip file gives.

    ``read`` compares it with the members that it found. That guards a file with no ``members``
    list of its own.
    """
    file_size = file.seek(0, os.SEEK_END)
    file.seek(max(file_size - _END_RECORD_REACH, 0))
    _, _, end_record = file.read().rpartition(_END_SIGNATURE)
    return int.from_bytes(end_record[6:8], "little")  # the field for the total of entries


def load(path: PathLike, newest: int, owner: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return a file's members by name, or refuse it if its settings or its format do not fit.

    ``owner`` holds the settings of the object that is loading it, each of which must equal the
    saved one. ``newest`` is the highest version of the format that this object can read.
    """
    contents = read(path)
    with refusing_damage(path):
        version = int(contents["format"])
        if version > newest and "owner" not in contents:
            saved_by = owner  # a later format need not have one, and is refused below
        else:
            saved_by = dict(json.loads(str(contents["owner"])))
    # Each kind of state numbers its own formats, so the kind is checked before the version.
    check_owner(str(path), saved_by, {"kind": owner["kind"]})
    if version > newest:
        raise ValueError(
            f"{path} has format {version}, and this jaxboot reads up to {newest}. Upgrade jaxboot."
        )
    as_saved = json.loads(json.dumps(owner))  # in which tuples have become lists
    check_owner(str(path), saved_by, as_saved)
    return contents


def packed(names: Iterable[str | int]) -> np.ndarray:
    """Return names as an array that can be saved: the UTF-8 bytes of a JSON list.

    An array of strings would pad each to the longest, and would drop a NUL at the end of one. A
    bandit saves the names of its arms in this way.
    """
    text = json.dumps(list(names), ensure_ascii=False, separators=(",", ":"))
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)


def unpacked(array: np.ndarray) -> list[Any]:
    """Return the list of names that ``packed`` encoded."""
    return list(json.loads(array.tobytes().decode(errors="surrogatepass")))


def check_array(name: str, array: Any, kinds: str, *shapes: tuple[int, ...]) -> None:
    """Refuse a loaded array unless it is finite and has one of these ``kinds`` and ``shapes``.

    ``kinds`` are NumPy's letters for types, such as "iu" for integers. A file may be intact and
    still not fit its reader. Loaders call this inside ``refusing_damage``, so that such a file
    fails at once and not in a later computation.
    """
    array = np.asarray(array)
    if array.dtype.kind not in kinds or array.shape not in shapes:
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}, not shape {shapes[0]}.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or an infinite value.")


def check_owner(what: str, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse ``what`` if any of the ``wanted`` settings has another value in ``found``.

    A state's sums mean something only under the settings that made them. So this guards both a file
    that is loaded and a state that is handed to an accumulator or a bandit. ``what`` names it in
    the message.
    """
    for setting, value in wanted.items():
        if found.get(setting) != value:
            raise ValueError(f"{what} was made with {setting} {found.get(setting)}, not {value}.")
