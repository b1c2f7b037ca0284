"""A policy's value from another's logs, against values that are known."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from environments import Doors, Toy

import baselines_fit as bf

STEP = gym.spaces.Discrete(2, start=-1)


def walks(count=300, chance=0.5):
    """Action 0 goes through the states 1 to 4, and then pays 1. Action -1 stays, at 0.1."""
    rng, paths = np.random.default_rng(0), []
    for _ in range(count):
        state, steps = 1, []
        while state < 5 and len(steps) < 6:
            goes_on = rng.random() < chance
            steps.append((state, goes_on - 1, float(state == 4) if goes_on else -0.1))
            state += goes_on
        observations, actions, rewards = map(np.array, zip(*steps, strict=True))
        path = {"observations": observations, "actions": actions, "rewards": rewards}
        paths.append(path | {"terminated": state == 5, "final_observation": state})
    return paths


@pytest.mark.slow
def test_the_value_of_discrete_actions(tmp_path):
    value, critic = bf.estimate_value(walks(), np.zeros_like, STEP, discount=0.9, seed=0)
    assert value == pytest.approx(0.9**3, rel=0.01)
    bf.save(critic, tmp_path / "q.npz")
    values = bf.load(tmp_path / "q.npz").values([1, 1, 4], [0, -1, 0])
    np.testing.assert_allclose(values, [value, -0.1 + 0.9 * value, 1], atol=0.01)


@pytest.mark.slow
def test_a_trained_policy_beyond_the_time_limit(tmp_path):
    rng, policy = np.random.default_rng(0), bf.train(Toy, iterations=1, steps=64, seed=0).policy
    bf.evaluate(lambda _: rng.uniform(-1, 1), Toy, episodes=1000, seed=0, record=tmp_path / "r.npz")
    each_step = bf.evaluate(policy, Toy, episodes=2000, seed=1).returns.mean() / 10
    estimate = bf.estimate_value(tmp_path / "r.npz", policy, Toy.action_space, discount=0.9, seed=0)
    assert estimate.value == pytest.approx(each_step / (1 - 0.9), rel=0.05)


@pytest.mark.slow
def test_it_warns_of_actions_that_the_logs_lack_and_of_a_value_that_keeps_falling():
    calls = itertools.count()

    def staying(rows):
        return 0 * rows - 1, -next(calls)

    with (
        pytest.warns(UserWarning, match="acts far outside the logs in 100%"),
        pytest.warns(UserWarning, match="did not settle"),
    ):
        bf.estimate_value(walks(chance=1), staying, STEP, discount=0.5, seed=0)


def test_a_critic_of_discrete_actions():
    critic = bf.QCritic(gym.spaces.Discrete(5, start=1), STEP, discount=0.9, trace_lambda=0, seed=0)
    critic.fit(walks(), policy=np.zeros_like)
    values = critic.values([[1, 1], [4, 4]], [[0, -1], [0, -1]])
    np.testing.assert_allclose(values, [[0.729, 0.556], [1, 0.8]], atol=0.05)
    with pytest.raises(ValueError, match="no gradients"):
        critic.gradients([1], [0])
    with pytest.raises(ValueError, match="integers from -1 to 0"):
        critic.values([1], [1])


@pytest.mark.parametrize(
    ("paths", "message"), [([], "no step"), ([{"observations": [1], "rewards": [1]}], "'actions'")]
)
def test_logs_that_cannot_be_used(paths, message):
    with pytest.raises(ValueError, match=message):
        bf.estimate_value(paths, np.zeros_like, STEP)


def test_a_policy_whose_masks_are_not_logged_is_refused():
    policy = bf.train(Doors, iterations=1, steps=32).policy
    with pytest.raises(ValueError, match="needs action masks"):
        bf.estimate_value(walks(), policy, Doors().action_space)
