"""The trainer on environments with odd inputs, rewards, actions and wrappers."""

import json
import random
import time
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
from environments import Counting, Goal, Gusty, Lives, Risky, Structured, Toy
from gymnasium import spaces
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward
from helpers import assert_same_state, without_times

import baselines_fit as bf

BATCH = 1024


def trained_on_toy(iterations, baseline="critic", **changes):
    return bf.train(partial(Toy, [0], **changes), iterations=iterations, baseline=baseline, seed=0)


def greedy_return(policy):
    return bf.evaluate(policy, Toy, episodes=50, seed=0).returns.mean()


@cache
def usual_return():
    usual = greedy_return(trained_on_toy(25).policy)
    assert usual > -0.02  # A policy that has learned nothing gets -0.6, and would match any other.
    return usual


def at(first, last, value):
    """Replace the second input in these steps."""
    return lambda step, x: [x[0], value] if first <= step <= last else x


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"state": lambda step, x: x * [1, 1e-3 if step < 10 * BATCH else 1]},
        {"state": lambda step, x: x * [1, step >= 10 * BATCH]},
        {"state": lambda step, x: x * [1, min(1, 1e-4 * 1.6 ** (step / BATCH))]},
        {"seen": lambda step, x: x * [1, 1e-3 if step < 10 * BATCH else 1]},
    ],
    ids=["quiet", "constant", "growing", "other units"],
)
def test_an_input_that_changes_its_scale(changes):
    assert greedy_return(trained_on_toy(50, **changes).policy) > -0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "seen",
    [
        at(101, 101, 1e6),
        at(5 * BATCH + 101, 5 * BATCH + 101, 1e6),
        at(6 * BATCH - 20, 6 * BATCH + 20, -1e6),
    ],
    ids=["first batch", "later batch", "a burst"],
)
def test_a_false_observation_costs_little(seen):
    with pytest.warns(UserWarning, match=r"input 1 of the observation at step \d+ of env"):
        policy = trained_on_toy(25, seen=seen).policy
    assert greedy_return(policy) > 2 * usual_return()


@pytest.mark.slow
@pytest.mark.parametrize("baseline", ["critic", "value"])
@pytest.mark.parametrize(("step", "size"), [(101, -1e6), (5 * BATCH + 101, -1e12)])
def test_a_false_reward_costs_little(step, size, baseline):
    place = "at step 12 of environment 4" if baseline == "critic" else r"in path \d+ at step 2"
    with pytest.warns(UserWarning, match=rf"the reward \S+ {place}"):
        trained = trained_on_toy(
            25, baseline, paid=lambda now, usual: size if now == step else usual
        )
    assert greedy_return(trained.policy) > 2 * usual_return()


@pytest.mark.slow
@pytest.mark.parametrize("baseline", ["critic", "value"])
def test_a_constant_in_every_reward_costs_little(baseline):
    policy = trained_on_toy(25, baseline, paid=lambda step, reward: reward - 1000).policy
    assert greedy_return(policy) > 2 * usual_return()


def gusts_met(policy):
    """The sizes of gust that its actions would suit, in calm and at gusts of 2 and 6."""
    return 8 * policy.act([[0, 0], [2, 0], [6, 0]])[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("share", "least_gap"), [(0.03, 3), (0.005, 1)])
def test_the_action_follows_the_size_of_a_rare_gust(share, least_gap):
    """At the smaller share a batch has five gusts, and the action has only begun to follow."""
    calm, weak, strong = gusts_met(bf.train(partial(Gusty, share), iterations=100, seed=0).policy)
    np.testing.assert_allclose([calm, weak], [0, 2], atol=0.7)
    assert strong - weak > least_gap


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*the reward -9999")
@pytest.mark.parametrize("seed", range(2))
def test_a_rare_crash_outweighs_a_steady_gain(seed):
    policy = bf.train(lambda: TimeLimit(Risky(), 20), iterations=100, seed=seed).policy
    assert policy.act(np.zeros((4000, 1)), np.random.default_rng(0)).mean() < 1 / 3


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", [0, -1, 10])
def test_a_goal_is_learned_whatever_is_paid_elsewhere(elsewhere):
    log = bf.train(partial(Goal, elsewhere), total_steps=50_000, seed=0).log
    assert np.mean([row["AverageReturn"] for row in log[-5:]]) - 50 * elsewhere > 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "steps", "goal"), [("Acrobot-v1", 20_000, -130), ("MountainCar-v0", 50_000, -140)]
)
def test_a_constant_cost_still_leads_to_the_goal(env, steps, goal):
    logs = [bf.train(env, total_steps=steps, seed=seed).log for seed in range(3)]
    returns = [np.nanmean([row["AverageReturn"] for row in log[-4:]]) for log in logs]
    assert np.median(returns) > goal  # Now and then a seed finds the goal late.


class Aiming(Toy):
    def __init__(self, low, high, best):
        super().__init__()
        self.action_space = spaces.Box(low, high, (1,))
        self.best = best

    def step(self, action):
        assert self.action_space.contains(action)
        observation, _, *rest = super().step(action)
        return observation, -(float(action[0] / self.best - 1) ** 2), *rest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bounds", "best", "init_std"),
    [((0, 1e6), 3e5, None), ((-1e7, 1e7), -6e6, None), ((0, np.inf), 700, 300)],
)
def test_wide_actions_are_reached(bounds, best, init_std, tmp_path):
    env = partial(Aiming, *bounds, best)
    bf.train(env, tmp_path, iterations=1, init_std=init_std, seed=0)
    bf.train(env, tmp_path, iterations=25, resume=True)
    np.testing.assert_allclose(bf.load(tmp_path).act(np.eye(2) / 2), best, rtol=0.1)


