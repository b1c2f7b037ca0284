"""Data and comparisons that several test files use."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import baselines_fit as bf
from baselines_fit.data.batch import Batch
from baselines_fit.envs import spaces
from baselines_fit.fitting.model import core_of

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
BASELINES = [bf.ValueBaseline, bf.GaussianMLPBaseline, bf.LinearFeatureBaseline, bf.ZeroBaseline]
STD_KINDS = [{}, {"learn_std": False}, {"adaptive_std": True}, {"std_share_network": True}]


def regression(rows=300, width=4, outputs=1, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    xs = rng.normal(size=(rows, width))
    ys = np.sin(xs[:, :1] + np.arange(outputs)) + 0.5 * xs[:, 1:2]
    return xs, 3 + 2 * (ys + noise * rng.normal(size=ys.shape))


def regressor(width=4, outputs=1, **arguments):
    return bf.GaussianMLPRegressor((width,), outputs, **{"seed": 0, **arguments})


def unbounded(width=4, outputs=1, **arguments):
    return regressor(width, outputs, use_trust_region=False, **arguments)


def episodes(count=10, length=40, width=3, seed=0):
    """Paths whose returns depend on the observation and on the step."""
    rng = np.random.default_rng(seed)
    paths = []
    for _ in range(count):
        observations = rng.normal(size=width) + 0.1 * rng.normal(size=(length, width))
        paths.append({"observations": observations, "rewards": 1 + np.tanh(observations[:, 0])})
    bf.add_returns(paths)
    return paths


def r_squared(predicted, actual):
    return 1 - np.mean(np.square(predicted - actual)) / np.var(actual)


def slope(advantages, signal):
    """The share of a signal in the rewards that reaches the advantages."""
    return np.polyfit(np.ravel(signal), np.ravel(advantages), 1)[0]


def score(baseline, paths):
    predicted = np.concatenate([baseline.predict(path) for path in paths])
    return r_squared(predicted, np.concatenate([path["returns"] for path in paths]))


def assert_same_state(first, second, generator=False):
    first, second = (s if isinstance(s, dict) else s.state_dict() for s in (first, second))
    assert first.keys() == second.keys()
    for name in first:
        if generator or name != "generator":
            np.testing.assert_array_equal(first[name], second[name], err_msg=name, strict=True)


class Row(dict):
    """A logger that keeps the last value of each key."""

    record_tabular = dict.__setitem__


def python(code, *arguments, timeout=300, **environment):
    """Run code in a new interpreter and give what it printed."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **environment}
    command = [sys.executable, "-W", "error", "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def onnx_session(file):
    """ONNX Runtime comes late to each new Python."""
    return pytest.importorskip("onnxruntime").InferenceSession(file)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def without_times(rows):
    """As text, in which NaN equals NaN."""
    return [{key: repr(value) for key, value in row.items() if "Time" not in key} for row in rows]


def update_policy(policy, columns, remaining=1.0):
    """Update an on-policy learner on rows with advantages."""
    learner = core_of(policy).learner
    rows = {name: columns[name] for name in learner.template.columns}
    rows["observations"] = spaces.flatten(learner.space, rows["observations"], "observations")
    return policy.update(Batch(rows), {"remaining": np.array(float(remaining))})
