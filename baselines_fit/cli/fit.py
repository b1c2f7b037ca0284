"""Fit a baseline to recorded rollouts, one iteration at a time."""

import argparse
import re
from pathlib import Path

import numpy as np

from .. import checks
from ..baselines.linear import LinearFeatureBaseline
from ..baselines.mlp import GaussianMLPBaseline
from ..baselines.value import ValueBaseline
from ..baselines.zero import ZeroBaseline
from ..files import MAX_BYTES
from ..logs.logger import TabularLogger
from ..paths.returns import add_returns
from ..paths.rollouts import read_rollouts
from ..saving import save
from .terminal import print_table, progress

BASELINES = {
    "value": ValueBaseline,
    "mlp": GaussianMLPBaseline,
    "linear": LinearFeatureBaseline,
    "zero": ZeroBaseline,
}
_RUN_FILES = ("progress.csv", "variant.json", "model.npz", "failures.jsonl")
_SHOWN = ("Iteration", "AverageReturn", "ExplainedVariance", "vf_RolledBack", "vf_FitTime")


def size(text: str) -> int:
    """Bytes, from a number with an optional K, M, G or T."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?([kmgt]?)i?b?", text.lower())
    if match is None:
        raise ValueError(text)
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="an .npz of rollouts")
    add("--out", type=Path, required=True, metavar="DIR", help="where the log and the model go")
    add("--baseline", choices=BASELINES, default="value", help="default: %(default)s")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--discount", type=float, default=0.99, help="default: %(default)s")
    add(
        "--max-bytes",
        type=size,
        default=MAX_BYTES,
        metavar="SIZE",
        help="the most data that FILE may declare; default: 8G",
    )


def run(options: argparse.Namespace) -> None:
    checks.fraction("--discount", options.discount)
    checks.integer("--seed", options.seed, 0)
    if any((options.out / name).exists() for name in _RUN_FILES):
        raise ValueError(f"{options.out} already holds a run; choose another --out")
    iterations = [
        paths for paths in read_rollouts(options.file, max_bytes=options.max_bytes) if paths
    ]
    if not iterations:
        raise ValueError(f"{options.file} holds no episodes")
    shape, rows = iterations[0][0]["observations"].shape[1:], []
    with TabularLogger(options.out) as log, progress("Fitting", len(iterations)) as advance:
        log.log_variant({k: v for k, v in vars(options).items() if k not in ("out", "max_bytes")})
        baseline = BASELINES[options.baseline](shape, seed=options.seed, logger=log)
        for number, paths in enumerate(iterations):
            add_returns(paths, options.discount)
            log.record_tabular("Iteration", number)
            log.record_tabular(
                "AverageReturn", np.mean([p["rewards"].sum(dtype=float) for p in paths])
            )
            log.record_tabular("NumTrajs", len(paths))
            baseline.fit(paths)
            log.record_tabular("ExplainedVariance", log._row["vf_ExplainedVariance"])
            rows.append([log._row[key] for key in _SHOWN])
            log.dump_tabular()
            advance(number + 1)
        save(baseline, options.out / "model.npz")
    print_table(_SHOWN, [rows[i] for i in np.unique(np.linspace(0, len(rows) - 1, 8).astype(int))])
    print(f"The log and the model are in {checks.printable(options.out)}")
