"""`train --seeds` and `--sweep`: a folder with a run for each combination of settings and seed.

Its seeds.json is written first, so that runs which had not begun resume too. Without a sweep that
holds the runs' settings. With one it holds the flags, the ``sweep``, and the ``settings`` of each
combination.
"""

import argparse
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from .. import checks
from ..errors import NotDoneError, is_from_users_code
from ..runs.checkpoints import steps_in
from ..runs.resuming import SEEDS_FILE, holds_a_run, require_same_settings
from ..runs.settings import plain_mapping
from ..storage.atomic import atomic_write
from ..trainer.demonstrations import name_of_demonstrations
from ..trainer.settings import MAY_CHANGE, planned, recorded
from ..trainer.validation import validated_alone
from ..trainer.warm_start import name_of_start, read_start
from . import sweeps
from .jobs import Job, run_all
from .terminal import print_table

LENGTHS = ("iterations", "total_steps")
Settings = Mapping[str, Any]


def writing_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `train` that say how a run is written, and are not recorded."""
    return {name: getattr(options, name) for name in ("resume", "tensorboard", "checkpoint_every")}


def train_seeds(options: argparse.Namespace, given: Settings, saved: Settings) -> None:
    """``given`` has the settings that flags give, and ``saved`` the record that is resumed."""
    out = options.out
    at_once = checks.optional_integer("--jobs", options.jobs) or 1
    if holds_a_run(out) or ((out / SEEDS_FILE).exists() and not options.resume):
        raise ValueError(f"{out} already holds a run; choose another --out, or pass --resume")
    earlier = [checks.integer(f"each seed in {SEEDS_FILE}", s, 0) for s in saved.get("seeds", [])]
    seeds = options.seeds or earlier or [0]
    if options.sweep or "sweep" in saved:
        record, by_folder = _sweep(options, given, saved)
    else:
        record = _settings(options, given, saved)
        by_folder = {"": record}

    # A seed of every combination comes first, so that a sweep can be compared while it runs.
    jobs = {}
    moved = given["start_from"]  # The record keeps the name that it had at first.
    start_of = cache(lambda name: read_start(name, Path(moved or name)))
    for seed in seeds:
        for folder, settings in by_folder.items():
            run = out / folder / f"seed-{seed}"
            arguments = {name: settings.get(name) for name in ("env", *given)}
            arguments |= {"seed": seed, "out": run}
            arguments |= writing_arguments(options)
            arguments["wrappers"] = given["wrappers"]  # A record never names what is imported.
            arguments["demonstrations"] = given["demonstrations"] or arguments["demonstrations"]
            if arguments["total_steps"] is not None:
                arguments["iterations"] = None
            if arguments["start_from"] and not steps_in(run / "checkpoints"):
                arguments["start_from"] = start_of(arguments["start_from"])
            jobs[f"{folder} seed {seed}".strip()] = Job(arguments, settings["iterations"])

    with atomic_write(out / SEEDS_FILE) as stream:
        with_seeds = {**record, "seeds": sorted({*earlier, *seeds})}
        stream.write(json.dumps(with_seeds, indent=2).encode() + b"\n")
    outcomes = run_all(jobs, at_once)

    failed = [name for name, outcome in outcomes.items() if outcome.kind == "failed"]
    try:
        rows = [[name, *outcome] for name, outcome in outcomes.items()]
        print_table(["Run", "Outcome", ""], rows, text_columns=3)
        print(f"The runs are in {checks.printable(out)}, and show compares them")
    finally:  # The status must say so even if nobody reads the table.
        if failed:
            raise NotDoneError(f"{len(failed)} of {len(jobs)} runs failed: {'; '.join(failed)}")


def _settings(options: argparse.Namespace, given: Settings, saved: Settings) -> dict[str, Any]:
    """Return what all seeds share, or raise if that cannot be trained or resumed."""
    plan = planned(options.env, {**given, "seed": 0}, saved, has_begun=bool(saved))
    settings = recorded(validated_alone(plan))
    del settings["seed"]
    if saved:
        require_same_settings(options.out, saved, settings, MAY_CHANGE)
    return settings


def _sweep(
    options: argparse.Namespace, given: Settings, saved: Settings
) -> tuple[Settings, dict[str, Settings]]:
    """Return a sweep's record, and the settings of each combination that is to run."""
    if saved and "sweep" not in saved:
        raise ValueError(f"{options.out} holds the seeds of one setting; choose another --out")
    earlier, earlier_flags, earlier_settings = (
        plain_mapping(f"{key} in {SEEDS_FILE}", saved.get(key, {}))
        for key in ("sweep", "flags", "settings")
    )
    sweep = dict(map(sweeps.parsed, options.sweep))
    if len(sweep) < len(options.sweep):
        raise ValueError("--sweep gives a setting more than once")
    if saved and not sweep.keys() <= earlier.keys():
        raise ValueError(f"the sweep in {options.out} is over {list(earlier)}, and takes no others")
    whole = {
        key: [*earlier.get(key, []), *(x for x in listed if x not in earlier.get(key, []))]
        for key, listed in (earlier | sweep).items()
    }
    flags = {name: value for name, value in given.items() if value is not None}
    if flags.keys() & set(LENGTHS):
        earlier_flags = {k: v for k, v in earlier_flags.items() if k not in LENGTHS}
    flags = earlier_flags | flags | {"wrappers": given["wrappers"]}
    flags["start_from"] = name_of_start(flags.get("start_from"))
    flags["demonstrations"] = name_of_demonstrations(flags.get("demonstrations"))

    everything = {}
    for folder, combination in sweeps.combinations(whole).items():
        try:
            own = sweeps.applied(combination, flags)
            everything[folder] = _settings(options, own, earlier_settings.get(folder, {}))
        except (ValueError, TypeError) as error:
            if is_from_users_code(error):
                raise
            raise ValueError(f"{folder}: {error}") from None
    record = {"command": "train", "sweep": whole, "flags": flags, "settings": everything}
    return record, {name: everything[name] for name in sweeps.combinations(earlier | sweep)}
