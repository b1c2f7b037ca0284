"""Whether a run learned."""

import numpy as np
import pandas as pd
import pytest
from envs.test_masks import TAXI

import baselines_fit as bf
from analysis.test_comparisons import write_run
from analysis.test_other_trainers import kinds_of_findings, write_table
from analysis.test_show import shown
from baselines_fit.analysis.learning import learning_of
from baselines_fit.analysis.run_log import RunLog


def logged(form, episodes):
    """Return the columns in which a trainer would log these returns."""
    batches = episodes.reshape(-1, 10)
    if form == "ours":
        return {"AverageReturn": batches.mean(1), "StdReturn": batches.std(1), "NumTrajs": 10}
    if form == "monitor":
        return {"r": episodes}
    if form == "means":
        return {"AverageEpRet": batches.mean(1)}
    averages = pd.Series(episodes).rolling(100, 1).mean().to_numpy()[3::4]
    steps = 40 * np.arange(1, len(averages) + 1)
    return {
        "rollout/ep_rew_mean": averages,
        "rollout/ep_len_mean": 10,
        "time/total_timesteps": steps,
    }


@pytest.mark.parametrize("form", ["ours", "monitor", "means", "moving average"])
@pytest.mark.parametrize(
    ("verdict", "course"), [("never rose", [0, 0]), ("learned", [0, 2, 2]), ("fell", [0, 4, 0, 0])]
)
@pytest.mark.parametrize("count", [200, 1000])
def test_simulated_runs_get_their_verdict(form, verdict, course, count):
    if (form, verdict, count) == ("moving average", "fell", 200):
        course = [*course, 0, 0, 0, 0]  # The average must have time to forget the peak.
        count = 400
    levels = np.interp(np.linspace(0, len(course) - 1, count), range(len(course)), course)
    verdicts = []
    for noise in np.random.default_rng(0).normal(size=(100, count)):
        frame = pd.DataFrame(logged(form, 1000 + levels + noise))
        verdicts.append(learning_of(RunLog("run", None, frame, {})).verdict)
    assert verdicts.count(verdict) >= 90


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "verdict"),
    [
        (TAXI, {"masks": False, "iterations": 12}, "never scored"),
        ("MountainCarContinuous-v0", {"iterations": 12, "envs": 2, "steps": 2000}, "never scored"),
        ("CartPole-v1", {"learning_rate": 1e-9, "iterations": 10, "steps": 256}, "never rose"),
        ("CartPole-v1", {"iterations": 2}, "too early"),
        ("CartPole-v1", {"iterations": 12, "steps": 512}, "learned"),
    ],
)
def test_real_runs(env, settings, verdict, tmp_path, capsys):
    bf.train(env, tmp_path, seed=0, **settings)
    learning = shown(capsys, tmp_path, "--json")["runs"][0]["learning"]
    assert learning["verdict"] == verdict
    kinds = kinds_of_findings(capsys, tmp_path)
    if env == TAXI:  # The critic's first fits have seen few of its 500 states, and may be poor.
        kinds = [kind for kind in kinds if kind != "negative_variance"]
    assert kinds == ["no_learning"] * verdict.startswith("never")
    assert learning["message"].startswith(shown(capsys, tmp_path).splitlines()[0])


@pytest.mark.parametrize(("finite", "kinds"), [(0, []), (12, ["no_returns"])])
def test_returns_that_are_missing(finite, kinds, tmp_path, capsys):
    write_run(tmp_path / "run", np.where(np.arange(100) < finite, np.arange(100), np.nan))
    assert kinds_of_findings(capsys, tmp_path / "run") == kinds


def test_a_run_with_nothing_to_learn_is_no_failure():
    frame = pd.DataFrame({"AverageReturn": np.full(20, 500.0)})

    def verdict(**settings):
        learning = learning_of(RunLog("run", None, frame, settings))
        return learning and learning.verdict

    assert verdict(env="CartPole-v1") == verdict(start_from="other") == "began well"
    assert verdict(env="Hopper-v5") == "never rose"
    assert verdict(command="fit") is None


@pytest.mark.parametrize(
    ("verdict", "course"), [("began well", [0, 0]), ("learned", [0, 2, 2]), ("fell", [0, -2, -2])]
)
def test_a_run_from_a_trained_policy_is_judged_against_that(verdict, course):
    levels = np.interp(np.linspace(0, len(course) - 1, 200), range(len(course)), course)
    verdicts = []
    for noise in np.random.default_rng(0).normal(size=(100, 200)):
        frame = pd.DataFrame(logged("ours", 1000 + levels + noise))
        verdicts.append(learning_of(RunLog("run", None, frame, {"start_from": "other"})).verdict)
    assert verdicts.count(verdict) >= 90


@pytest.mark.parametrize(("slope", "is_found"), [(1, False), (0, True)])
def test_equal_returns_matter_only_if_the_run_did_not_learn(slope, is_found, tmp_path, capsys):
    rows = np.arange(20)
    columns = {"AverageReturn": slope * rows, "vf_TargetStd": rows}
    run = write_table(tmp_path / "run", {**columns, "ExplainedVariance": [np.nan] + [0.5] * 19})
    assert ("undefined_variance" in kinds_of_findings(capsys, run)) == is_found
