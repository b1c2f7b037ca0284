"""Evaluations during a run, the best policy, and the callback."""

import runpy

import gymnasium as gym
import numpy as np
import pytest
from analysis.test_show import shown
from environments import Counting, Glitch
from helpers import ROOT, assert_same_state

import baselines_fit as bf
from baselines_fit.cli.main import main
from trainer.test_policies import exported_actions

SHORT = {"iterations": 6, "steps": 128, "seed": 0}


class Drawing(gym.Wrapper):
    """Pendulum, which takes its noise from NumPy's global generator from its making on."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=20))
        np.random.random()

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + np.random.random(), *rest


def meddling(row, policy):
    row["Mine"] = 2 * row["Iteration"]
    policy.act(np.random.random(3), np.random.default_rng())


@pytest.mark.parametrize(("algo", "workers"), [("ppo", 1), ("sac", 1), ("ppo", 2)])
def test_watching_changes_no_bit(algo, workers, tmp_path):
    settings = {**SHORT, "algo": algo, "workers": workers}
    plain = bf.train(Drawing, **settings)
    watched = bf.train(Drawing, tmp_path, evaluate_every=300, callback=meddling, **settings)
    assert_same_state(watched.policy, plain.policy)
    assert_same_state(watched.baseline, plain.baseline)
    log = bf.read_log(tmp_path)
    assert log["Mine"].tolist() == [0, 2, 4, 6, 8, 10]
    assert log["TotalSteps"][log["EvalReturn"].notna()].tolist() == [384, 640]


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("ending", ["result", "error"])
def test_a_run_that_its_callback_ended_resumes_with_the_same_best(algo, ending, tmp_path):
    settings = {**SHORT, "algo": algo, "evaluate_every": 128, "learning_rate": 0.01}
    settings["env_kwargs"] = {"max_episode_steps": 20}
    seen = []

    def note(row, policy):
        seen.append((row["EvalReturn"], policy.get_param_values()))

    def end(row, policy):
        if ending == "error" and row["Iteration"] == 3:
            raise KeyError("mine")
        return row["Iteration"] == 3

    whole = bf.train("Pendulum-v1", tmp_path / "whole", callback=note, **settings)
    run = tmp_path / "run"
    if ending == "error":
        with pytest.raises(KeyError, match="mine"):
            bf.train("Pendulum-v1", run, callback=end, **settings)
    else:
        assert len(bf.train("Pendulum-v1", run, callback=end, **settings).log) == 4
        assert (run / "policy.npz").exists()
    (run / "best.npz").write_bytes(b"from a course that the run has left")
    assert_same_state(bf.train("Pendulum-v1", run, resume=True).policy, whole.policy)
    assert bf.read_log(run)["EvalReturn"].tolist() == [value for value, _ in seen]
    for folder in (run, tmp_path / "whole"):
        best = bf.load(folder / "best.npz").get_param_values()
        np.testing.assert_array_equal(best, max(seen, key=lambda pair: pair[0])[1])


class Souring(Counting):
    """It pays 1 for the action 1. The copy that is evaluated pays less at each reset."""

    made = 0

    def __init__(self):
        super().__init__(2)
        self.number, self.resets = Souring.made, 0
        Souring.made += 1

    def reset(self, **arguments):
        self.resets += 1
        return super().reset(**arguments)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action - self.number % 2 * self.resets), *rest


def test_the_commands_take_the_best_policy(tmp_path, capsys):
    Souring.made = 0
    first = []
    note = lambda row, policy: first.append(policy.get_param_values())  # noqa: E731
    bf.train(Souring, tmp_path, envs=1, evaluate_every=128, callback=note, **SHORT)
    best = bf.load(tmp_path / "best.npz")
    np.testing.assert_array_equal(best.get_param_values(), first[0])
    assert main(["export", str(tmp_path), "--best", "-o", str(tmp_path / "best.onnx")]) == 0
    bf.export(best, tmp_path / "same.onnx")
    assert (tmp_path / "best.onnx").read_bytes() == (tmp_path / "same.onnx").read_bytes()
    observations = np.float32([[2, 0], [2, 1]])
    assert (exported_actions(tmp_path / "best.onnx", observations) == best.act(observations)).all()

    evaluating = ["evaluate", str(tmp_path), "--best", "--env", "environments:Counting-v0"]
    assert main(evaluating) == 0
    (tmp_path / "best.npz").unlink()
    assert main(evaluating) == 2
    assert "--evaluate-every" in capsys.readouterr().err


def test_evaluations_have_the_true_return_and_show_uses_them(tmp_path, capsys):
    for name, every in (("a", 256), ("b", None)):
        bf.train("Counting-v0", tmp_path / name, evaluate_every=every, **SHORT)
    assert bf.read_log(tmp_path / "a")["EvalReturn"].dropna().tolist() == [15] * 3
    report = shown(capsys, tmp_path, "--json")
    assert [run["return_key"] for run in report["runs"]] == ["EvalReturn", "AverageReturn"]
    assert "Only some runs have EvalReturn" in shown(capsys, tmp_path)
    assert main(["plot", str(tmp_path / "a"), "-o", str(tmp_path / "a.svg")]) == 0
    assert "EvalReturn" in (tmp_path / "a.svg").read_text()


def test_evaluations_that_begin_at_a_resume_count_from_there(tmp_path, capsys):
    bf.train("CartPole-v1", tmp_path, iterations=3, steps=512, seed=0)
    bf.train("CartPole-v1", tmp_path, iterations=4, resume=True, evaluate_every=512)
    log = bf.read_log(tmp_path)
    (group,) = shown(capsys, tmp_path, "--json")["groups"]
    expected = log["EvalReturn"].fillna(log["AverageReturn"]).mean()
    assert group["return"]["mean"]["iqm"] == pytest.approx(expected)


def test_a_callback_cannot_change_the_runs_own_figures():
    with pytest.warns(UserWarning, match="changed TotalSteps"):
        trained = bf.train("Counting-v0", callback=lambda row, _: row.update(TotalSteps=1), **SHORT)
    assert trained.log[0]["TotalSteps"] == 128


@pytest.mark.parametrize("what", [0, 1])
def test_a_nan_in_an_evaluation_does_not_end_the_run(what):
    envs = iter([Glitch(what, ()), Glitch(what, (3,))])
    with pytest.warns(bf.NonFiniteWarning, match="1 of 10 evaluated"):
        log = bf.train(lambda: next(envs), envs=1, iterations=1, steps=64, evaluate_every=64).log
    assert log[0]["EvalReturn"] >= 8


def test_evaluations_that_cannot_happen_are_not_passed_over(tmp_path):
    with pytest.warns(UserWarning, match="no evaluation"):
        bf.train("Counting-v0", evaluate_every=1000, **SHORT)
    env = Counting()
    with pytest.raises(ValueError, match="an environment of its own"):
        bf.train(lambda: env, envs=1, evaluate_every=128, **SHORT)
    (tmp_path / "best.npz").write_text("mine")
    with pytest.raises(ValueError, match="already holds"):
        bf.train("Counting-v0", tmp_path, evaluate_every=128, **SHORT)


@pytest.mark.slow
def test_optuna_prunes_in_the_example():
    optuna = pytest.importorskip("optuna")
    study = runpy.run_path(str(ROOT / "examples" / "tuning.py"), run_name="__main__")["study"]
    assert optuna.trial.TrialState.PRUNED in {trial.state for trial in study.trials}
    assert study.best_value > 200
