"""Wrappers, and the entries of `info` that are logged."""

import json
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from environments import Counting
from helpers import assert_same_state

import baselines_fit as bf
from baselines_fit.cli.main import main

SHORT = {"steps": 80, "seed": 0}
STACK = "gymnasium.wrappers:FrameStackObservation(stack_size=3)"
MODULE = """
import gymnasium as gym

def double(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

gym.register("Mine-v0", "environments:Counting")
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A user's file in the current folder. The fixture forgets that it was imported."""
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def forget():
        sys.modules.pop("mine", None)
        gym.registry.pop("Mine-v0", None)

    yield forget
    forget()


def test_they_apply_in_order_as_text_or_as_functions(tmp_path):
    add, clip = partial(gym.wrappers.TransformReward, func=lambda r: r + 1), "ClipReward(0, 2)"
    for wrappers, total in (([add, clip], 10), ([clip, add], 14)):
        wrappers = [w if callable(w) else f"gymnasium.wrappers:{w}" for w in wrappers]
        trained = bf.train(Counting, wrappers=wrappers, iterations=1, evaluate_every=80, **SHORT)
        assert trained.log[0]["AverageReturn"] == trained.log[0]["EvalReturn"] == total

    stack = partial(gym.wrappers.FrameStackObservation, stack_size=3)
    whole = bf.train("CartPole-v1", wrappers=[STACK], algo="vpg", iterations=2, **SHORT)
    bf.train("CartPole-v1", tmp_path, wrappers=[stack], algo="vpg", iterations=1, **SHORT)
    resumed = bf.train("CartPole-v1", tmp_path, wrappers=[STACK], iterations=2, resume=True)
    assert_same_state(resumed.policy, whole.policy)


@pytest.mark.parametrize("lot", [[], ["--seeds", "0"], ["--sweep", "clip=0.1"]])
def test_a_run_says_which_to_pass_and_never_imports_them_itself(lot, module, tmp_path, capsys):
    training = ["train", "environments:Counting-v0", "--out", "run", "--steps", "80"]
    wrappers = ["--wrapper", "mine:double", "--wrapper", STACK]
    assert main([*training, "--iterations", "1", *lot, *wrappers]) == 0
    module()
    (file,) = tmp_path.rglob("policy.npz")
    evaluating = ["evaluate", str(file.parent), "--env", "environments:Counting-v0"]
    for command in ([*training, "--resume"], evaluating):
        capsys.readouterr()
        assert main(command) == 2
        assert f"--wrapper mine:double --wrapper '{STACK}'" in capsys.readouterr().err
        assert "mine" not in sys.modules
    assert main([*training, "--resume", "--iterations", "2", *wrappers]) == 0
    assert bf.read_log(file.parent)["AverageReturn"].tolist() == [30, 30]
    assert main([*evaluating, *wrappers]) == 0
    assert main([*evaluating, *wrappers[2:]]) == 0
    assert "warning: the policy was trained in wrappers" in capsys.readouterr().err
    assert main([*evaluating, "--no-wrappers"]) == 2
    assert "observes" in capsys.readouterr().err


def test_evaluate_imports_only_an_environment_that_it_is_told(module, capsys):
    training = ["train", "mine:Mine-v0", "--out", "run", "--env-arg", "length=3"]
    assert main([*training, "--iterations", "1", "--steps", "80"]) == 0
    module()
    assert main(["evaluate", "run"]) == 2
    assert "--env mine:Mine-v0" in capsys.readouterr().err
    assert "mine" not in sys.modules
    assert main(["evaluate", "run", "--env", "mine:Mine-v0"]) == 0
    assert capsys.readouterr().out.split("Return")[1].split()[0] == "6"


class Reporting(Counting):
    """Every fourth episode of the first twenty succeeds, and only then is success mentioned."""

    episodes = 0

    def step(self, action):
        *result, info = super().step(action)
        self.episodes += self.time == self.length
        if self.episodes % 4 == 0 and self.episodes <= 20:
            info["is_success"] = np.True_
        return *result, {**info, "time": np.float32([self.time]), "word": "text"}


@pytest.mark.parametrize(("algo", "workers"), [("ppo", 1), ("ppo", 2), ("sac", 1)])
def test_info_is_logged_as_the_mean_over_the_last_steps(algo, workers, tmp_path):
    class Steered(Reporting):
        action_space = gym.spaces.Box(-1, 1, (1,))

    settings = {"envs": 1, "steps": 100 * workers, "iterations": 2, "workers": workers}
    bf.train(Steered, tmp_path, algo=algo, log_info=["time"], **settings)
    log = bf.read_log(tmp_path)
    assert log["SuccessRate"].tolist() == [0.25, 0]
    assert log["time"].tolist() == [5, 5]
    assert json.loads((tmp_path / "variant.json").read_text())["log_info"] == ["time"]


def test_a_key_that_cannot_be_logged_is_not_passed_over():
    with pytest.warns(UserWarning, match="'tiem'"):
        (row,) = bf.train(Counting, log_info=["tiem"], iterations=1, **SHORT).log
    assert "SuccessRate" not in row
    with pytest.raises(ValueError, match=r"info\['word'\], got 'text'"):
        bf.train(Reporting, log_info=["word"], iterations=1, **SHORT)
