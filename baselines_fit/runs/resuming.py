"""The settings that a run's directory records, and whether the run may resume with others."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..envs.making import without_module
from ..errors import warn
from ..parallel.group import ALONE, Group, gather_json, together
from ..storage.migrations.settings import migrated_settings

SEEDS_FILE = "seeds.json"  # It marks a folder that has a run for each of several seeds.
BEST_FILE = "best.npz"
MODEL_FILES = ("model.npz", "policy.npz", BEST_FILE)
_FILES = ("start_from", "demonstrations")  # These settings name a file.
_RUN_FILES = ("progress.csv", "variant.json", "failures.jsonl", "checkpoints", *MODEL_FILES)


def holds_a_run(out: Path) -> bool:
    return any((out / name).exists() for name in _RUN_FILES)


def unfinished_part(out: Path, settings: Mapping[str, Any], rows: int) -> str | None:
    """Say what a run whose log has so many rows has yet to do, unless a callback ended it."""
    planned = settings.get("iterations")
    if settings.get("command") == "train" and isinstance(planned, int) and rows < planned:
        notes = out / "debug.log"
        last = notes.read_bytes().rstrip() if notes.is_file() else b""
        if not last.endswith(ended_note(rows).encode()):
            return f"it has done {rows:,} of its {planned:,} iterations"
    has_begun = "command" in settings and (out / "checkpoints").is_dir()
    return "its model is not saved" if has_begun and not (out / "model.npz").exists() else None


def ended_note(iterations: int) -> str:
    return f"Ended after {iterations} iterations"


def saved_settings(out: Path, name: str = "variant.json") -> dict[str, Any]:
    """Return the settings of the run in a directory, as this release would record them."""
    file = out / name
    try:
        recorded = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, FileNotFoundError, RecursionError) as error:
        raise ValueError(f"{file} does not hold a run's settings: {error}") from None
    return migrated_settings(recorded)


def resumed_settings(out: Path, group: Group = ALONE, name: str = "variant.json") -> dict[str, Any]:
    """Return the saved settings, or none if no run has begun. Only rank 0 is sure to see them."""

    def read() -> dict[str, Any]:
        return saved_settings(out, name) if group.rank == 0 and (out / name).exists() else {}

    return gather_json(group, together(group, read))[0]


def require_same_settings(
    out: Path, saved: Mapping[str, Any], settings: Mapping[str, Any], may_change: Collection[str]
) -> None:
    """Raise unless the run in ``out``, which has the saved settings, may resume with these."""
    for name, value in json.loads(json.dumps(settings)).items():
        before = saved.get(name)
        # A setting that is None does not apply.
        if value is None or before == value or name in may_change:
            continue
        if name == "env" and without_module(str(before)) == without_module(value):
            continue
        if name in _FILES and _has_moved_with(out, Path(str(before)), Path(value)):
            continue
        if name == "environment" and not isinstance(before, dict):
            continue  # Nothing is known to compare it with.
        difference = f"the run in {out} has {name} = {before!r}"
        if name != "environment" or saved[name].get("id") != value["id"]:
            raise ValueError(f"{difference}, so it cannot resume with {value!r}")
        # An argument such as a port or a path may rightly differ at each launch.
        warn(f"{difference}, and goes on with {value!r}")


def _has_moved_with(out: Path, before: Path, now: Path) -> bool:
    """Say whether a path is as it was, below the folder that it shares with the run."""
    shared = next((folder for folder in now.parents if out.resolve().is_relative_to(folder)), None)
    own = now.relative_to(shared).parts if shared else ()
    return bool(own) and before.parts[-len(own) :] == own
