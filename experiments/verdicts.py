"""How often `show`'s intervals and verdicts are right on simulated seeds, and what `show` costs."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import common
import numpy as np
import pandas as pd
import scipy.stats

from baselines_fit.analysis import statistics

TRIALS = 1000
DISTRIBUTIONS = {
    "Normal": lambda rng, shape: rng.normal(size=shape),
    "Log-normal": lambda rng, shape: rng.lognormal(size=shape),
    "Uniform": lambda rng, shape: rng.random(shape),
    "Three in ten fail": lambda rng, shape: rng.normal(size=shape) - 6 * (rng.random(shape) < 0.3),
}


def coverage(distribution: Any, seeds: int) -> float:
    rng = np.random.default_rng(1)
    truth = scipy.stats.trim_mean(distribution(rng, 2_000_000), 0.25)
    low, high = statistics.interval([distribution(rng, (20 * TRIALS, seeds))])
    return float(np.mean((low < truth) & (truth < high)))


def called_different(seeds: int, shift: float) -> float:
    """The test uses ranks alone, so without a shift its level is the same for any distribution."""
    trials = np.random.default_rng(1).normal(size=(TRIALS, 2, seeds))
    p_values = [statistics.probability_of_beating([a + shift], [b])[1] for a, b in trials]
    return float(np.mean(np.less(p_values, statistics.LEVEL)))


def write_study(folder: Path, runs: int) -> None:
    """Write groups of ten seeds, each of 500 rows."""
    rng = np.random.default_rng(0)
    for number in range(runs):
        run = folder / str(number)
        run.mkdir(parents=True)
        columns = {f"Key{key}": rng.random(500) for key in range(20)}
        columns["TotalSteps"] = 1024 * np.arange(1, 501)
        columns["AverageReturn"] = rng.random(500).cumsum()
        pd.DataFrame(columns).to_csv(run / "progress.csv", index=False)
        (run / "variant.json").write_text(json.dumps({"seed": number % 10, "rate": number // 10}))


def show_seconds(folder: Path) -> float:
    command = [sys.executable, "-m", "baselines_fit", "show", str(folder)]
    return common.seconds(lambda: subprocess.check_output(command))


def main() -> None:
    print(f"{common.cpu_name()}; {TRIALS:,} trials\n")
    rows = []
    for seeds in (3, 5, 10, 20):
        shares = [coverage(distribution, seeds) for distribution in DISTRIBUTIONS.values()]
        shares += [called_different(seeds, shift) for shift in (0, 1)]
        rows.append((seeds, *(f"{share:.1%}" for share in shares)))
    covers = [f"Covers: {name.lower()}" for name in DISTRIBUTIONS]
    common.print_table(("Seeds", *covers, "Different: alike", "Different: one std apart"), rows)

    with tempfile.TemporaryDirectory() as temporary:
        folders = {runs: Path(temporary, str(runs)) for runs in (20, 200)}
        for runs, folder in folders.items():
            write_study(folder, runs)
        contestants = {str(runs): partial(show_seconds, folder) for runs, folder in folders.items()}
        few, many = common.race(contestants, 3).values()
    print(f"show takes {few:.1f} s on 20 runs, and {many / few:.1f} times as long on 200.")


if __name__ == "__main__":
    main()