@pytest.mark.parametrize("algo", ["ppo", "trpo"])
@pytest.mark.parametrize("bounds", [(0, np.inf), (-np.inf, np.inf), (-1e10, 1e10), (-3e38, 1)])
def test_actions_of_an_unknown_scale_are_refused(bounds, algo, tmp_path):
    with pytest.raises(ValueError, match="scale is unknown.*finite bounds, or set init_std"):
        bf.train(partial(Aiming, *bounds, 1), tmp_path / "run", algo=algo)
    assert not (tmp_path / "run").exists()


def test_the_bounds_under_a_clipping_wrapper_count():
    def clipped():
        return gym.wrappers.ClipAction(Aiming(100, 300, 250))

    policy = bf.train(clipped, iterations=1, steps=64, seed=0).policy
    assert policy.act([0, 0]) == pytest.approx(200, abs=20)
    assert bf.evaluate(policy, clipped, episodes=1).returns > -1


def test_a_reward_may_be_an_array_of_one_number():
    def run(paid):
        env = partial(Toy, paid=paid)
        policy, _, log = bf.train(env, iterations=2, steps=128, seed=0)
        return without_times(log), bf.evaluate(policy, env, episodes=1, seed=0).returns

    assert run(lambda _, reward: np.array([reward])) == run(lambda _, reward: reward)
    with pytest.raises(ValueError, match="reward must be one number"):
        run(lambda _, reward: np.array([reward, reward]))


class Slippery(gym.Wrapper):
    """Adds a draw to each action."""

    def __init__(self, draw):
        super().__init__(Toy())
        self.draw = draw

    def step(self, action):
        return self.env.step(action + self.draw(self))


@pytest.mark.parametrize(
    "draw",
    [lambda env: env.action_space.sample(), lambda _: np.random.rand(), lambda _: random.random()],
    ids=["its action space", "NumPy", "Python"],
)
def test_one_seed_gives_the_same_bits_whatever_the_environment_draws_from(draw):
    results = []
    for programs_seed in (1, 2):
        np.random.seed(programs_seed)
        policy = bf.train(partial(Slippery, draw), iterations=2, steps=128, seed=0).policy
        results.append((policy, bf.evaluate(policy, partial(Slippery, draw), seed=0).returns))
        assert np.random.rand() == np.random.RandomState(programs_seed).rand()
    assert_same_state(results[0][0], results[1][0])
    np.testing.assert_array_equal(results[0][1], results[1][1])


def test_draws_from_a_space_are_replayed_on_a_resume(tmp_path):
    env = partial(Slippery, lambda env: env.action_space.sample())
    settings = {"algo": "vpg", "steps": 128, "envs": 8, "seed": 0}
    bf.train(env, tmp_path, iterations=1, **settings)
    resumed = bf.train(env, tmp_path, iterations=2, resume=True).policy
    assert_same_state(resumed, bf.train(env, iterations=2, **settings).policy)


def test_parts_of_an_observation_that_its_space_lacks_are_not_checkpointed(tmp_path):
    class Talking(Structured):
        def observe(self):
            return super().observe() | {"mission": "count", "time": time.time_ns()}

    settings = {"algo": "vpg", "steps": 64, "seed": 0}
    bf.train(Talking, tmp_path, iterations=1, **settings)
    resumed = bf.train(Talking, tmp_path, iterations=2, resume=True).policy
    assert_same_state(resumed, bf.train(Structured, iterations=2, **settings).policy)


class Wandering(Counting):
    """Each step pays 1, and an episode lasts from 3 to 12 steps."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = 3 * int(self.np_random.integers(1, 5))
        return result

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest


@pytest.mark.parametrize(
    ("outer", "lengths"),
    [(partial(TimeLimit, max_episode_steps=7), {3, 6, 7}), (Lives, {3, 6, 9, 12})],
    ids=["ended early", "split"],
)
def test_returns_are_the_recorders_whatever_wraps_it(outer, lengths):
    def wrapped():
        return outer(TransformReward(RecordEpisodeStatistics(Wandering()), lambda r: r / 100))

    policy, _, log = bf.train(wrapped, iterations=2, steps=512, seed=0)
    for row in log:
        assert row["AverageReturn"] == row["AverageLength"]
        assert (row["MinReturn"], row["MaxReturn"]) == (min(lengths), max(lengths))
    returns, found = bf.evaluate(policy, wrapped, episodes=30, seed=0)
    assert returns.tolist() == found.tolist()
    assert set(found) == lengths


@pytest.mark.parametrize("algo", ["ppo", "trpo"])
def test_a_resume_from_python_repeats_nothing(algo, tmp_path):
    settings = {"iterations": 2, "steps": 64, "discount": 0.9, "workers": 2, "baseline": "linear"}
    first = bf.train("CartPole-v1", tmp_path, algo=algo, **settings)
    recorded = json.loads((tmp_path / "variant.json").read_text())
    max((tmp_path / "checkpoints").iterdir()).unlink()
    resumed = bf.train("CartPole-v1", tmp_path, resume=True)
    assert without_times(resumed.log) == without_times(first.log[1:])
    assert json.loads((tmp_path / "variant.json").read_text()) == recorded


def test_the_default_algorithm_is_ppo(tmp_path):
    bf.train("CartPole-v1", tmp_path, iterations=1, steps=64)
    assert json.loads((tmp_path / "variant.json").read_text())["algo"] == "ppo"
