"""An eager run's progress, and the file from which the same call goes on.

The file has a *member* for each array in a ``Progress``, named by its path of fields, such as
``warmup.run.state.position``. So renaming a field of any record in there breaks saved files. The
file's *owner* describes the call that wrote it, and another call is refused.

This serves the option ``checkpoint=``. The *driver* is the loop of ``jb.metropolis``, and each of
its *attempts* is a warm-up and then sampling. Progress can be saved after each *turn* of warm-up,
and after each batch of draws. A *run* holds the chains' state and their tuned moves, among them the
mixture that is fitted to the target. A density is *on the host* if it is called in plain Python.
"""

import hashlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core import archive
from jaxboot._core.types import PyTree
from jaxboot.mcmc._attempts import Attempt, SamplingPlan
from jaxboot.mcmc._ensemble import Moves
from jaxboot.mcmc._moves import State
from jaxboot.mcmc._sampling import Drawn, Tally
from jaxboot.mcmc.target.density import Density, slack_of
from jaxboot.mcmc.warmup.stages import Warmup

_FORMAT = 1
# Saves are spaced by so many seconds, and by so many times the length of the last one.
_LEAST_SECONDS_APART = 1.0
_WORK_OVER_SAVING = 20
# Only these fields of ``Moves`` are saved. The moves themselves come from the call.
_FIELDS_OF_MOVES = "mixture", "scale", "labels", "jumps_a_cycle", "linked", "refresh"
# Fields of these names are not saved, in any record, since the call gives them again.
_FROM_THE_CALL = "stream", "origin", "is_angle", "acceptance", "most_points"


class Progress(NamedTuple):
    """How far an eager call has got within one attempt."""

    attempt: Attempt
    turn: int  # of the attempt's warm-up, which is next
    warmup: Warmup  # whose run goes on through the sampling
    tally: Tally  # each chain's counts of accepted proposals
    draws: State

    @property
    def drawn(self) -> Drawn:
        """The run and its draws so far, with a mixture of one component cut down to that one.

        Sampling and the convergence checks take this. The mixture's arrays have spare room for more
        modes, and without it simpler programs are compiled.
        """
        run = self.warmup.run
        return Drawn(run.with_moves(mixture=run.moves.mixture.trimmed()), self.tally, self.draws)

    @classmethod
    def at_the_start(cls, attempt: Attempt, warmup: Warmup) -> "Progress":
        """Return the progress of an attempt that has taken no turn and has no draws.

        The driver begins each attempt so, with ``warmup`` as the last attempt left it.
        """
        nothing = Drawn.none(warmup.run)
        return cls(attempt, 0, warmup, nothing.tally, nothing.draws)


class Checkpoint:
    """Holds the latest progress, and writes it every so often. With no path it writes nothing."""

    def __init__(self, path: archive.PathLike | None, density: Density, plan: SamplingPlan) -> None:
        self.path = path
        self._latest: Progress | None = None  # None if there is nothing new to write
        self._due = 0.0  # the time from which the next progress is written
        self._owner = {} if path is None else _owner_of(density, plan)
        self._saved: dict[str, np.ndarray] | None = None
        if path is None:
            return
        self._checksum = density.function.checksum() if density.noisy else 0
        if Path(path).exists():
            self._saved = archive.load(path, _FORMAT, self._owner)
        if not Path(path).resolve().parent.is_dir():
            raise FileNotFoundError(f"The folder of {path} does not exist.")

    @property
    def dtype(self) -> np.dtype | None:
        """The precision that the saved run had reached, if there is one.

        The driver reads it so that a run that had moved to float64 does not try float32 again.
        """
        with archive.refusing_damage(self.path or ""):
            return None if self._saved is None else self._saved["draws.position"].dtype

    def restored(self, blank: Progress) -> Progress | None:
        """Fill in a progress from the file, if that holds one of the same precision.

        ``blank`` is the start of a new run. It gives the structure, and the fields that are not
        saved.
        """
        if self._saved is None or self.dtype != blank.draws.position.dtype:
            return None
        with archive.refusing_damage(self.path or ""):
            return _filled(blank, "", self._saved)

    def note(self, progress: Progress) -> None:
        """Remember the progress, and write it if a save is due.

        The driver calls this after each turn and each batch of draws, too often to write every
        time.
        """
        self._latest = progress
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        """Write the latest progress, unless it has been written already.

        The driver also calls this on its way out, so that an error or an interrupt loses nothing.
        """
        if self.path is None or self._latest is None:
            return
        began = time.monotonic()
        members = dict(_members(self._latest, ""), checksum=np.asarray(self._checksum))
        archive.save(self.path, _FORMAT, self._owner, members)
        self._latest = None
        ended = time.monotonic()
        self._due = ended + max(_LEAST_SECONDS_APART, _WORK_OVER_SAVING * (ended - began))

    def check_density(self, density: Density, state: State) -> None:
        """Refuse a density that no longer gives the saved values.

        The owner does not describe the function or its data, so two restored chains are evaluated
        again. ``slack_of`` is the difference that rounding may explain. A density is *noisy* if its
        value may be a random estimate. If it proves to be one, the checksum of its data decides.
        """
        positions, saved = state.of_chains(slice(2))
        now = density.evaluate(positions)
        if (np.abs(now - saved) <= slack_of(saved)).all():
            return
        # A density that is allowed to be noisy may still prove to repeat itself.
        is_random = density.noisy and not np.array_equal(now, density.evaluate(positions), True)
        saved_checksum = (self._saved or {}).get("checksum", self._checksum)
        if not is_random or saved_checksum != self._checksum:
            raise ValueError(
                f"{self.path} was made with another density, or with other data. Restore those, or "
                "give a new checkpoint= to start afresh."
            )


