"""Splits a chart that Weights & Biases exported as CSV into its runs.

It has a column for its x axis. Each of the others is named ``RUN - KEY``, and has two more beside
it with the range of a group of runs.
"""

from dataclasses import replace

from .run_log import RunLog
from .trainers import EVENT_STEP

_RANGES = ("__MIN", "__MAX")


def runs_in_chart(log: RunLog) -> list[RunLog]:
    """Return a run for each name in a chart, or else the log itself."""
    keys_by_run: dict[str, dict[str, str]] = {}
    others = []
    for name in (name for name in map(str, log.frame) if not name.endswith(_RANGES)):
        run, _, key = name.rpartition(" - ")
        if run and any(name + ending in log.frame for ending in _RANGES):
            keys_by_run.setdefault(run, {})[name] = EVENT_STEP if key == "_step" else key
        elif name in log.series:
            others.append(name)
    if not (keys_by_run and others):
        return [log]
    return [_run(log, others[0], run, keys) for run, keys in keys_by_run.items()]


def _run(log: RunLog, axis: str, run: str, keys: dict[str, str]) -> RunLog:
    """``keys`` has the run's key for each of its columns."""
    is_logged = log.frame[list(keys)].notna().any(axis=1)
    for name in keys:
        is_logged |= log.says_nan(name)
    frame = log.frame.loc[is_logged, [axis, *keys]].rename(columns=keys)
    return replace(
        log,
        name=run,
        part=run,
        axis=axis,
        frame=frame.loc[:, ~frame.columns.duplicated()],
        # Nothing says that they are seeds of one experiment, so each is a group.
        settings={"experiment": run},
        nan_rows={key: log.nan_rows.get(name, ()) for name, key in keys.items()},
    )
