"""Numbered checkpoints of named objects that have ``state_dict`` and ``load_state_dict``."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import warn
from ..parallel.group import ALONE, Group, checked_group, gather_bytes, gather_json, together
from ..storage.files import (
    MAX_BYTES,
    NewerFormatError,
    OverLimitError,
    PathLike,
    as_path,
    check_version,
    pack,
    read_npz,
    unpack,
    write_npz,
)
from ..storage.state_dicts import prefixed, under
from .blocks import Blocks, Listing, buffer_of, joined_to, state_without_blocks
from .checkpointed_settings import Described, described, restore_optimizers, warn_of_differences

FORMAT_VERSION = 1
_FILE_NAME = re.compile(r"checkpoint-(\d{9,})\.npz")


class Checkpoints:
    """Saves and restores the state of several objects together, as ``checkpoint-STEP.npz`` files.

    Args:
        directory: Where the files go. It is made at the first `save`.
        objects: The objects, by name. Each has ``load_state_dict``, and a ``state_dict`` that
            gives a flat dict of arrays, numbers or text. Models, loops, loggers, statistics and
            `EarlyStopping` all do. A `QCritic`'s memory goes into the folder ``memory``, in
            blocks that are written once.
        keep: The number of newest checkpoints that stay.
        group: In a group every rank makes the same calls, and rank 0 writes and reads for all.
        max_bytes: A checkpoint that declares more data than this is refused.
    """

    def __init__(
        self,
        directory: PathLike,
        objects: Mapping[str, Any],
        *,
        keep: int = 3,
        group: Group | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        for name, item in objects.items():
            if not isinstance(name, str) or not name or "/" in name:
                raise ValueError(f"an object's name must be text without '/', got {name!r}")
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise TypeError(f"objects[{name!r}] must have state_dict and load_state_dict")
        self.directory = as_path("directory", directory)
        self._objects = dict(objects)
        self._keep = checks.integer("keep", keep)
        self._group = checked_group(group)
        self._max_bytes = checks.integer("max_bytes", max_bytes)
        self._blocks = Blocks(self.directory / "memory", self._group)
        self._listings: dict[Path, Listing] = {}  # These are the blocks that each file lists.

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first."""
        return steps_in(self.directory)

    def save(self, step: int) -> Path:
        """Write the objects' state as this step's checkpoint, and return its file.

        The write is atomic, and flushed to disk. Then all but the newest ``keep`` checkpoints are
        removed, and any of later steps are renamed to end in ``.superseded``.
        """
        step = checks.integer("step", step, 0)
        group = self._group
        own = together(group, self._states)
        arrays = prefixed("0/", own)
        if group.size > 1:
            arrays |= _differences_from_rank_zero(group, own)
        models = described(self._objects)
        contents = {"objects": list(self._objects), "ranks": group.size, "models": models}
        if listing := self._blocks.write(self._objects):
            contents["blocks"] = self._listings[_file_in(self.directory, step)] = listing
        arrays["format_version"] = np.array(FORMAT_VERSION)
        arrays["checkpoint"] = np.array(json.dumps(contents))
        together(group, lambda: self._write(step, arrays) if group.rank == 0 else None)
        return _file_in(self.directory, step)

    def restore(self, step: int | None = None, *, missing: str = "error") -> int | None:
        """Load a checkpoint into the objects. If one of them refuses it, none is changed.

        What had been changed by assigning a regressor's optimiser is restored too. If a model
        was built with other settings than it had in the checkpoint, a warning names them.

        Args:
            step: The step to load. None is the newest; if that one is damaged, the one before
                is loaded, with a warning. A block of a memory that is damaged in all of them is
                left out, with a warning.
            missing: What happens if there is no checkpoint at all. "error" raises
                FileNotFoundError, and "fresh" leaves the objects as they are.

        Returns:
            The step that was loaded, or None for a fresh start.
        """
        checks.choice("missing", missing, ("error", "fresh"))
        step = checks.optional_integer("step", step, 0)
        group = self._group
        found = together(group, lambda: self._read(step, missing) if group.rank == 0 else {})
        if group.size > 1:
            found = unpack(gather_bytes(group, pack(found))[0])
        if not found:
            return None
        contents = json.loads(str(found["checkpoint"]))
        own = _states_of(group.rank, found, contents.get("blocks", []))
        step = int(found["step"])
        del found  # Loading copies a memory's steps once more.
        # A checkpoint of an earlier release does not describe its models.
        models = contents.get("models", {})
        together(group, lambda: self._load(own, models))
        if group.rank == 0:
            warn_of_differences(self._objects, models)
        return step

    def _states(self) -> dict[str, Array]:
        states = {}
        for name, item in self._objects.items():
            for key, value in state_without_blocks(item).items():
                if not isinstance(value, str):
                    value = checks.numeric(f"objects[{name!r}].state_dict()[{key!r}]", value)
                states[f"{name}/{key}"] = np.asarray(value)
        return states

    def _write(self, step: int, arrays: Mapping[str, Array]) -> None:
        write_npz(_file_in(self.directory, step), arrays)
        # Later steps are from a course that this run has left, and must not pass for its newest.
        for later in [_file_in(self.directory, other) for other in self.steps() if other > step]:
            later.replace(later.with_suffix(".superseded"))
        for old in self.steps()[: -self._keep]:
            _file_in(self.directory, old).unlink()
        # A process that was killed may have left a draft.
        for draft in self.directory.glob(".checkpoint-*.tmp"):
            draft.unlink()
        if any(map(buffer_of, self._objects.values())):
            files = self.directory.glob("checkpoint-*")
            self._listings = {
                file: self._listings.get(file) or self._listing(file) for file in files
            }
            self._blocks.keep_only(self._listings.values())

    def _listing(self, file: Path) -> Listing:
        with suppress(ValueError, KeyError):  # A damaged checkpoint has no use for its blocks.
            return json.loads(str(read_npz(file, self._max_bytes)["checkpoint"]))["blocks"]
        return []

    def _read(self, chosen: int | None, missing: str) -> dict[str, Array]:
        """Return a checkpoint's arrays and its "step", or nothing for a fresh start."""
        steps = self.steps()
        if not steps and missing == "fresh":
            return {}
        if not steps or chosen not in (None, *steps):
            which = "" if chosen is None else f" of step {chosen}; it has {steps}"
            raise FileNotFoundError(f"{self.directory} has no checkpoint{which}")
        candidates = steps[::-1] if chosen is None else [chosen]
        step, arrays, contents = self._soundest(candidates)
        file = _file_in(self.directory, step)
        absent = [name for name in self._objects if name not in contents["objects"]]
        if absent:
            raise ValueError(f"{file} holds {contents['objects']}, not {absent}")
        if contents["ranks"] != self._group.size:
            raise ValueError(f"{file} is of {contents['ranks']} workers, not {self._group.size}")
        blocks = self._blocks.read(contents.get("blocks", []), self._max_bytes)
        return {**arrays, **blocks, "step": np.array(step)}

    def _soundest(self, steps: list[int]) -> tuple[int, dict[str, Array], dict[str, Any]]:
        """Return the first of these checkpoints that is whole, or else one that lacks blocks."""
        first = step, _, contents = _first_whole(self.directory, steps, self._max_bytes)
        if damaged := set(self._blocks.damaged(contents.get("blocks", []))):
            for earlier in steps[steps.index(step) + 1 :]:
                with suppress(ValueError):
                    found = _first_whole(self.directory, [earlier], self._max_bytes)
                    if not self._blocks.damaged(found[2].get("blocks", [])):
                        warn(
                            f"the block {min(damaged)} in {self.directory} is missing or damaged; "
                            f"going back to the checkpoint of step {earlier}"
                        )
                        return found
        return first

    def _load(self, states: Mapping[str, Array], models: Described) -> None:
        """Load all of the objects, or after an error put back those that were loaded."""
        # Loggers go last, since the rows that they drop cannot be put back.
        names = sorted(self._objects, key=lambda name: hasattr(self._objects[name], "dump_tabular"))
        with ExitStack() as undo:
            restore_optimizers(self._objects, models, undo)
            for name in names:
                item = self._objects[name]
                before = {key: np.array(value) for key, value in item.state_dict().items()}
                item.load_state_dict(under(f"{name}/", states))
                undo.callback(item.load_state_dict, before)
            undo.pop_all()


