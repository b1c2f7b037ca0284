"""What a row costs early and late in a long log, and `show` on it beside a plain read by pandas."""

import subprocess
import sys
import tempfile
from functools import partial

import common
import numpy as np

import baselines_fit as bf

ROWS = 100_000
KEYS = ["AverageReturn", "ExplainedVariance", "vf_LossAfter", "vf_TargetMaxAbs"]
KEYS += [f"Key{number}" for number in range(40 - len(KEYS))]


def write_row(log: bf.TabularLogger, values: list[float]) -> None:
    for key, value in zip(KEYS, values, strict=True):
        log.record_tabular(key, value)
    log.dump_tabular()


def process(*arguments: str) -> float:
    return common.seconds(lambda: subprocess.check_output([sys.executable, *arguments]))


def main() -> None:
    print(common.cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        with bf.TabularLogger(folder) as log:
            rows = np.random.default_rng(0).uniform(0.5, 1, (ROWS, len(KEYS))).tolist()
            times = np.array([common.seconds(partial(write_row, log, row)) for row in rows])
        early, late = np.median(times[100:1100]) * 1e6, np.median(times[-1000:]) * 1e6
        print(
            f"A row of {len(KEYS)} keys: {early:.0f} µs at row 100, {late:.0f} µs at row {ROWS:,}"
        )
        read = f"import pandas; pandas.read_csv({folder + '/progress.csv'!r})"
        contestants = {
            "show": partial(process, "-m", "baselines_fit", "show", folder),
            "pandas": partial(process, "-c", read),
        }
        show, pandas = common.race(contestants, 3).values()
    print(f"show: {show:.2f} s, which is {show / pandas:.1f} times the {pandas:.2f} s of pandas")


if __name__ == "__main__":
    main()
