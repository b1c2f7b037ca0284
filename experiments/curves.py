"""Learning curves, as lists of the steps, the seconds and the return at which episodes ended."""

import tempfile
import time
from typing import Any

import numpy as np

import baselines_fit as bf

Curve = dict[str, list[float]]


def ppo_curve(task: Any, total_steps: int, seed: int, **settings: Any) -> Curve:
    start = time.perf_counter()
    log = bf.train(task, algo="ppo", total_steps=total_steps, seed=seed, **settings).log
    return curve_of(log, time.perf_counter() - start)


def sac_curve(task: Any, total_steps: int, seed: int) -> Curve:
    """Its time includes the log and the checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        log = bf.train(task, folder, algo="sac", total_steps=total_steps, seed=seed).log
        return curve_of(log, time.perf_counter() - start)


def curve_of(log: list[dict[str, Any]], whole_time: float) -> Curve:
    """A point is an iteration in which episodes ended, with their mean return."""
    seconds = np.cumsum([row["IterationTime"] for row in log])
    seconds *= whole_time / seconds[-1]  # The time outside the iterations is spread over them.
    rows = [(row, second) for row, second in zip(log, seconds, strict=True) if row["NumTrajs"]]
    return {
        "steps": [row["TotalSteps"] for row, _ in rows],
        "seconds": [second for _, second in rows],
        "returns": [row["AverageReturn"] for row, _ in rows],
    }


def mean_return(curve: Curve, start: float = 0, stop: float = np.inf) -> float:
    """Average the return over these steps. A point stands for the steps since the one before."""
    edges = np.clip([0, *curve["steps"]], start, stop)
    return float(np.average(curve["returns"], weights=np.diff(edges)))