def newest_states(directory: Path, max_bytes: int, with_blocks: bool) -> list[dict[str, Array]]:
    """Return each rank's states in the newest whole checkpoint, or none if there is no file."""
    if not (steps := steps_in(directory)):
        return []
    _, arrays, contents = _first_whole(directory, steps[::-1], max_bytes)
    listing = contents.get("blocks", []) if with_blocks else []
    arrays |= Blocks(directory / "memory", ALONE).read(listing, max_bytes)
    return [_states_of(rank, arrays, listing) for rank in range(contents["ranks"])]


def steps_in(directory: Path) -> list[int]:
    matches = [_FILE_NAME.fullmatch(file.name) for file in directory.glob("*.npz")]
    return sorted(int(match[1]) for match in matches if match)


def _file_in(directory: Path, step: int) -> Path:
    return directory / f"checkpoint-{step:09d}.npz"


def _first_whole(
    directory: Path, steps: list[int], max_bytes: int
) -> tuple[int, dict[str, Array], dict[str, Any]]:
    """Return the step, the arrays and the contents of the first of these that is not damaged."""
    damage = None
    for step in steps:
        if damage is not None:
            warn(f"{damage}; going back to the checkpoint of step {step}")
        file = _file_in(directory, step)
        try:
            arrays = read_npz(file, max_bytes)
            check_version(file, arrays, FORMAT_VERSION)
            if "checkpoint" not in arrays:
                raise ValueError(f"{file} is damaged or not a checkpoint")
            return step, arrays, json.loads(str(arrays["checkpoint"]))
        except (NewerFormatError, OverLimitError):
            raise  # The file is whole, so going back would throw its work away.
        except ValueError as error:
            damage = error
    raise ValueError(f"no checkpoint could be read: {damage}")


