"""One call of a model's ``fit``: agree, train, commit and report; or leave the model as it was."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array
from ..errors import NonFiniteError, NonFiniteWarning, warn
from ..logs.logger import TabularLogger
from ..logs.logger import logger as default_logger
from ..logs.thread_lock import one_thread_at_a_time
from ..parallel.blas import one_blas_thread
from ..parallel.group import ALONE, announcing_errors
from ..storage.migrations import versioned_state
from .agreement import agree
from .core import Core
from .failures import Recorder
from .fit import Fit, Incident, Screened, screen
from .learner import Context, State, own_part, shared_part
from .report import FitReport, log_entries
from .rows import Rows, checked_rows

# Runs a fit. It gives the new state, or None if the old one stays; and more entries for the log.
Train = Callable[[Fit, State, Screened], tuple[State | None, dict[str, float]]]
Log = Callable[[Mapping[str, float]], None]


def fit_model(
    core: Core[Any], prepare: Callable[[], Rows], train: Train, log: Log | None
) -> FitReport:
    """``prepare`` checks the caller's arguments, so that an error on one rank reaches them all."""
    started = time.perf_counter()
    options = core.options
    before = core.state
    screened, shared = agree(options.group, prepare, core.description, shared_part(before))
    start = {**shared, **own_part(before)}

    recorder = _recorder(core)
    context = Context(options.group, core.rng, core.threads)
    fit = Fit(core.learner, context, options.on_nonfinite, recorder)
    with announcing_errors(options.group), one_blas_thread(), np.errstate(all="ignore"):
        fitted, entries = train(fit, start, screened)
    if fit.failures and options.on_nonfinite == "raise":
        raise NonFiniteError(recorder.message())

    try:
        core.commit(start if fitted is None else fitted)
        report = fit.report(time.perf_counter() - started)
        if log is not None:
            log(log_entries(report, core.learner.trust_region) | entries)
        if report.failures:
            warn(recorder.message(), NonFiniteWarning)
    except BaseException:  # A logger may raise, and so may a warning.
        core.commit(before)
        raise
    return report


def record_entries(core: Core[Any], entries: Mapping[str, float]) -> None:
    """Put the entries in the current row of the model's logger, under the model's name."""
    name = core.options.name
    logger = default_logger if core.options.logger is None else core.options.logger
    named = {f"{name}_{key}" if name else key: value for key, value in entries.items()}
    if isinstance(logger, TabularLogger):
        _record_together(logger, named, core.identity)
        return
    for key, value in named.items():
        logger.record_tabular(key, value)


@one_thread_at_a_time
def _record_together(logger: TabularLogger, entries: Mapping[str, float], model: object) -> None:
    logger.claim_keys(entries, model)
    for key, value in entries.items():
        logger.record_tabular(key, value)


def rehearse(core: Core[Any]) -> None:
    """Fit and predict a few random rows and keep nothing, so that the kernels are compiled."""
    rng = np.random.default_rng(0)
    inputs, targets = core.widths
    for dtype in (np.float32, np.float64):
        xs = rng.normal(size=(4, inputs)).astype(dtype)
        ys = rng.normal(size=(4, targets)).astype(dtype)
        recorder = Recorder(None, ALONE, lambda incident: {}, "")
        fit = Fit(core.learner, Context(ALONE, rng, 1), "rollback", recorder)
        with np.errstate(all="ignore"):
            fit.run(core.state, screen(checked_rows(xs, ys, None, (inputs,), targets)))
        core.predict(xs)


def _recorder(core: Core[Any]) -> Recorder:
    def model_arrays(incident: Incident) -> dict[str, Array]:
        state = {**incident.state, "generator": incident.generator}
        return core.file_arrays(versioned_state(core.kind, state))

    options = core.options
    file = options.error_file
    directory = getattr(options.logger, "directory", None)
    if file is None and isinstance(directory, str | Path):
        file = Path(directory, "failures.jsonl")
    log_row = options.logger.rows_written if isinstance(options.logger, TabularLogger) else None
    return Recorder(file, options.group, model_arrays, options.name or core.kind, log_row)
