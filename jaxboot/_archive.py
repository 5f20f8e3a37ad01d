"""Saved state: a versioned ``.npz`` with no pickle, written atomically."""

import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1

PathLike = str | os.PathLike[str]


def save(path: PathLike, owner: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """``owner`` holds the settings under which the arrays have their meaning."""
    target = Path(path).resolve()
    contents: dict[str, Any] = {"format": FORMAT, "owner": json.dumps(owner), **arrays}
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, **contents)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: PathLike, owner: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The arrays that the same ``owner`` saved."""
    with open(path, "rb") as file:
        try:
            contents = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            version = int(contents["format"])
            saved_by = json.loads(str(contents["owner"])) if version <= FORMAT else {}
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError, OSError, RuntimeError) as error:
            raise ValueError(f"{path} is truncated, damaged, or not a jaxboot state.") from error
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this jaxboot reads up to {FORMAT}. Upgrade jaxboot."
        )
    check_owner(str(path), saved_by, json.loads(json.dumps(owner)))
    return contents


def check_owner(what: str, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for setting, value in wanted.items():
        if found.get(setting) != value:
            raise ValueError(f"{what} was made with {setting} {found.get(setting)}, not {value}.")
