"""Both critics take resets as they are declared, and refuse arrays that contradict that."""

import pickle
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
from environments import Goal
from trainers import ACTIONS

import baselines_fit as bf
from baselines_fit.critics.q_critic import latest_steps

ASKS_FOR_THE_MODE = partial(pytest.raises, ValueError, match='Pass autoreset_mode="NextStep" if')


class Fed:
    """Either critic behind one face. The actions never matter."""

    def __init__(self, kind, spec, **arguments):
        self.has_actions = kind is bf.QCritic
        if self.has_actions:
            arguments |= {"action_space": ACTIONS, "hidden_sizes": (32, 32)}
        self.critic = kind(spec, seed=0, **arguments)

    def feed(self, arrays, steps, valid=None):
        """Return the `Critic`'s advantages."""
        parts, total = [], len(arrays[0])
        for start in range(0, total, steps):
            observations, rewards, *rest = (array[start : start + steps] for array in arrays)
            more = {} if valid is None else {"valid": valid[start : start + steps]}
            if self.has_actions:
                more |= {"policy": lambda x: np.zeros(len(x)), "remaining": 1 - start / total}
                self.critic.update(observations, 0 * rewards, rewards, *rest, **more)
            else:
                parts.append(self.critic.update(observations, rewards, *rest, **more))
        return np.concatenate(parts) if parts else None

    def values(self, observations):
        actions = [np.zeros(len(observations))] * self.has_actions
        return self.critic.values(observations, *actions)

    @property
    def steps_taken(self):
        state = self.critic.state_dict()
        fitted = len(state["own.steps.rewards"]) if self.has_actions else state["x_count"]
        return fitted + len(state.get("own.pending.rewards", ()))


@pytest.fixture(params=[bf.Critic, bf.QCritic])
def fed(request):
    return partial(Fed, request.param)


