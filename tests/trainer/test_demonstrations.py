"""A rule's episodes: evaluated, recorded, and learned from."""

import os
import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from environments import Counting, Structured, Toy
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import ROOT, assert_same_state

import baselines_fit as bf
from baselines_fit.cli.main import main
from trainer.test_mixed_actions import Machine

SAC = {"algo": "sac", "hidden_sizes": (32, 32), "replay_ratio": 8}


def balancing(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


def recorded(rule, env, file, episodes=20):
    bf.evaluate(rule, env, episodes=episodes, seed=0, record=file)
    return file


def test_a_rule_gets_the_returns_of_a_plain_loop(tmp_path):
    def rule(observation):
        return -2 * observation[1] - observation[2]  # This lacks its axis, and passes the bounds.

    returns, _ = bf.evaluate(rule, "Pendulum-v1", episodes=2, seed=5, record=tmp_path / "r.npz")
    env, (paths,) = gym.make("Pendulum-v1"), bf.read_rollouts(tmp_path / "r.npz")
    for seed, path, total in zip([5, None], paths, returns, strict=True):
        observation, steps = env.reset(seed=seed)[0], []
        for _ in range(200):
            action = np.float32([rule(observation)])
            steps.append((observation, action, (step := env.step(action))[1]))
            observation = step[0]
        for place, key in enumerate(("observations", "actions", "rewards")):
            np.testing.assert_array_equal(path[key], [step[place] for step in steps])
        np.testing.assert_array_equal(path["final_observation"], observation)
        assert (path["terminated"], total) == (False, pytest.approx(path["rewards"].sum()))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vectors_episodes_are_recorded_whole(mode, tmp_path):
    envs = SyncVectorEnv([partial(Counting, n) for n in (3, 4)], autoreset_mode=mode)
    (paths,) = bf.read_rollouts(recorded(lambda x: x[1] % 2, envs, tmp_path / "r.npz", episodes=5))
    assert [len(path["rewards"]) for path in paths] == [3, 4, 3, 4, 3]
    for path in paths:
        length = len(path["rewards"])
        assert path["actions"].tolist() == [step % 2 for step in range(length)]
        assert (path["final_observation"][1], path["terminated"]) == (length, length == 4)


@pytest.mark.parametrize(
    ("rule", "env", "message"),
    [
        (lambda _: [0, 1], "CartPole-v1", "must have shape"),
        (lambda _: 0.5, "CartPole-v1", "integers from 0 to 1"),
        (lambda _: np.nan, "CartPole-v1", "must be finite"),
        (lambda _: 2.5, partial(Machine, "integers"), "fit its int64"),
        (lambda _: {"gear": 1}, Machine, "must have the parts"),
    ],
)
def test_a_rules_wrong_action_is_named(rule, env, message):
    with pytest.raises(ValueError, match=f"the policy's action.*{message}"):
        bf.evaluate(rule, env)


def test_the_commands_record_and_learn(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    recorded(balancing, "CartPole-v1", "rule.npz", episodes=5)
    train = ["train", "CartPole-v1", "--demonstrations", "rule.npz", "--iterations", "2"]
    assert main([*train, "--steps", "64", "--seeds", "0", "--out", "run"]) == 0
    for _ in range(2):
        assert main(["evaluate", "run/seed-0", "--episodes", "3", "--record", "own.npz"]) == 0
    assert [len(path["actions"]) for path in bf.read_rollouts("own.npz")[0]] == [500] * 3
    os.remove("rule.npz")
    assert main([*train, "--iterations", "3", "--out", "run", "--resume"]) == 0
    shutil.copy(ROOT / "examples" / "cartpole.npz", "other.npz")
    assert main(["evaluate", "run/seed-0", "--record", "other.npz"]) == 2
    assert "did not make it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "rule", "least"),
    [
        (Toy, lambda x: x @ [0.5, 0.4], -0.05),
        (partial(Machine, "tuple"), lambda x: (int(2 + x[0]), 5 + 3 * x), -2),
        (Structured, lambda x: x["pair"][1] % 2, 15),
    ],
)
def test_ppo_begins_as_a_clone_and_waits_for_its_critic(make, rule, least, tmp_path):
    file = recorded(rule, make, tmp_path / "r.npz")
    policy, _, log = bf.train(make, demonstrations=file, iterations=3, steps=64, seed=0)
    assert ["policy_Entropy" in row for row in log] == [False, True, True]
    assert bf.evaluate(policy, make, seed=1).returns.mean() >= least


def test_a_clone_of_a_poor_rule_still_explores(tmp_path):
    file = recorded(lambda x: 0, "CartPole-v1", tmp_path / "r.npz")
    train = partial(bf.train, "CartPole-v1", demonstrations=file, total_steps=20_000)
    policies = [train(seed=seed).policy for seed in range(4)]
    assert np.mean([bf.evaluate(each, "CartPole-v1", seed=0).returns for each in policies]) > 200


class Needle(Toy):
    """Only one action in about 500 pays, and it pays much."""

    action_space = gym.spaces.Box(-1, 1, (6,))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1000.0 * bool((action > 0.3).all()), *rest


@pytest.mark.slow
def test_sac_learns_a_prize_that_only_the_demonstrations_show(tmp_path):
    rng = np.random.default_rng(0)
    file = recorded(lambda _: rng.uniform(0.2, 1, 6), Needle, tmp_path / "r.npz")
    policy = bf.train(Needle, demonstrations=file, total_steps=2000, seed=0, **SAC).policy
    assert bf.evaluate(policy, Needle, seed=0).returns.mean() > 9000


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("algo", [{}, SAC], ids=["ppo", "sac"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_run_resumes_to_the_bit_without_the_file(algo, workers, in_memory, tmp_path):
    file = recorded(lambda x: x @ [0.5, 0.4], Toy, tmp_path / "r.npz")
    given = bf.read_rollouts(file) if in_memory else file
    settings = {"iterations": 4, "steps": 300, "workers": workers, "seed": 0, **algo}
    whole = bf.train(Toy, demonstrations=given, **settings)
    stop = {"callback": lambda row, _: row["Iteration"] == 1}
    bf.train(Toy, tmp_path / "run", demonstrations=given, **stop, **settings)
    file.unlink()
    again = {"demonstrations": given} if workers == 1 else {}
    resumed = bf.train(Toy, tmp_path / "run", resume=True, **again)
    assert_same_state(resumed.policy, whole.policy)
    assert_same_state(resumed.baseline, whole.baseline)


@pytest.mark.parametrize("form", ["file", "pieces", "d4rl"])
def test_sac_stays_near_good_demonstrations_in_any_form_and_unit(form, tmp_path):
    def make():
        counted = gym.wrappers.RecordEpisodeStatistics(Toy(paid=lambda _, usual: usual + 1))
        return gym.wrappers.TransformReward(counted, lambda reward: reward / 10)

    given = file = recorded(lambda x: x @ [0.5, 0.4], make, tmp_path / "demonstrations.npz")
    (paths,), before = bf.read_rollouts(file), file.read_bytes()
    keys = "observations", "actions", "rewards"
    if form == "pieces":
        given = [
            {key: path[key][start : start + 5] for key in keys} | {"cut": start == 0}
            for path in paths
            for start in (0, 5)
        ]
    elif form == "d4rl":
        given = {key: np.concatenate([path[key] for path in paths]) for key in keys}
        given |= {"terminals": np.zeros(200), "timeouts": np.arange(200) % 10 == 9}
    stop = {"callback": lambda row, policy: True, "seed": 0}
    policy = bf.train(make, tmp_path, demonstrations=given, **stop, **SAC).policy
    assert bf.evaluate(policy, make, seed=0).returns.mean() > 9.9
    with np.load(max(tmp_path.glob("checkpoints/checkpoint*"))) as checkpoint:
        assert checkpoint["0/anchor/halvings"] == 0
    assert file.read_bytes() == before


def path(**changes):
    own = {"observations": np.zeros((3, 2)), "actions": np.zeros((3, 1)), "rewards": np.ones(3)}
    return {key: value for key, value in (own | changes).items() if value is not None}


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([path(actions=None)], "has no 'actions'"),
        ([path(observations=np.zeros((3, 4)))], r"observations.*\(steps, 2\), got \(3, 4\)"),
        ([path(actions=np.zeros((3, 2)))], r"actions.*\(3, 1\), got \(3, 2\)"),
        ([path(), path(actions=[0, 2, 0])], "in path 1 at step 1 has 2, outside its bounds"),
        ([path(rewards=[1, np.nan, 1])], "rewards has nan in path 0 at step 1"),
        ([], "no path"),
        (ROOT / "examples" / "cartpole.npz", "cartpole.npz.*do not fit"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(given, message, algo, tmp_path):
    with pytest.raises(ValueError, match=message):
        bf.train(Toy, tmp_path / "run", algo=algo, demonstrations=given)
    assert not (tmp_path / "run").exists()