def _states_of(rank: int, arrays: Mapping[str, Array], listing: Listing) -> dict[str, Array]:
    """Return one rank's states, from the arrays of a checkpoint and of the listed blocks."""
    own = under("0/", arrays) | under(f"{rank}/", arrays)
    for name in arrays.get(f"absent/{rank}", ()):
        own.pop(str(name), None)
    return joined_to(own, listing[rank], arrays) if listing else own


def _differences_from_rank_zero(group: Group, own: Mapping[str, Array]) -> dict[str, Array]:
    """Return what a checkpoint holds of the other ranks: only where they differ from rank 0.

    A rank's own arrays are under ``RANK/``, and ``absent/RANK`` lists those that it lacks.
    """
    digests = {name: _digest(array) for name, array in own.items()}
    rank_zero = gather_json(group, digests if group.rank == 0 else None)[0]
    differing = {name: array for name, array in own.items() if digests[name] != rank_zero.get(name)}
    absent = sorted(rank_zero.keys() - own.keys())

    arrays: dict[str, Array] = {}
    for rank, packed in enumerate(gather_bytes(group, pack(differing))):
        arrays |= prefixed(f"{rank}/", unpack(packed))
    for rank, names in enumerate(gather_json(group, absent)):
        if names:
            arrays[f"absent/{rank}"] = np.array(names)
    return arrays


def _digest(array: Array) -> str:
    return hashlib.sha256(f"{array.shape}{array.dtype}".encode() + array.tobytes()).hexdigest()
