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
_RUN_FILES = ("progress.csv", "variant.json", "failures.jsonl", "checkpoints", *MODEL_FILES)


def holds_a_run(out: Path) -> bool:
    return any((out / name).exists() for name in _RUN_FILES)


def unfinished_part(out: Path, settings: Mapping[str, Any], rows: int) -> str | None:
    """Say what a run whose log has so many rows has yet to do, unless a callback ended it."""
    planned = settings.get("iterations")
    if settings.get("command") == "train" and isinstance(planned, int) and rows < planned:
        notes = out / "debug.log"
        last = notes.read_bytes().rstrip() if notes.is_file() else b""
        # A last row that has lost its line ending is not read.
        if not last.endswith((ended_note(rows).encode(), ended_note(rows + 1).encode())):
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
        if name == "environment" and not isinstance(before, dict):
            continue  # Nothing is known to compare it with.
        difference = f"the run in {out} has {name} = {before!r}"
        if name != "environment" or saved[name].get("id") != value["id"]:
            raise ValueError(f"{difference}, so it cannot resume with {value!r}")
        # An argument such as a port or a path may rightly differ at each launch.
        warn(f"{difference}, and goes on with {value!r}")


def recorded_name(name: str | None, typed: Any, saved: Any) -> str | None:
    """Return the name that a run has recorded for a file, if this is that file after a move.

    Then it is gone from where it was, or the same relative path led to it.
    """
    if name is None or not isinstance(saved, str) or Path(name).name != Path(saved).name:
        return name
    parts = Path(typed if isinstance(typed, str | Path) else name).parts
    own = [part for part in parts if part != ".."]
    return saved if not Path(saved).exists() or [*Path(saved).parts[-len(own) :]] == own else name


def unbegun_runs(folder: Path) -> list[str]:
    """Return the seeds in a folder of several that have no run yet, or a sweep's combinations."""
    try:
        record = saved_settings(folder, SEEDS_FILE)
        names = record["settings"] if "sweep" in record else [f"seed-{n}" for n in record["seeds"]]
    except (ValueError, KeyError, TypeError):  # Another program's file may have that name.
        return []
    return [str(folder / name) for name in names if not (folder / name).exists()]
