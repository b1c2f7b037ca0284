"""The critic reads resets and the order of steps from a trainer's arrays, or names the mistake."""

import pickle
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
from environments import Goal

import baselines_fit as bf


class FirstStep(gym.Env):
    """It pays 1 on its first step alone, and has a time limit of 50."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([1]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), float(self.time == 1), False, self.time == 50, {}


@cache
def rollout(task, mode, steps=512):
    """The environments, the arrays as `step` gave them, and the true final observations."""
    make = (lambda: gym.make(task)) if isinstance(task, str) else task
    envs = gym.vector.SyncVectorEnv([make] * 8, autoreset_mode=mode)
    envs.action_space.seed(0)
    observation = envs.reset(seed=0)[0]
    rows = []
    for _ in range(steps):
        following, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
        final = following.copy()
        for env in np.flatnonzero(info.get("_final_obs", [])):
            final[env] = info["final_obs"][env]
        rows.append((observation, reward, following, terminated, truncated, final))
        observation = following
    *arrays, finals = map(np.array, zip(*rows, strict=True))
    return envs, arrays, finals


def critic_for(envs, declared):
    return bf.Critic(envs if declared else envs.single_observation_space, seed=0)


def in_batches(critic, arrays, steps, valid=None):
    parts = []
    for start in range(0, len(arrays[0]), steps):
        rows = slice(start, start + steps)
        given = {} if valid is None else {"valid": valid[rows]}
        parts.append(critic.update(*(array[rows] for array in arrays), **given))
    return np.concatenate(parts)


def later(flags):
    return np.concatenate([np.zeros_like(flags[:1]), flags[:-1]])


DECLARED_OR_NOT = pytest.mark.parametrize("declared", [True, False])
TASKS = pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", Goal])


@DECLARED_OR_NOT
@pytest.mark.parametrize("steps", [128, 50])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_reward_on_the_first_step_alone(mode, steps, declared):
    envs, arrays, _ = rollout(FirstStep, mode, 3200)
    critic = critic_for(envs, declared)
    in_batches(critic, arrays, steps)
    np.testing.assert_allclose(critic.values([[1], [0]]), [1, 0], atol=0.03)


@DECLARED_OR_NOT
@TASKS
def test_the_rows_that_only_reset_are_found_across_batches(task, declared):
    envs, arrays, _ = rollout(task, "NextStep")
    valid = ~later(arrays[3] | arrays[4])
    assert not valid[50::50].all()
    expected = in_batches(critic_for(envs, declared), arrays, 50, valid)
    np.testing.assert_array_equal(in_batches(critic_for(envs, declared), arrays, 50), expected)


def test_a_saved_critic_knows_its_mode_and_the_last_ends(tmp_path):
    envs, (observations, _, following, *flags), _ = rollout("FrozenLake-v1", "NextStep")
    only_resets = later(flags[0] | flags[1])[:40]
    # The lake's own rewards are all 0, and so would be every advantage.
    arrays = [observations, np.random.default_rng(0).normal(size=(40, 8)), following, *flags]
    arrays[1][only_resets] = 0
    critic = bf.Critic(envs, seed=0)
    for step in range(40):
        advantages = critic.update(*(array[step : step + 1] for array in arrays))
        np.testing.assert_array_equal(advantages[0] == 0, only_resets[step])
        bf.save(critic, tmp_path / "critic.npz")
        critic = pickle.loads(pickle.dumps(bf.load(tmp_path / "critic.npz")))
    gathered = critic.state_dict()["own.gathered.rewards"]
    assert len(gathered) + critic.state_dict()["x_count"] == np.sum(~only_resets)


@DECLARED_OR_NOT
@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", Goal])
def test_a_reset_observation_gives_way_to_the_steps_own(task, declared):
    envs, (observations, rewards, following, *flags), _ = rollout(task, "SameStep")
    own = np.where((flags[0] | flags[1])[..., None], observations, following)
    found, expected = (
        in_batches(critic_for(envs, declared), [observations, rewards, each, *flags], 256)
        for each in (following, own)
    )
    np.testing.assert_array_equal(found, expected)


def test_first_steps_are_kept_where_nothing_shows_a_reset():
    envs, arrays, _ = rollout("FrozenLake-v1", "SameStep")
    critic = critic_for(envs, declared=False)
    in_batches(critic, arrays, 128)
    assert critic.state_dict()["x_count"] == arrays[1].size


def test_the_mode_may_be_given():
    envs, arrays, _ = rollout("FrozenLake-v1", "NextStep")
    critic = bf.Critic(envs.single_observation_space, autoreset_mode="NextStep")
    in_batches(critic, arrays, 128)
    assert critic.state_dict()["x_count"] == np.sum(~later(arrays[3] | arrays[4]))
    with pytest.raises(ValueError, match="autoreset_mode must be one of"):
        bf.Critic(1, autoreset_mode="next")


@DECLARED_OR_NOT
@pytest.mark.parametrize("form", ["NextStep", "SameStep", "with finals"])
@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_late_flags_are_refused(task, form, declared):
    envs, arrays, finals = rollout(task, "NextStep" if form == "NextStep" else "SameStep")
    observations, rewards, following, *flags = arrays
    following = finals if form == "with finals" else following
    with pytest.raises(ValueError, match="one step late"):
        critic_for(envs, declared).update(observations, rewards, following, *map(later, flags))


def test_a_termination_in_an_unusual_state_is_not_late():
    states = np.random.default_rng(0).normal(size=(257, 2)) * [1, 0]
    states[[50, 150], 1] = 1
    ends = states[:-1, 1]
    advantages = bf.Critic(2).update(states[:-1], ends - 0.5, states[1:], ends, 0 * ends)
    assert advantages[[50, 150]].tolist() == [0.5, 0.5]


def test_late_flags_on_rows_that_are_left_out_are_refused():
    envs, (*arrays, terminated, truncated), _ = rollout("CartPole-v1", "NextStep")
    dones = later(terminated)
    with pytest.raises(ValueError, match="one step late"):
        bf.Critic(envs).update(*arrays, dones, truncated, valid=~dones)


def with_finals(task, noise=0.0):
    _, (observations, rewards, _, *flags), finals = rollout(task, "SameStep")
    rng = np.random.default_rng(0)
    observations, finals = (
        array + noise * array.std(axis=(0, 1)) * rng.normal(size=array.shape)
        for array in (observations, finals)
    )
    return [observations, rewards, finals, *flags]


@TASKS
@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(
    ("mistake", "rearranged"),
    [
        ("flattened", lambda array: array.reshape(-1, *array.shape[2:])),
        ("transposed", lambda array: array.swapaxes(0, 1)),
        ("reshaped", lambda array: array.reshape(8, -1, *array.shape[2:])),
    ],
)
def test_steps_in_another_order_are_refused(task, noise, mistake, rearranged):
    arrays = with_finals(task, noise)
    with pytest.raises(ValueError, match=f"{mistake}.* the axes \\(steps, envs\\)"):
        bf.Critic(arrays[0].shape[2]).update(*map(rearranged, arrays))


@TASKS
def test_environments_laid_end_to_end_get_their_own_advantages(task):
    arrays = with_finals(task)
    expected = bf.Critic(arrays[0].shape[2], seed=0).update(*arrays)
    joined = [array.swapaxes(0, 1).reshape(-1, *array.shape[2:]) for array in arrays]
    found = bf.Critic(arrays[0].shape[2], seed=0).update(*joined)
    np.testing.assert_array_equal(found, expected.T.ravel())


@TASKS
@pytest.mark.parametrize("following", ["noise 0.02", "noise 1", "own at ends", "own everywhere"])
def test_noise_and_a_steps_own_observation_pass(task, following):
    noise = float(following.split()[1]) if "noise" in following else 0
    observations, rewards, finals, *flags = with_finals(task, noise)
    if "own" in following:
        hidden = flags[0] | flags[1] | (following == "own everywhere")
        finals = np.where(hidden[..., None], observations, finals)
    critic = bf.Critic(observations.shape[2], seed=0)
    critic.update(observations, rewards, finals, *flags)
    values = critic.values(observations), critic.values(finals)
    found = critic.update(observations, rewards, finals, *flags)
    np.testing.assert_allclose(found, bf.gae(rewards, *values, *flags, 0.99, 0.9), atol=1e-3)


def test_a_truncation_that_only_marks_the_end_of_a_batch_costs_no_step():
    envs, (*arrays, truncated), _ = rollout("Pendulum-v1", "NextStep")
    marked = truncated | (np.arange(512) % 64 == 63)[:, None]
    advantages = in_batches(bf.Critic(envs, seed=0), [*arrays, marked], 64)
    np.testing.assert_array_equal(advantages == 0, later(truncated))


def test_rounding_is_no_break():
    states = np.random.default_rng(0).lognormal(0, 2, (1001, 1))
    rewards, flags = np.ones(1000), np.zeros(1000)
    rewards[0] = 0
    found = bf.Critic(1).update(np.float32(states[:-1]), rewards, states[1:], flags, flags)
    np.testing.assert_allclose(found, bf.gae(rewards, flags, flags, flags, flags, 0.99, 0.9))


def frozen_lake():
    return gym.make("FrozenLake8x8-v1", max_episode_steps=20)


def test_holes_are_not_taken_for_resets():
    envs, arrays, _ = rollout(frozen_lake, "NextStep", 1280)
    critic = bf.Critic(envs, seed=0)
    in_batches(critic, [array[:, :4] for array in arrays], 32)
    state = critic.state_dict()
    steps = state["x_count"] + len(state.get("own.gathered.rewards", ()))
    assert steps == np.sum(~later(arrays[3] | arrays[4])[:, :4])


def test_resets_are_found_through_noise():
    envs, (observations, rewards, following, *flags), _ = rollout("CartPole-v1", "NextStep")
    noise = 1e-3 * np.random.default_rng(0).normal(size=following.shape)
    advantages = critic_for(envs, False).update(observations, rewards, following + noise, *flags)
    np.testing.assert_array_equal(advantages == 0, later(flags[0] | flags[1]))


@pytest.mark.parametrize("kind", [bf.Critic, bf.ValueBaseline])
@pytest.mark.parametrize("mark", [{"cut": True}, {"truncated": np.arange(1024) == 1023}])
def test_a_path_that_was_cut_is_bootstrapped(kind, mark):
    baseline = kind(1, seed=0)
    for xs in np.random.default_rng(0).normal(size=(30, 1025, 1)):
        path = {"observations": xs[:-1], "rewards": np.ones(1024), **mark}
        path["final_observation"] = xs[-1]
        bf.add_advantages(path, baseline)
        baseline.fit(path)
    assert np.abs(path["advantages"]).mean() < 0.1  # At a termination the last would be -99.
    np.testing.assert_allclose(path["values"], 100, atol=1)


def test_a_path_of_several_episodes_is_refused():
    path = {"observations": np.zeros((4, 1)), "rewards": np.ones(4), "terminated": [0, 1, 0, 1]}
    critic = bf.Critic(1)
    for call in (critic.fit, bf.add_returns, lambda path: bf.add_advantages(path, critic)):
        with pytest.raises(ValueError, match=r"\['terminated'\] is set at step 1"):
            call(path)