def ran_on_the_host(path: archive.PathLike | None) -> bool:
    """Tell whether a file holds a run that had found its density to need the host.

    The same call must then go straight to the host. It would otherwise trace the density again, and
    be refused as another owner.
    """
    if path is None or not Path(path).exists():
        return False
    members = archive.read(path)
    with archive.refusing_damage(path):
        return bool(json.loads(str(members["owner"])).get("on_host"))


def _owner_of(density: Density, plan: SamplingPlan) -> dict[str, object]:
    """Return what must be the same for a call to go on from a file.

    It is written into the file and compared on loading, so that no call takes up another's run.
    """

    def digest(*values: PyTree, dtype: type = np.float32) -> str:
        """Hash the values, as float32 since machines may differ in the last digits of a float64."""
        arrays = [np.asarray(leaf, dtype).tobytes() for leaf in jax.tree.leaves(values)]
        return hashlib.blake2b(b"".join(arrays), digest_size=8).hexdigest()

    space = density.space
    return {
        "kind": "metropolis",
        "key": digest(plan.stream, dtype=np.uint32),
        "on_host": density.on_host,
        "parameters": space.layout.names("x"),
        "bounds": digest(space.low, space.high, space.discrete, space.is_angle),
        # A model's other starts are draws of its prior, which differ between versions of JAX.
        "initial": digest(plan.positions[:, :1] if plan.scatter else plan.positions),
        "num_chains": plan.positions.shape[1],
        "moves": [type(move).__name__ for move in plan.moves],
        "covariance": digest(plan.factor),
        "target_acceptance": round(float(plan.acceptance), 6),
        "num_warmup": plan.num_warmup,
        "num_samples": plan.num_samples,
        "thin": plan.thin,
        "effort": plan.effort,
    }


def _parts(node: PyTree) -> dict[str, PyTree] | None:
    """Return a record's saved fields by name, or None if it is an array or a number.

    A record is a named tuple or the run's ``Moves``. Saving and restoring both walk the records
    through this, so that they agree on the members.
    """
    names = _FIELDS_OF_MOVES if isinstance(node, Moves) else getattr(node, "_fields", None)
    if names is None:
        return None
    parts = {name: getattr(node, name) for name in names if name not in _FROM_THE_CALL}
    return {name: part for name, part in parts.items() if part is not None}


def _members(node: PyTree, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and value of each array under a node, whose own path is ``prefix``."""
    parts = _parts(node)
    if parts is None:
        yield prefix.removesuffix("."), np.asarray(node)
        return
    for name, part in parts.items():
        yield from _members(part, f"{prefix}{name}.")


def _filled(blank: PyTree, prefix: str, saved: dict[str, np.ndarray]) -> PyTree:
    """Return ``blank``, whose path is ``prefix``, with the saved members in place of its own."""
    parts = _parts(blank)
    if parts is None:
        member = prefix.removesuffix(".")
        array = saved[member]
        first_fixed_axis = 1 if prefix.startswith("draws.") else 0  # the number of draws grows
        if array.shape[first_fixed_axis:] != np.shape(blank)[first_fixed_axis:]:
            raise ValueError(f"{member} has shape {array.shape}")
        # A field that was a Python number is restored as one.
        return array if hasattr(blank, "dtype") else array.item()
    filled = {name: _filled(part, f"{prefix}{name}.", saved) for name, part in parts.items()}
    # The share of a position that a jump redraws is no field of ``Moves``, but lies in its jumps.
    if "refresh" in filled:
        blank = blank.with_refresh(filled.pop("refresh"))
    return blank._replace(**filled)
