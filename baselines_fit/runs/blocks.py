"""A replay buffer's steps in checkpoints. Each full block of them is written once, and shared.

A checkpoint holds only the steps after the last full block, and lists the blocks before them. A
block's file is named after its contents, so runs that part after a restore cannot mix theirs up.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array
from ..critics.q_critic import QCritic
from ..critics.replay_buffer import ReplayBuffer, stored
from ..errors import warn
from ..fitting.core import OWN_PREFIX
from ..fitting.model import core_of
from ..parallel.group import Group, gather_bytes, gather_json, together
from ..storage.atomic import atomic_write
from ..storage.files import pack, read_npz
from ..storage.state_dicts import prefixed, under

BLOCK_STEPS = 2048
_NAME = re.compile(r"[0-9a-f]{32}")
_PREFIX = "blocks."  # The blocks that are read join a checkpoint's arrays under this.

Listing = list[dict[str, list[str]]]  # For each rank, this has the blocks of each object in order.


def buffer_of(item: Any) -> ReplayBuffer | None:
    """A `Critic`'s buffer is small, and stays whole in each checkpoint."""
    return core_of(item).memory.buffer if isinstance(item, QCritic) else None


def state_without_blocks(item: Any) -> Mapping[str, Any]:
    if (buffer := buffer_of(item)) is None:
        return item.state_dict()
    rest = buffer.since(buffer.count - buffer.count % BLOCK_STEPS)
    return core_of(item).state_dict(core_of(item).memory._replace(buffer=rest))


def names_in(listing: Listing) -> set[str]:
    return {name for own in listing for names in own.values() for name in names}


class Blocks:
    """The blocks in a folder. Rank 0 writes and reads those of all ranks."""

    def __init__(self, folder: Path, group: Group) -> None:
        self._folder = folder
        self._group = group
        self._names: dict[tuple[object, int], str] = {}  # The key is a lineage and a first step.
        self._stamps: dict[str, tuple[int, int] | None] = {}  # These files were whole like this.

    def write(self, objects: Mapping[str, Any]) -> Listing:
        """Write the blocks that are new, or whose files have been lost or changed."""
        buffers = {name: buffer_of(item) for name, item in objects.items()}
        if not any(buffers.values()):
            return []
        group = self._group
        lost = [name for name, stamp in self._stamps.items() if stamp != self._stamp(name)]
        for name in lost:
            del self._stamps[name]
        lost = gather_json(group, lost)[0]
        known = {key: name for key, name in self._names.items() if name not in lost}

        wanted = {
            (name, start): buffer
            for name, buffer in buffers.items()
            if buffer is not None
            for start in _starts(buffer)
        }
        missing = [
            (m, start) for (_, start), m in wanted.items() if (m.lineage, start) not in known
        ]
        # They go one at a time, so that a first checkpoint does not copy the whole buffer.
        for turn in range(max(gather_json(group, len(missing)))):
            data = b""
            for buffer, start in missing[turn : turn + 1]:
                steps = buffer.steps(np.arange(max(start, buffer.oldest), start + BLOCK_STEPS))
                data = pack(stored(steps))
                known[buffer.lineage, start] = _name_of(data)
            self._store(gather_bytes(group, data))

        own: dict[str, list[str]] = {}
        self._names = {}
        for (name, start), buffer in wanted.items():
            self._names[buffer.lineage, start] = block = known[buffer.lineage, start]
            own.setdefault(name, []).append(block)
        return gather_json(group, own)

    def damaged(self, listing: Listing) -> list[str]:
        """Return the blocks whose files are missing, or have changed."""
        return [name for name in sorted(names_in(listing)) if not self._is_whole(name)]

    def read(self, listing: Listing, max_bytes: int) -> dict[str, Array]:
        """Return the arrays of a checkpoint's whole blocks, for `joined_to`."""
        if damaged := self.damaged(listing):
            more = f" and {len(damaged) - 1} more files" * (len(damaged) > 1)
            warn(
                f"{self._file(damaged[0])}{more}: missing or damaged, so the memory goes on "
                f"without up to {len(damaged) * BLOCK_STEPS:,} of its steps"
            )
        arrays: dict[str, Array] = {}
        for name in names_in(listing).difference(damaged):
            arrays |= prefixed(f"{_PREFIX}{name}.", read_npz(self._file(name), max_bytes))
        return arrays

    def _is_whole(self, name: str) -> bool:
        stamp = self._stamp(name) if _NAME.fullmatch(name) else None
        if stamp is not None:
            with self._file(name).open("rb") as stream:
                if hashlib.file_digest(stream, "sha256").hexdigest().startswith(name):
                    self._stamps[name] = stamp
                    return True
        self._stamps.pop(name, None)
        return False

    def keep_only(self, listings: Iterable[Listing]) -> None:
        """Remove the blocks that none of these lists, and any drafts that a kill has left."""
        kept = set().union(*map(names_in, listings))
        for file in self._folder.glob("*.npz"):
            if _NAME.fullmatch(file.stem) and file.stem not in kept:
                file.unlink()
                self._stamps.pop(file.stem, None)
        for draft in self._folder.glob(".*.tmp"):
            draft.unlink()

    def _store(self, blocks: list[bytes]) -> None:
        def store() -> None:
            for data in filter(None, blocks if self._group.rank == 0 else []):
                if (name := _name_of(data)) not in self._stamps:
                    with atomic_write(self._file(name)) as stream:
                        stream.write(data)
                    self._stamps[name] = self._stamp(name)

        together(self._group, store)

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.npz"

    def _stamp(self, name: str) -> tuple[int, int] | None:
        try:
            status = self._file(name).stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


