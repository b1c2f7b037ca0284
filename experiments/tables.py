"""How well `fit --target` predicts rows that it has not seen, beside linear regression.

Each file is a CSV of numbers with a header. Each split fits on 90% of the rows and tests on the
rest. The defaults of `fit` were chosen on the splits with seeds 1000 to 1015.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from statistics import fmean

import common
import numpy as np
import pandas as pd
from scipy import stats

from baselines_fit.cli.main import main as command

FITS = {"fit": [], "fit --no-calibrate": ["--no-calibrate"]}


def fit_and_predict(
    train: pd.DataFrame, test: pd.DataFrame, target: str, flags: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the std that the two commands give for each test row."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        train.to_csv("train.csv", index=False)
        test.drop(columns=target).to_csv("test.csv", index=False)
        for arguments in (
            ["fit", "train.csv", "--target", target, "--out", "run", *flags],
            ["predict", "run", "test.csv", "-o", "predictions.csv"],
        ):
            with contextlib.redirect_stdout(io.StringIO()):
                if status := command(arguments):
                    raise SystemExit(status)
        mean, std = pd.read_csv("predictions.csv").to_numpy().T
    return mean, std


def linear_regression(
    train: pd.DataFrame, test: pd.DataFrame, target: str
) -> tuple[np.ndarray, float]:
    """Return least squares' mean for each test row, and the std of its training residuals."""

    def features(frame: pd.DataFrame) -> np.ndarray:
        return np.column_stack([frame.drop(columns=target), np.ones(len(frame))])

    weights = np.linalg.lstsq(features(train), train[target])[0]
    residuals = features(train) @ weights - train[target]
    return features(test) @ weights, residuals.std()


def rows_for(file: Path, target: str, seeds: range) -> list[list[str]]:
    """Return a row of results for each method."""
    table = pd.read_csv(file)
    likelihoods: dict[str, list[float]] = {}
    coverages: dict[str, list[float]] = {}
    for seed in seeds:
        test = table.sample(frac=0.1, random_state=np.random.default_rng(seed))
        train = table.drop(test.index)
        predictions = {
            name: fit_and_predict(train, test, target, flags) for name, flags in FITS.items()
        }
        predictions["linear regression"] = linear_regression(train, test, target)
        for name, (mean, std) in predictions.items():
            distribution = stats.norm(mean, std)
            low, high = distribution.interval(0.95)
            likelihoods.setdefault(name, []).append(distribution.logpdf(test[target]).mean())
            coverages.setdefault(name, []).append(test[target].between(low, high).mean())
    return [
        [file.stem, name, common.with_error(likelihoods[name], 3), f"{fmean(coverages[name]):.1%}"]
        for name in likelihoods
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="CSV")
    parser.add_argument("--target", default="y", help="the column to predict; default: y")
    parser.add_argument("--splits", type=int, default=5, help="at least 2; default: 5")
    parser.add_argument("--first-seed", type=int, default=0, help="of the splits; default: 0")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.splits)
    rows = [row for file in options.files for row in rows_for(file, options.target, seeds)]
    common.print_table(["Table", "Method", "Log-likelihood", "Inside the 95% interval"], rows)


if __name__ == "__main__":
    main()
