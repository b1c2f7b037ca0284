"""A policy's failure record holds its batch as named columns."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import Row, update_policy

import baselines_fit as bf
from baselines_fit.algorithms.policy import Policy
from baselines_fit.cli.main import main


@pytest.mark.parametrize(
    ("algo", "moment"), [("trpo", "in evaluation 1"), ("vpg", "at Adam step 1")]
)
def test_replay_finds_advantages_that_overflow(algo, moment, tmp_path, capsys):
    rng = np.random.default_rng(0)
    advantages = rng.normal(size=50)
    advantages[[7, 9]] = 1e308
    path = {
        "observations": rng.normal(size=(50, 3)),
        "actions": np.eye(2)[rng.integers(2, size=50)],
        "returns": np.zeros(50),
        "advantages": advantages,
        "valid": np.ones(50, bool),
    }
    policy = Policy(
        gym.spaces.Box(-9, 9, (3,)),
        gym.spaces.Discrete(2),
        algo,
        seed=0,
        logger=Row(),
        error_file=tmp_path / "e.jsonl",
    )
    with pytest.warns(bf.NonFiniteWarning):
        (failure,) = update_policy(policy, path).failures

    with np.load(failure.file) as record:
        np.testing.assert_array_equal(record["actions"], path["actions"])
        np.testing.assert_array_equal(record["advantages"], advantages)
    assert main(["replay", str(failure.file)]) == 0
    text = capsys.readouterr().out
    assert f"The first non-finite value arose in the loss, {moment}." in text
    assert "advantages has 1e+308 at row 7." in text
