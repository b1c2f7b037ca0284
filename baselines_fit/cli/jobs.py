"""Trains several runs, each in its own process, so that one's failure does not end the others."""

import multiprocessing
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from ..errors import NonFiniteWarning, NotDoneError, is_from_users_code, warn
from ..parallel.threads import available_threads
from ..runs.checkpoints import steps_in
from ..runs.progress import showing_progress
from ..trainer.train import train
from .runs import require_a_fit
from .terminal import is_gymnasiums

_POLL_SECONDS = 0.2


class Job(NamedTuple):
    arguments: Mapping[str, Any]  # These are for `train`.
    iterations: int

    def done(self) -> int:
        return max(steps_in(self.arguments["out"] / "checkpoints"), default=0)


class Message(NamedTuple):
    """What a job's process tells its parent. Its last message is "finished" or "failed"."""

    kind: str
    text: str = ""


def run_all(jobs: Mapping[str, Job], at_once: int) -> dict[str, Message]:
    """Run the named jobs, so many at a time, and return each one's last message."""
    waiting = list(jobs)
    running: dict[Any, tuple[str, Any]] = {}  # It maps each pipe to its job's name and process.
    outcomes: dict[str, Message] = {}
    threads = max(1, available_threads() // min(at_once, len(jobs)))
    total = sum(job.iterations for job in jobs.values())
    # A bar that refreshed itself would need a thread, and a process with threads must not fork.
    with showing_progress(total, shown=True, auto_refresh=False) as advance:
        try:
            while waiting or running:
                while waiting and len(running) < at_once:
                    name = waiting.pop(0)
                    pipe, process = _started(jobs[name].arguments, threads)
                    running[pipe] = (name, process)
                wait(list(running), _POLL_SECONDS)
                for pipe, (name, process) in list(running.items()):
                    outcome = _outcome(name, pipe, process)
                    if outcome is not None:
                        outcomes[name] = outcome
                        del running[pipe]
                        _end(pipe, process)
                of_ended = sum(jobs[name].iterations for name in outcomes)
                advance(of_ended + sum(jobs[name].done() for name, _ in running.values()), {})
        finally:
            for pipe, (_, process) in running.items():
                process.kill()  # A run survives this at any moment.
                _end(pipe, process)
    return {name: outcomes[name] for name in jobs}


def _started(arguments: Mapping[str, Any], threads: int) -> tuple[Any, Any]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with sender:
        process = multiprocessing.Process(target=_train_one, args=(arguments, threads, sender))
        process.start()
    return receiver, process


def _end(pipe: Any, process: Any) -> None:
    process.join()
    process.close()
    pipe.close()


def _outcome(name: str, pipe: Any, process: Any) -> Message | None:
    """Pass on a job's warnings, and return its last message, or None while it is running."""
    # This is asked first, so that nothing is missed that the process sent just before it ended.
    alive = process.is_alive()
    outcome = None
    with suppress(EOFError, OSError):
        while outcome is None and pipe.poll():
            message = pipe.recv()
            if message.kind == "warning":
                # Gymnasium's are the same in every run, and so are said once.
                warn(message.text if is_gymnasiums(message.text) else f"{name}: {message.text}")
            else:
                outcome = message
    if outcome is None and not alive:
        code = process.exitcode
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        outcome = Message("failed", f"its process {ending}")
    if outcome is not None and outcome.kind == "failed":
        warn(f"{name} failed, and the others go on: {outcome.text}")
    return outcome


def _train_one(arguments: Mapping[str, Any], threads: int, pipe: Any) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)  # The other jobs have the other cores.
    # Ctrl-C reaches all processes of a terminal; the parent answers it for them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _end_with_parent()
    warnings.simplefilter("always", NonFiniteWarning)
    warnings.showwarning = lambda text, *_, **__: pipe.send(Message("warning", str(text)))
    try:
        log = train(**arguments).log
        require_a_fit(log)
    except Exception as error:
        is_refusal = isinstance(error, ValueError | TypeError | OSError | NotDoneError)
        if is_from_users_code(error) or not is_refusal:
            traceback.print_exc()  # This is no mistake in the input, so its place matters.
        pipe.send(Message("failed", f"{type(error).__name__}: {error}"))
        return
    returns = [row["AverageReturn"] for row in log if row["NumTrajs"]]
    pipe.send(
        Message("finished", f"its last AverageReturn is {returns[-1]:.4g}" if returns else "")
    )


def _end_with_parent() -> None:
    """A run that outlived a killed command would hold its folder, and keep it from resuming."""

    def watch() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
