"""The callback beside Stable-Baselines3's value loss, other callbacks and wrappers."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from environments import Coin, Counting
from helpers import DATA, slope

import baselines_fit as bf

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
pytestmark = pytest.mark.slow
wrappers = sb3.common.vec_env
env_util = pytest.importorskip("stable_baselines3.common.env_util")


def model_on(make, wrap=lambda envs: envs, count=4, algorithm=sb3.PPO, **arguments):
    arguments = {"n_steps": 128, "n_epochs": 1, "batch_size": 256, "seed": 0, **arguments}
    return algorithm("MlpPolicy", wrap(wrappers.DummyVecEnv([make] * count)), **arguments)


class Acting(sb3.common.callbacks.BaseCallback):
    """Calls a function with the algorithm's variables at each step, or its buffer at the end."""

    def __init__(self, step=None, end=None):
        super().__init__()
        self.step, self.end = step, end

    def _on_step(self):
        if self.step:
            self.step(self.locals)
        return True

    def _on_rollout_end(self):
        if self.end:
            self.end(self.model.rollout_buffer)


def test_a_rewards_signal_reaches_the_advantages():
    slopes = []
    watching = Acting(end=lambda buffer: slopes.append(slope(buffer.advantages, buffer.rewards)))
    model_on(Coin).learn(4 * 512, [bf.BaselineCallback(), watching])
    np.testing.assert_allclose(slopes, [1] * 4, atol=0.1)


def test_the_policy_moves_as_without_a_value_loss():
    found = []
    for vf_coef in (0.5, 0):
        model = model_on(partial(gym.make, "Pendulum-v1"), vf_coef=vf_coef)
        model.learn(1024, bf.BaselineCallback())
        found.append(model.policy.parameters_to_vector())
        assert model.vf_coef == vf_coef
        assert "train" not in vars(model)
    np.testing.assert_array_equal(*found)


def test_raw_pendulum_is_learned():
    envs = env_util.make_vec_env("Pendulum-v1", 8, seed=1)
    model = sb3.PPO("MlpPolicy", envs, n_steps=256, seed=1).learn(49_000, bf.BaselineCallback())
    # Seeds end between -430 and -690. With the value loss in the gradient, they stay near -1,040.
    assert np.mean([episode["r"] for episode in list(model.ep_info_buffer)[-24:]]) > -800


def at_each_step(step):
    step["rewards"] += 10 * step["actions"]


def after_the_rollout(buffer):
    buffer.rewards += 10 * buffer.actions[..., 0]


@pytest.mark.parametrize("place", [0, 1], ids=["before ours", "after ours"])
@pytest.mark.parametrize(
    "bonus", [{"step": at_each_step}, {"end": after_the_rollout}], ids=["step", "end"]
)
def test_another_callbacks_bonus_counts(bonus, place):
    # Each episode is one step that pays 1 and is truncated, so the algorithm adds its own value.
    model = model_on(partial(Counting, 1), gamma=0.5, learning_rate=0.0)
    model.policy.value_net.bias.data[:] = 1000
    callbacks = [ours := bf.BaselineCallback()]
    callbacks.insert(place, Acting(**bonus))
    model.learn(4 * 512, callbacks)
    buffer = model.rollout_buffer
    assert len(callbacks) == 2
    assert slope(buffer.advantages, buffer.actions) == pytest.approx(10, abs=1e-3)
    remembered = ours.baseline.state_dict()["own.steps.rewards"]
    assert set(remembered.round(3).ravel()) == {1, 11}


class Drifting(gym.Env):
    """Its observation rises by half a std every 128 steps, and the reward is twice that."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)
    time = 0

    def observe(self):
        self.x = self.np_random.normal(self.time / 256)
        return np.float32([self.x])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        reward = 2 * self.x
        return self.observe(), reward, False, self.time % 20 == 0, {}


@pytest.mark.parametrize("frames", [1, 2])
def test_values_are_right_while_vec_normalize_drifts(frames):
    def wrap(envs):
        normalized = wrappers.VecNormalize(envs, gamma=0)
        return wrappers.VecFrameStack(normalized, frames) if frames > 1 else normalized

    model = model_on(Drifting, wrap, gamma=0)
    normalizer = model.get_vec_normalize_env()
    rewards, errors = [], []

    def compare(buffer):
        values = normalizer.unnormalize_reward(buffer.values)
        errors.append(np.abs(values - rewards[-128:]).mean() / 2)

    watching = Acting(lambda _: rewards.append(normalizer.get_original_reward()), compare)
    model.learn(15 * 512, [callback := bf.BaselineCallback(), watching])
    assert np.mean(errors[5:]) < 0.3
    assert callback.baseline.values([6] * frames) == pytest.approx(12, abs=0.6)


class Widened(wrappers.VecEnvWrapper):
    """Appends an input, and pays nothing."""

    def __init__(self, envs):
        super().__init__(envs, gym.spaces.Box(-np.inf, np.inf, (3,)))

    def reset(self):
        return np.pad(self.venv.reset(), [(0, 0), (0, 1)])

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return np.pad(observations, [(0, 0), (0, 1)]), 0 * rewards, dones, infos


def test_a_wrapper_outside_the_normaliser_has_the_last_word():
    model = model_on(partial(Counting, 900), lambda envs: Widened(wrappers.VecNormalize(envs)))
    model.learn(1024, bf.BaselineCallback())
    np.testing.assert_allclose(model.rollout_buffer.returns, 0, atol=1e-6)


def test_a_critic_that_was_stored_in_the_normalisers_units_goes_on_in_them(tmp_path):
    model = model_on(partial(Counting, 7), wrappers.VecNormalize, gamma=0.9, gae_lambda=0.9)
    model.learn(512)
    model.env.training = False
    with np.load(DATA / "format2" / "critic.npz") as archive:
        model.baselines_fit_state = dict(archive)
    stored = bf.load(DATA / "format2" / "critic.npz")
    for _ in range(2):
        model.learn(512, callback := bf.BaselineCallback())
        buffer = model.rollout_buffer
        np.testing.assert_allclose(
            buffer.values.ravel(), stored.values(buffer.observations), atol=1e-3
        )
        stored = copy.copy(callback.baseline)
        model.save(tmp_path / "model.zip")
        model = sb3.PPO.load(tmp_path / "model.zip", model.env)


def test_a_second_learn_under_stacked_frames_begins_new_episodes():
    model = model_on(partial(Counting, 901), partial(wrappers.VecFrameStack, n_stack=2), count=2)
    model.learn(256, bf.BaselineCallback()).learn(256, callback := bf.BaselineCallback())
    remembered = callback.baseline.state_dict()["own.steps.observations"]
    assert remembered[:, -1].tolist() == list(range(128)) * 4


class Masked(Counting):
    def action_masks(self):
        return np.array([True, self.time % 2 == 0])


def test_masks_may_come_and_go():
    model = model_on(Masked, algorithm=contrib.MaskablePPO)
    for use_masking in (True, False, True):
        model.learn(512, callback := bf.BaselineCallback(), use_masking=use_masking)
        remembered = callback.baseline.state_dict()["own.steps.sampling.log_probs"]
        np.testing.assert_allclose(remembered, model.rollout_buffer.log_probs.ravel(), atol=1e-5)
