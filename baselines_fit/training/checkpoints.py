"""Numbered checkpoints of named objects that have ``state_dict`` and ``load_state_dict``."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import warn
from ..parallel.group import Group, checked_group, gather_bytes, gather_json, together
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

FORMAT_VERSION = 1


class Checkpoints:
    """``checkpoint-STEP.npz`` files in a directory, of which the newest ``keep`` stay.

    In a group every rank makes the same calls, and rank 0 writes and reads for all.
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
        self.directory, self._objects = as_path("directory", directory), dict(objects)
        self._keep, self._group = checks.integer("keep", keep), checked_group(group)
        self._max_bytes = checks.integer("max_bytes", max_bytes)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        names = (
            re.fullmatch(r"checkpoint-(\d{9,})\.npz", f.name) for f in self.directory.glob("*.npz")
        )
        return sorted(int(match[1]) for match in names if match)

    def save(self, step: int) -> Path:
        """Write a checkpoint atomically, and flush it to disk."""
        file, group = self._file(checks.integer("step", step, 0)), self._group
        own = together(group, self._states)
        arrays = prefixed("0/", own)
        if group.size > 1:  # The other ranks add only what differs from rank 0's.
            digests = {
                k: hashlib.sha256(
                    f"{array.shape}{array.dtype}".encode() + array.tobytes()
                ).hexdigest()
                for k, array in own.items()
            }
            first = gather_json(group, None if group.rank else digests)[0]
            differing = {k: array for k, array in own.items() if digests[k] != first.get(k)}
            for rank, part in enumerate(gather_bytes(group, pack(differing))):
                arrays |= prefixed(f"{rank}/", unpack(part))
            for rank, names in enumerate(gather_json(group, sorted(first.keys() - own.keys()))):
                if names:
                    arrays[f"absent/{rank}"] = np.array(names)
        contents = {"objects": list(self._objects), "ranks": group.size}
        arrays |= {
            "format_version": np.array(FORMAT_VERSION),
            "checkpoint": np.array(json.dumps(contents)),
        }
        together(group, lambda: None if group.rank else self._write(step, arrays))
        return file

    def restore(self, step: int | None = None, *, missing: str = "error") -> int | None:
        """Load a step's checkpoint, by default the newest that is whole, and give its step.

        With none at all, ``missing="error"`` raises, and ``missing="fresh"`` gives None.
        """
        checks.choice("missing", missing, ("error", "fresh"))
        group, chosen = self._group, checks.optional_integer("step", step, 0)
        found = together(group, lambda: {} if group.rank else self._read(chosen, missing))
        if group.size > 1:
            found = unpack(gather_bytes(group, pack(found))[0])
        if not found:
            return None
        own = under("0/", found) | under(f"{group.rank}/", found)
        for name in found.get(f"absent/{group.rank}", ()):
            own.pop(str(name), None)
        together(group, lambda: self._load(own))
        return int(found["step"])

    def _file(self, step: int) -> Path:
        return self.directory / f"checkpoint-{step:09d}.npz"

    def _states(self) -> dict[str, Array]:
        states = {}
        for name, item in self._objects.items():
            for key, value in item.state_dict().items():
                label = f"objects[{name!r}].state_dict()[{key!r}]"
                text = np.asarray(value) if isinstance(value, str) else None
                states[f"{name}/{key}"] = checks.numeric(label, value) if text is None else text
        return states

    def _write(self, step: int, arrays: Mapping[str, Array]) -> None:
        write_npz(self._file(step), arrays)
        # Later steps are from a course that this run has left, and must not pass for its newest.
        for other in self.steps():
            if other > step:
                self._file(other).replace(self._file(other).with_suffix(".superseded"))
        for old in self.steps()[: -self._keep]:
            self._file(old).unlink()
        for draft in self.directory.glob(".checkpoint-*.tmp"):  # Left by a process that was killed.
            draft.unlink()

    def _read(self, chosen: int | None, missing: str) -> dict[str, Array]:
        steps, problem = self.steps(), None
        if not steps and missing == "fresh":
            return {}
        if not steps or chosen not in (None, *steps):
            which = "" if chosen is None else f" of step {chosen}; it has {steps}"
            raise FileNotFoundError(f"{self.directory} has no checkpoint{which}")
        for step in reversed(steps) if chosen is None else [chosen]:
            if problem is not None:
                warn(f"{problem}; going back to the checkpoint of step {step}")
            try:
                arrays, contents = self._whole(self._file(step))
            except (NewerFormatError, OverLimitError):
                raise
            except ValueError as error:
                problem = error
                continue
            if absent := [name for name in self._objects if name not in contents["objects"]]:
                raise ValueError(f"{self._file(step)} holds {contents['objects']}, not {absent}")
            if contents["ranks"] != self._group.size:
                raise ValueError(
                    f"{self._file(step)} is of {contents['ranks']} workers, not {self._group.size}"
                )
            return {**arrays, "step": np.array(step)}
        raise ValueError(f"no checkpoint could be read: {problem}")

    def _whole(self, file: Path) -> tuple[dict[str, Array], dict[str, Any]]:
        arrays = read_npz(file, self._max_bytes)
        check_version(file, arrays, FORMAT_VERSION)
        if "checkpoint" not in arrays:
            raise ValueError(f"{file} is damaged or not a checkpoint")
        return arrays, json.loads(str(arrays["checkpoint"]))

    def _load(self, states: Mapping[str, Array]) -> None:
        """All objects or none. Logs go last, since the rows that they drop cannot be put back."""
        loaded: list[tuple[Any, Any]] = []
        try:
            for name, item in sorted(
                self._objects.items(), key=lambda pair: hasattr(pair[1], "dump_tabular")
            ):
                before = {key: np.array(value) for key, value in item.state_dict().items()}
                item.load_state_dict(under(f"{name}/", states))
                loaded.append((item, before))
        except BaseException:
            for item, before in loaded:
                item.load_state_dict(before)
            raise