def joined_to(
    states: Mapping[str, Array], own: Mapping[str, list[str]], blocks: Mapping[str, Array]
) -> dict[str, Array]:
    """Return one rank's states, with the steps of its blocks before those that they hold."""
    whole = dict(states)
    for name, listed in own.items():
        prefix = f"{name}/{OWN_PREFIX}"
        kept = [block for block in listed if f"{_PREFIX}{block}.ends" in blocks]
        for column, last in under(f"{prefix}steps.", states).items():
            parts = [blocks[f"{_PREFIX}{block}.{column}"] for block in kept]
            steps = np.concatenate([*parts, last] if len(last) or not parts else parts)
            whole[f"{prefix}steps.{column}"] = steps
        if kept != listed:
            sizes = [len(blocks.get(f"{_PREFIX}{block}.ends", ())) for block in listed]
            gaps = np.cumsum(sizes)[np.equal(sizes, 0)]
            whole[f"{prefix}steps.ends"] = _ends_with_gaps(under(prefix, whole), gaps)
    return whole


def _ends_with_gaps(memory: Mapping[str, Array], gaps: Array) -> Array:
    """End a trace at each step that only seems to come before another, across a lost block.

    ``gaps`` has the position of the step after each one.
    """
    ends = memory["steps.ends"].copy()
    rows = len(ends)
    # Each environment's next step, which is yet to come, will point back to its latest.
    latest = memory["latest"] - memory["count"] + rows
    earlier = np.append(np.arange(rows) - memory["steps.back"], latest)
    later = np.minimum(np.arange(len(earlier)), rows)
    crosses = np.searchsorted(gaps, earlier, "right") < np.searchsorted(gaps, later, "right")
    ends[earlier[crosses & (earlier >= 0)]] = True
    return ends


def _starts(buffer: ReplayBuffer) -> range:
    """The first steps of the full blocks, of which the oldest may have been partly forgotten."""
    first, stop = (number - number % BLOCK_STEPS for number in (buffer.oldest, buffer.count))
    return range(first, stop, BLOCK_STEPS)


def _name_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
