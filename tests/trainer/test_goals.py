"""Hindsight relabelling, and observations that only the critic sees."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from environments import Toy
from gymnasium import spaces
from helpers import assert_same_state, onnx_session

import baselines_fit as bf
from baselines_fit.fitting.model import core_of

SAC = {"algo": "sac", "hidden_sizes": (64, 64), "replay_ratio": 16, "seed": 0}
POINT = spaces.Box(-1, 1, (3,), np.float64)


class Reach(gym.Env):
    """A point moves in a cube, and a step costs 1 unless it ends near the goal."""

    observation_space = spaces.Dict(achieved_goal=POINT, desired_goal=POINT, observation=POINT)
    action_space = spaces.Box(-1, 1, (3,))

    def observe(self):
        return {"observation": self.point, "achieved_goal": self.point, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.point, self.goal), self.time = self.np_random.uniform(-0.8, 0.8, (2, 3)), 0
        return self.observe(), {}

    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=-1) < 0.15) - 1.0

    def step(self, action):
        self.point, self.time = np.clip(self.point + 0.15 * action, -1, 1), self.time + 1
        reward = self.compute_reward(self.point, self.goal, {"time": self.time})
        ends = hasattr(self, "compute_terminated") and reward != -1
        return self.observe(), reward, bool(ends), self.time == 30, {"is_success": reward != -1}


class OneByOne(Reach):
    """It takes no batches, pays a large prize, and ends at the goal."""

    def compute_reward(self, achieved, desired, info):
        return 500.0 if np.linalg.norm(achieved - desired) < 0.15 else -1.0

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.15)


class NeedsInfo(Reach):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) + 0 * info["time"]


def success_rate(log):
    return log[-1]["SuccessRate"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [Reach, OneByOne])
def test_goals_are_reached_with_hindsight(make):
    assert success_rate(bf.train(make, total_steps=5000, **SAC).log) > 0.8


@pytest.mark.slow
def test_they_are_not_reached_without_it():
    assert success_rate(bf.train(Reach, total_steps=5000, hindsight=False, **SAC).log) < 0.2


@pytest.mark.parametrize("vector", [None, gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_a_segment_gets_one_goal_that_its_episode_reached_later(vector):
    make = Reach if vector is None else partial(vector, [Reach] * 2)
    checked = []

    def check(env, **arguments):
        checked.append(bf.QCritic(env, replay_ratio=16, **arguments))
        return checked[-1]

    def look(row, policy):
        memory = core_of(checked[-1]).memory
        sweep = memory.replay.sweep(memory.buffer, 2000, 0, np.random.default_rng(0))
        kept = memory.buffer.steps(np.arange(memory.buffer.count))
        achieved, desired = sweep["next_observations"][:, :3], sweep["next_observations"][:, 3:6]
        rewards = Reach().compute_reward(achieved, desired, {})
        np.testing.assert_array_equal(sweep["rewards"][:, 0], rewards)
        np.testing.assert_array_equal(sweep["observations"][:, 3:6], desired)

        # The real goal tells the episodes apart.
        episode = kept["observations"][:, 3]
        changed = np.flatnonzero(desired[:, 0] != episode[sweep["number"]])
        assert len(changed) == 1600
        for row in changed:
            reached = (kept["next_observations"][:, :3] == desired[row]).all(axis=1)
            (*_, number) = np.flatnonzero(reached & (episode == episode[sweep["number"][row]]))
            if sweep["ends"][row - 1]:
                assert number >= sweep["number"][row] or row == 0
            else:
                np.testing.assert_array_equal(desired[row], desired[row - 1])

    assert len(bf.train(make, baseline=check, callback=look, iterations=1, **SAC).log) == 1


def test_where_it_cannot_work(tmp_path):
    with pytest.raises(ValueError, match="hindsight needs observations with an achieved_goal"):
        bf.train(Toy, algo="sac", hindsight=True)
    with pytest.raises(ValueError, match="compute_reward that works with an empty"):
        bf.train(NeedsInfo, algo="sac", hindsight=True)
    with pytest.warns(UserWarning, match="not relabelled"):
        bf.train(NeedsInfo, tmp_path, iterations=1, steps=200, **SAC)
    assert json.loads((tmp_path / "variant.json").read_text())["hindsight"] is False


@pytest.mark.parametrize("pay", [lambda reward: reward - 1, lambda reward: reward or 100])
def test_relabelling_ends_for_good_once_other_rewards_are_paid(pay, tmp_path):
    def train(**settings):
        wrappers = [lambda env: gym.wrappers.TransformReward(env, pay)]
        return bf.train(Reach, tmp_path, wrappers=wrappers, resume=True, **SAC, **settings)

    with pytest.warns(UserWarning, match="does not give the rewards that were paid"):
        train(iterations=3)
    goals = train(iterations=4).baseline.sample(2000)["desired_goal"]
    assert len(np.unique(goals, axis=0)) <= 4000 // 30 + 2


def test_a_method_that_a_base_class_only_declares_is_absent():
    class Declaring(Reach):
        def compute_terminated(self, achieved, desired, info):
            raise NotImplementedError

    goals = bf.train(Declaring, iterations=1, steps=120, **SAC).baseline.sample(999)["desired_goal"]
    assert len(np.unique(goals, axis=0)) > 20


class Hidden(Toy):
    """Its reward has a large part that only ``luck`` shows, and that no action changes."""

    observation_space = spaces.Dict(luck=spaces.Box(-1, 1, (1,)), x=Toy.observation_space)

    def observe(self):
        self.luck = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return {"luck": self.luck, "x": super().observe()}

    def step(self, action):
        luck = self.luck[0]
        observation, reward, *rest = super().step(action)
        return observation, reward + luck, *rest


@pytest.mark.parametrize(
    "settings", [{"total_steps": 10_000, "seed": 0}, {"total_steps": 3000, **SAC}]
)
def test_only_the_critic_sees_what_is_privileged(settings, tmp_path):
    # Later luck is only noise in the targets, so the discount is low.
    log = bf.train(Hidden, tmp_path, privileged=["luck"], discount=0.1, **settings).log
    assert log[-1]["ExplainedVariance"] > 0.7
    policy, x = bf.load(tmp_path), np.float32([[0.5, -1], [1, 0.5]])
    actions = policy.act({"x": x})
    np.testing.assert_allclose(actions[:, 0], x @ [0.5, 0.4], atol=0.15)
    np.testing.assert_array_equal(policy.act({"x": x, "luck": [[1], [-1]]}), actions)

    blind = gym.wrappers.FilterObservation(Hidden(), ["x"])
    with_luck, without = (bf.evaluate(policy, env, seed=0).returns for env in (Hidden, blind))
    np.testing.assert_array_equal(with_luck, without)
    bf.train(Hidden, start_from=tmp_path, iterations=1, steps=200)
    bf.export(policy, tmp_path / "policy.onnx")
    (exported,) = onnx_session(tmp_path / "policy.onnx").run(None, {"observations/x": x})
    np.testing.assert_allclose(exported, actions, atol=1e-5)


def test_sac_starts_only_from_a_critic_with_the_same_observations():
    class Reordered(Hidden):
        observation_space = spaces.Dict(list(Hidden.observation_space.items())[::-1])

    policy = bf.train(Hidden, privileged=["luck"], iterations=1, steps=64, **SAC).policy
    with pytest.raises(ValueError, match="a critic with the observations"):
        bf.train(Reordered, start_from=policy)


@pytest.mark.parametrize(("make", "keys"), [(Toy, ["x"]), (Hidden, ["y"]), (Hidden, ["x", "luck"])])
def test_wrong_privileged_keys_are_refused(make, keys):
    with pytest.raises(ValueError, match="privileged must name some keys"):
        bf.train(make, privileged=keys)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("algo", [{"seed": 0}, SAC], ids=["ppo", "sac"])
def test_all_of_it_together_resumes_to_the_bit(algo, workers, tmp_path):
    def rule(seen):
        return np.clip((seen["desired_goal"] - seen["observation"]) / 0.15, -1, 1)

    bf.evaluate(rule, Reach, seed=0, record=tmp_path / "r.npz")
    settings = {
        "iterations": 3,
        "steps": 500,
        "workers": workers,
        "log_info": ["is_success"],
        **algo,
    }
    settings |= {"demonstrations": tmp_path / "r.npz", "privileged": ["achieved_goal"]}
    whole = bf.train(Reach, **settings)
    bf.train(Reach, tmp_path / "run", callback=lambda row, _: row["Iteration"] == 1, **settings)
    resumed = bf.train(Reach, tmp_path / "run", resume=True)
    assert_same_state(resumed.policy, whole.policy)
    assert resumed.log[-1]["is_success_sum"] == whole.log[-1]["is_success_sum"]
