"""Splits a chart that Weights & Biases exported as CSV into its runs.

Its first column is the chart's x axis. Each other is named ``RUN - KEY``, and has two more beside
it with the range of a group of runs.
"""

from dataclasses import replace

from .run_log import RunLog
from .trainers import EVENT_STEP

_RANGES = ("__MIN", "__MAX")


def runs_in_chart(log: RunLog) -> list[RunLog]:
    """Return a run for each name in a chart, or else the log itself."""
    names = [str(name) for name in log.frame]
    if not (any(name.endswith(_RANGES) for name in names) and all(" - " in n for n in names[1:])):
        return [log]
    keys_by_run: dict[str, dict[str, str]] = {}
    for name in names[1:]:
        run, _, key = name.rpartition(" - ")
        if not key.endswith(_RANGES):
            keys_by_run.setdefault(run, {})[name] = EVENT_STEP if key == "_step" else key

    runs = []
    for run, keys in keys_by_run.items():
        frame = log.frame[[names[0], *keys]].dropna(how="all", subset=list(keys))
        frame = frame.rename(columns=keys).reset_index(drop=True)
        own = replace(
            log,
            name=run,
            part=run,
            frame=frame.loc[:, ~frame.columns.duplicated()],
            # Nothing says that they are seeds of one experiment, so each is a group.
            settings={"experiment": run},
            ending_in_nan=frozenset(keys[name] for name in log.ending_in_nan & keys.keys()),
        )
        runs.append(own)
    return runs
