"""`train --seeds`: a run for each seed, each in its own process and its own folder."""

import argparse
import json
import multiprocessing
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from .. import checks
from ..errors import NonFiniteWarning, WorkerError, warn
from ..policy_gradient.models import trainable_settings
from ..policy_gradient.settings import is_std_chosen, run_settings
from ..policy_gradient.train import train
from ..storage.atomic import atomic_write
from ..training.checkpoints import steps_in
from ..training.progress import progress_bar
from ..training.resuming import SEEDS_FILE, holds_a_run, require_same_settings
from .terminal import print_table

_POLL_SECONDS = 0.2


class _Message(NamedTuple):
    """What a seed's process tells its parent. Its last message is "finished" or "failed"."""

    kind: str
    text: str = ""


def train_seeds(
    options: argparse.Namespace, given: Mapping[str, Any], saved: Mapping[str, Any]
) -> None:
    """Train each seed with the same settings, which are recorded first so that all can resume.

    ``given`` has the settings that flags give, and ``saved`` those of the lot that is resumed.
    """
    out = options.out
    jobs = checks.optional_integer("--jobs", options.jobs) or 1
    if holds_a_run(out) or ((out / SEEDS_FILE).exists() and not options.resume):
        raise ValueError(f"{out} already holds a run; choose another --out, or pass --resume")
    settings = run_settings(options.env, {**given, "seed": 0}, saved)
    del settings["seed"]
    settings = trainable_settings(settings, is_std_chosen(given, saved))
    if saved:
        require_same_settings(out, saved, settings)
    earlier = [checks.integer(f"each seed in {SEEDS_FILE}", s, 0) for s in saved.get("seeds", [])]
    seeds = options.seeds or earlier
    with atomic_write(out / SEEDS_FILE) as stream:
        recorded = {**settings, "seeds": sorted({*earlier, *seeds})}
        stream.write(json.dumps(recorded, indent=2).encode() + b"\n")

    arguments = {name: settings.get(name) for name in ("env", *given)}
    arguments |= {"resume": options.resume, "tensorboard": options.tensorboard}
    if arguments["total_steps"] is not None:
        arguments["iterations"] = None
    folders = {seed: out / f"seed-{seed}" for seed in seeds}
    outcomes = _run_all(folders, arguments, jobs, settings["iterations"])

    rows = [[seed, outcome.kind, outcome.text] for seed, outcome in sorted(outcomes.items())]
    print_table(["Seed", "Outcome", ""], rows, text_columns=3)
    print(f"The runs are in {checks.printable(out)}, and show summarises them")
    failed = [seed for seed, outcome in outcomes.items() if outcome.kind == "failed"]
    if failed:
        raise WorkerError(f"{len(failed)} of {len(seeds)} seeds failed: {sorted(failed)}")


def _run_all(
    folders: Mapping[int, Path], arguments: Mapping[str, Any], jobs: int, iterations: int
) -> dict[int, _Message]:
    """Run the seeds, so many at a time, and return each one's last message."""
    waiting = list(folders)
    running: dict[Any, tuple[int, Any]] = {}  # It maps each pipe to its seed and its process.
    outcomes: dict[int, _Message] = {}
    # A bar that refreshed itself would need a thread, and a process with threads must not fork.
    with progress_bar(len(folders) * iterations, shown=True, auto_refresh=False) as advance:
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    seed = waiting.pop(0)
                    pipe, process = _started({**arguments, "seed": seed, "out": folders[seed]})
                    running[pipe] = (seed, process)
                wait(list(running), _POLL_SECONDS)
                for pipe, (seed, process) in list(running.items()):
                    outcome = _outcome(seed, pipe, process)
                    if outcome is not None:
                        outcomes[seed] = outcome
                        del running[pipe]
                        _end(pipe, process)
                begun = [steps_in(folders[seed] / "checkpoints") for seed, _ in running.values()]
                advance(len(outcomes) * iterations + sum(max(own, default=0) for own in begun))
        finally:
            for pipe, (_, process) in running.items():
                process.kill()  # A run survives this at any moment.
                _end(pipe, process)
    return outcomes


def _started(arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with sender:
        process = multiprocessing.Process(target=_train_one, args=(arguments, sender))
        process.start()
    return receiver, process


def _end(pipe: Any, process: Any) -> None:
    process.join()
    process.close()
    pipe.close()


def _outcome(seed: int, pipe: Any, process: Any) -> _Message | None:
    """Pass on a seed's warnings, and return its last message, or None while it is running."""
    # This is asked first, so that nothing is missed that the process sent just before it ended.
    alive = process.is_alive()
    outcome = None
    with suppress(EOFError, OSError):
        while outcome is None and pipe.poll():
            message = pipe.recv()
            if message.kind == "warning":
                warn(f"seed {seed}: {message.text}")
            else:
                outcome = message
    if outcome is None and not alive:
        code = process.exitcode
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        outcome = _Message("failed", f"its process {ending}")
    if outcome is not None and outcome.kind == "failed":
        warn(f"seed {seed} failed, and the others go on: {outcome.text}")
    return outcome


def _train_one(arguments: Mapping[str, Any], pipe: Any) -> None:
    # Ctrl-C reaches all processes of a terminal; the parent answers it for them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _end_with_parent()
    warnings.simplefilter("always", NonFiniteWarning)
    warnings.showwarning = lambda text, *_, **__: pipe.send(_Message("warning", str(text)))
    try:
        log = train(**arguments).log
    except Exception as error:
        if not isinstance(error, ValueError | TypeError | OSError):
            traceback.print_exc()  # This is no mistake in the input, so its place matters.
        pipe.send(_Message("failed", f"{type(error).__name__}: {error}"))
        return
    returns = [row["AverageReturn"] for row in log if row["NumTrajs"]]
    pipe.send(
        _Message("finished", f"its last AverageReturn is {returns[-1]:.4g}" if returns else "")
    )


def _end_with_parent() -> None:
    """A run that outlived a killed command would hold its folder, and keep it from resuming."""

    def watch() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