class FirstStep(gym.Env):
    """It pays 1 on its first step alone, and has a time limit of 10."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([1]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), float(self.time == 1), False, self.time == 10, {}


@cache
def rollout(task, mode, steps=256):
    """The environments, the arrays as `step` gave them, and the true final observations."""
    make = partial(gym.make, task) if isinstance(task, str) else task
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


def with_finals(task, steps=256):
    _, (observations, rewards, _, *flags), finals = rollout(task, "SameStep", steps)
    return [observations, rewards, finals, *flags]


def later(flags):
    return np.concatenate([np.zeros_like(flags[:1]), flags[:-1]])


def days(count):
    """An hour costs 0.1, and the last costs 10. A day ends at the hour at which it began."""
    hours = np.arange(24 * count) % 24
    is_last = hours == 23
    rewards = np.where(is_last, -10, -0.1)
    return [hours[:, None], rewards, (hours[:, None] + 1) % 24, np.zeros_like(is_last), is_last]


TASKS = pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", Goal])
CALLS = pytest.mark.parametrize("steps", [1, 50])


def test_a_day_that_ends_at_the_hour_at_which_it_began(fed):
    critic = fed(1, autoreset_mode="Disabled")
    critic.feed(days(700), 300)
    assert critic.values([[0]]) == pytest.approx(-46.7, abs=1.5)


@CALLS
def test_without_a_mode_that_day_is_refused_at_its_first_end(fed, steps):
    critic = fed(1)
    with ASKS_FOR_THE_MODE():
        critic.feed(days(10), steps)
    assert critic.steps_taken <= 24


def test_first_steps_that_pay_nothing_and_begin_where_episodes_end(fed):
    levels = np.random.default_rng(0).uniform(1, 2, 100)
    observations = np.column_stack([0 * levels, levels]).reshape(-1, 1)
    is_last = observations[:, 0] > 0
    arrays = [observations, observations[:, 0], np.roll(observations, -1), is_last, 0 * is_last]
    with ASKS_FOR_THE_MODE():
        fed(1).feed(arrays, 200)
    critic = fed(1, autoreset_mode="Disabled")
    advantages = critic.feed(arrays, 200)
    assert critic.steps_taken == 200
    assert advantages is None or advantages.all()


@CALLS
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("task", ["FrozenLake-v1", "Pendulum-v1"])
def test_a_vectors_arrays_need_its_mode(fed, task, mode, steps):
    envs, arrays, _ = rollout(task, mode)
    with ASKS_FOR_THE_MODE():
        fed(envs.single_observation_space).feed(arrays, steps)


@CALLS
def test_without_a_mode_the_first_end_decides_once(fed, steps):
    arrays = days(5)
    arrays[2][23] = 24
    critic = fed(1)
    critic.feed(arrays, steps)
    assert critic.steps_taken == 120


@CALLS
@pytest.mark.parametrize("task", ["CartPole-v1", "FrozenLake-v1", Goal])
def test_the_row_after_an_end_only_resets_across_calls_too(fed, task, steps):
    envs, arrays, _ = rollout(task, "NextStep")
    arrays = [array[:110] for array in arrays]
    valid = ~later(arrays[3] | arrays[4])
    assert not valid.all()
    declared, told = fed(envs), fed(envs.single_observation_space)
    np.testing.assert_array_equal(declared.feed(arrays, steps), told.feed(arrays, steps, valid))
    assert declared.steps_taken == told.steps_taken == valid.sum()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_nothing_is_bootstrapped_across_a_reset(fed, mode):
    envs, arrays, _ = rollout(FirstStep, mode, 1024)
    critic = fed(envs, discount=0.9)
    critic.feed(arrays if mode == "NextStep" else with_finals(FirstStep, 1024), 32)
    np.testing.assert_allclose(critic.values([[1], [0]]), [1, 0], atol=0.05)


def test_a_saved_critic_knows_its_mode_and_the_last_ends(fed, tmp_path):
    envs, arrays, _ = rollout("FrozenLake-v1", "NextStep")
    critic = fed(envs)
    for step in range(40):
        critic.feed([array[step : step + 1] for array in arrays], 1)
        bf.save(critic.critic, tmp_path / "critic.npz")
        critic.critic = pickle.loads(pickle.dumps(bf.load(tmp_path / "critic.npz")))
    assert critic.steps_taken == np.sum(~later(arrays[3] | arrays[4])[:40])


def test_a_reset_by_hand_between_calls_costs_no_step(fed):
    envs, arrays, _ = rollout("Pendulum-v1", "NextStep")
    critic = fed(envs)
    for steps in (200, 30, 30):  # The first call ends with the time limit.
        critic.feed([array[:steps] for array in arrays], steps)
    assert critic.steps_taken == 260 * 8


def test_a_truncation_that_resets_nothing_is_taken_as_given(fed):
    states = np.random.default_rng(0).normal(size=(257, 2, 1))
    rewards, none = states[:-1, :, 0], np.zeros((256, 2), bool)
    truncated = none | (np.arange(256) % 32 == 31)[:, None]
    arrays = [states[:-1], rewards, states[1:], none, truncated]
    critic = fed(1, autoreset_mode="Disabled")
    critic.feed(arrays, 64)
    assert critic.steps_taken == 512
    if critic.has_actions:
        remembered = latest_steps(critic.critic, 10**6)["next_observations"]
        np.testing.assert_array_equal(np.sort(remembered, None), np.sort(states[1:], None))
    else:
        values = critic.critic.values(states)
        expected = bf.gae(rewards, values[:-1], values[1:], none, truncated, 0.99, 0.9)
        np.testing.assert_allclose(critic.feed(arrays, 256), expected, atol=1e-4)


@pytest.mark.parametrize("gives_finals", [False, True])
@pytest.mark.parametrize(
    "task", ["CartPole-v1", pytest.param("InvertedPendulum-v5", marks=pytest.mark.slow)]
)
def test_a_fatal_step_that_pays_nothing_is_a_step(fed, task, gives_finals):
    envs, arrays, _ = rollout(task, "SameStep")
    observations, rewards, *rest = with_finals(task) if gives_finals else arrays
    critic = fed(envs)
    critic.feed([observations, rewards * ~rest[1], *rest], 128)
    assert critic.steps_taken == rewards.size


@CALLS
def test_a_truncation_must_not_lead_to_the_resets_observation(fed, steps):
    envs, (observations, rewards, following, *flags), finals = rollout(Goal, "SameStep")
    with pytest.raises(ValueError, match="final_obs.* or the step's own observation"):
        fed(envs).feed([observations, rewards, following, *flags], steps)
    for right in (finals, np.where(flags[1][..., None], observations, following)):
        critic = fed(envs)
        critic.feed([array[:60] for array in (observations, rewards, right, *flags)], steps)
        assert critic.steps_taken == 60 * 8


@pytest.mark.parametrize("marks_all", [False, True])
def test_real_steps_are_not_dropped_under_a_wrong_mode(fed, marks_all):
    *arrays, truncated = with_finals("CartPole-v1")
    if marks_all:
        arrays, truncated = [array[::3] for array in arrays], truncated[::3] | True
    with pytest.raises(ValueError, match='if it is a real step, pass autoreset_mode="Disabled"'):
        fed(4, autoreset_mode="NextStep").feed([*arrays, truncated], 64)


def test_steps_in_no_order_are_not_taken_for_resets_later_on(fed):
    envs, arrays, _ = rollout("CartPole-v1", "NextStep")
    critic = fed(envs)
    critic.feed(arrays, 256)
    *shuffled, truncated = (array[::3] for array in arrays)
    with pytest.raises(ValueError, match='if it is a real step, pass autoreset_mode="Disabled"'):
        critic.feed([*shuffled, truncated | True], 256)


@pytest.mark.parametrize("step", [1, 9], ids=["an ordinary step", "an episode's last"])
def test_a_step_that_is_rolled_back_spoils_no_later_call(fed, step):
    envs, (observations, rewards, *rest), _ = rollout(FirstStep, "NextStep")
    rewards = np.where(np.arange(256)[:, None] == step, np.nan, rewards)
    critic = fed(envs, on_nonfinite="rollback")
    with pytest.warns(bf.NonFiniteWarning):
        critic.feed([array[:15] for array in (observations, rewards, *rest)], 1)
    assert critic.steps_taken == 13 * 8


def test_an_unknown_mode_is_refused(fed):
    with pytest.raises(ValueError, match="autoreset_mode must be one of"):
        fed(1, autoreset_mode="next")


@pytest.mark.parametrize("copies_steps", [False, True])
@pytest.mark.parametrize("steps", [1, 32])
@pytest.mark.parametrize("task", ["Pendulum-v1", "FrozenLake-v1"])
def test_observations_that_the_environment_has_overwritten_are_refused(
    fed, task, steps, copies_steps
):
    envs = gym.vector.SyncVectorEnv([partial(gym.make, task)] * 4, copy=False)
    envs.action_space.seed(0)
    critic = fed(envs)

    def loop():
        observation = envs.reset(seed=0)[0]
        for _ in range(3):
            rows = []
            for _ in range(steps):
                following, reward, *flags, _ = envs.step(envs.action_space.sample())
                row = observation, reward, following, *flags
                rows.append(list(map(np.copy, row)) if copies_steps else row)
                observation = following
            critic.feed(list(map(np.array, zip(*rows, strict=True))), steps)

    with pytest.raises(ValueError, match="copy=False"):
        loop()


def test_observations_that_never_change_are_taken(fed):
    contexts = np.broadcast_to(np.arange(4.0)[:, None], (40, 4, 1))
    critic = fed(1)
    critic.feed([contexts, np.ones((40, 4)), contexts, *np.zeros((2, 40, 4))], 10)
    assert critic.steps_taken == 160


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_late_flags_are_refused_where_the_final_observations_show_them(fed, task):
    *arrays, terminated, truncated = with_finals(task)
    critic = fed(arrays[0].shape[2], autoreset_mode="Disabled")
    with pytest.raises(ValueError, match="one step late"):
        critic.feed([*arrays, later(terminated), later(truncated)], 256)


@TASKS
@pytest.mark.parametrize(
    "rearranged",
    [
        lambda array: array.reshape(-1, *array.shape[2:]),
        lambda array: array.swapaxes(0, 1),
        lambda array: array.reshape(8, -1, *array.shape[2:]),
        lambda array: np.random.default_rng(0).permutation(array),
    ],
    ids=["flattened", "transposed", "reshaped", "shuffled"],
)
def test_steps_in_another_order_are_refused_unless_truncated(fed, task, rearranged):
    *arrays, truncated = map(rearranged, with_finals(task, 64))
    critic = fed(arrays[0].shape[-1])
    with pytest.raises(ValueError, match=r"the axes \(steps, envs\).* as truncated"):
        critic.feed([*arrays, truncated], 512)
    critic.feed([*arrays, truncated | True], 512)
    assert critic.steps_taken == 512


@TASKS
def test_environments_laid_end_to_end_get_their_own_advantages(task):
    arrays = with_finals(task)
    expected = bf.Critic(arrays[0].shape[2], seed=0).update(*arrays)
    joined = [array.swapaxes(0, 1).reshape(-1, *array.shape[2:]) for array in arrays]
    found = bf.Critic(arrays[0].shape[2], seed=0).update(*joined)
    np.testing.assert_array_equal(found, expected.T.ravel())


def test_rounding_is_no_break():
    states = np.random.default_rng(0).lognormal(0, 1, (1001, 1))
    rewards, flags = np.ones(1000), np.zeros(1000)
    rewards[0] = 0
    found = bf.Critic(1).update(np.float32(states[:-1]), rewards, states[1:], flags, flags)
    np.testing.assert_allclose(found, bf.gae(rewards, flags, flags, flags, flags, 0.99, 0.9))


@CALLS
def test_an_episode_that_ends_in_a_nan_still_shows_its_reset(fed, steps):
    envs, (observations, rewards, following, *flags), _ = rollout("CartPole-v1", "NextStep")
    observations, following = observations.copy(), following.copy()
    following[flags[0]] = observations[later(flags[0])] = np.nan
    critic = fed(envs)
    critic.feed([array[:60] for array in (observations, rewards, following, *flags)], steps)
    assert critic.steps_taken == np.sum(~later(flags[0])[:60])


def test_a_last_step_that_leads_nobody_knows_where_is_left_out():
    """If its own observation stood in, the value of state 2 would be that of paying 10 for ever."""
    path = {"observations": np.arange(3)[:, None], "rewards": [0, 0, -10], "terminated": False}
    whole = {**path, "rewards": [0, 0, 1], "terminated": True}
    critic = bf.Critic(1, discount=0.5, seed=0)
    for _ in range(8):
        assert critic.fit([path, whole] * 60).rows == 5 * 60
    np.testing.assert_allclose(critic.values([[0], [1], [2]]), [0.25, 0.5, 1], atol=0.02)
    with pytest.raises(ValueError, match="needs its 'final_observation'"):
        critic.fit({"observations": [[0]], "rewards": [1], "terminated": False})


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
