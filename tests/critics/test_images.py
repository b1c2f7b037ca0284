"""The critic and the policy on images, where they are convolutional."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_state, update_policy
from trainer.test_policies import exported_actions

import baselines_fit as bf
from baselines_fit.algorithms.policy import Policy
from baselines_fit.fitting.model import core_of
from baselines_fit.networks.towers import tower_for

SIDE = 12


def pictures(rows, columns):
    """Each has one bright dot on a grey ground."""
    images = np.full((len(rows), SIDE, SIDE, 1), 40, np.uint8)
    images[np.arange(len(rows)), rows, columns] = 255
    return images


class Quarters(gym.Env):
    """Shows a dot, and pays 1 for naming its quarter of the image. It takes 10 steps."""

    observation_space = spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)
    action_space = spaces.Discrete(4)

    def observe(self):
        row, column = self.np_random.integers(SIDE, size=2)
        self.quarter = 2 * (row >= SIDE // 2) + (column >= SIDE // 2)
        return pictures([row], [column])[0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.quarter)
        self.time += 1
        return self.observe(), reward, self.time == 10, False, {}


@pytest.mark.parametrize(
    ("shape", "is_image"),
    [
        ((84, 84), True),
        ((4, 84, 84), True),
        ((7, 7, 3), True),
        ((17,), False),
        ((4, 17), False),
        ((5, 5), False),
        ((3, 2, 1), False),
    ],
)
def test_what_counts_as_an_image(shape, is_image):
    assert (core_of(bf.Critic(shape)).learner.network.image is not None) == is_image


@pytest.mark.parametrize(
    "shape", [(84, 84, 4), (3, 210, 160), (25, 24, 1), (10, 10, 4), (5, 70, 3)]
)
def test_the_filters_reach_the_last_pixel(shape):
    *convolutions, _, _ = tower_for([shape], (64,), 1)[1:]
    for layer in convolutions:
        reached = (np.array(layer.target[1:]) - 1) * layer.filters.stride + layer.filters.size
        assert tuple(reached) == layer.source[1:]
    assert max(convolutions[-1].target[1:]) <= 10


def test_the_critic_learns_the_values_of_a_falling_dot():
    """The dot falls a row in each step, and at the bottom it pays its column."""
    rng = np.random.default_rng(0)
    critic = bf.Critic((SIDE, SIDE, 1), discount=0.9, autoreset_mode="Disabled", seed=0)
    rows = np.tile(np.arange(SIDE), 32)
    ends = rows == SIDE - 1
    for _ in range(10):
        columns = rng.integers(SIDE, size=32).repeat(SIDE)
        images = pictures(rows, columns)
        critic.update(images, ends * columns, np.roll(images, -1, 0), ends, np.zeros_like(ends))
    rows, columns = np.indices((SIDE, SIDE)).reshape(2, -1)
    errors = critic.values(pictures(rows, columns)) - 0.9 ** (SIDE - 1 - rows) * columns
    assert np.sqrt(np.mean(errors**2)) < 0.3


def test_ppo_learns_from_pixels(tmp_path):
    settings = {"algo": "ppo", "steps": 512, "seed": 0}
    trained = bf.train(Quarters, tmp_path, iterations=12, **settings)
    assert bf.evaluate(trained.policy, Quarters, seed=0).returns.mean() > 9
    assert core_of(trained.policy).learner.network.image
    assert_same_state(bf.load(tmp_path), trained.policy)


@pytest.mark.parametrize("workers", [1, 2])
def test_trpo_on_pixels_resumes_to_the_bit(workers, tmp_path):
    settings = {"algo": "trpo", "steps": 128, "seed": 0, "workers": workers}
    whole = bf.train(Quarters, iterations=3, **settings)
    bf.train(Quarters, tmp_path, iterations=2, **settings)
    resumed = bf.train(Quarters, tmp_path, iterations=3, resume=True, **settings)
    assert_same_state(resumed.policy, whole.policy)
    assert_same_state(resumed.baseline, whole.baseline)


def test_a_run_from_before_the_convolutions_keeps_its_mlp(tmp_path, monkeypatch):
    settings = {"algo": "trpo", "steps": 64, "seed": 0, "baseline": "value"}
    with monkeypatch.context() as patch:
        patch.setattr("baselines_fit.networks.towers.is_image", lambda shape: False)
        whole = bf.train(Quarters, iterations=2, **settings)
        bf.train(Quarters, tmp_path, iterations=1, **settings)
    resumed = bf.train(Quarters, tmp_path, iterations=2, resume=True, **settings)
    assert_same_state(resumed.policy, whole.policy)


def convolutional_policy(shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    policy = Policy(space, spaces.Box(-1, 1, (2,)), "ppo", seed=0)
    images = np.random.default_rng(0).integers(256, size=(20, *shape), dtype=np.uint8)
    return policy, images


def with_images_seen(policy, images):
    """Update the statistics. With none of the run remaining, the rate is 0."""
    zeros = np.zeros(len(images))
    path = {"observations": images, "actions": np.zeros((len(images), 2)), "returns": zeros}
    update_policy(policy, {**path, "advantages": zeros, "valid": zeros == 0}, remaining=0)


@pytest.mark.parametrize(
    "shape", [(25, 30, 3), (2, 9, 12), (16, 17), (4, 12, 14, 3), (2, 3, 9, 12)]
)
def test_a_channel_has_its_statistics_and_onnx_gives_the_same_actions(shape, tmp_path):
    policy, images = convolutional_policy(shape)
    with_images_seen(policy, images)
    with_images_seen(policy, images // 3)
    (channels,) = core_of(policy).learner.network.channels
    pixels = np.concatenate([images, images // 3]).reshape(40, -1)[:, channels]
    for name, expected in {"x_mean": pixels.mean((0, 2)), "x_std": pixels.std((0, 2))}.items():
        np.testing.assert_allclose(
            policy.state_dict()[name][0, channels].T - expected, 0, atol=1e-6
        )
    actions = policy.act(images)
    tolerance = 1e-3 * actions.std()
    bf.export(policy, tmp_path / "p.onnx")
    np.testing.assert_allclose(
        exported_actions(tmp_path / "p.onnx", images), actions, atol=tolerance
    )
