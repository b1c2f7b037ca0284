from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from environments import Counting, Structured
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import baselines_fit as bf

MODES = pytest.mark.parametrize("mode", AutoresetMode)


def vector(kind, mode, count=8):
    return SyncVectorEnv(
        [partial(kind, 2 + i) for i in range(count)], copy=False, autoreset_mode=mode
    )


def run(envs, recorder, steps):
    rewards = []
    for step in range(steps):
        actions = envs.action_space.sample()
        result = envs.step(actions)
        recorder.add(actions, *result, clock=np.full(envs.num_envs, step))
        rewards.append(result[1].copy())
        result[1][:] = -1  # As a trainer may.
        if envs.autoreset_mode == AutoresetMode.DISABLED and (done := result[2] | result[3]).any():
            recorder.reset(envs.reset(options={"reset_mask": done})[0])
    return np.array(rewards)


def started(envs):
    recorder = bf.PathRecorder(envs)
    recorder.reset(envs.reset(seed=0)[0])
    return recorder


def assert_true_to_the_environment(path):
    length, steps = path["observations"][0, 0], path["steps"]
    np.testing.assert_array_equal(path["observations"][:, 1], steps)
    np.testing.assert_array_equal(path["rewards"], steps + 1)
    np.testing.assert_array_equal(path["final_observation"], [length, steps[-1] + 1])
    assert path["cut"] == (steps[-1] + 1 < length)
    assert path["terminated"] == (not path["cut"] and length % 2 == 0)


@MODES
def test_takes_from_a_vector_environment(mode, tmp_path):
    envs = vector(Counting, mode)
    vector(Counting, AutoresetMode.SAME_STEP)  # It overwrites the metadata that they share.
    recorder = started(envs)
    for steps in (128, 1, 128):
        rewards, paths = run(envs, recorder, steps), recorder.take()
        for path in paths:
            assert_true_to_the_environment(path)
        grid, valid = bf.to_grid(paths, "rewards")
        np.testing.assert_array_equal(grid, rewards)
        np.testing.assert_array_equal(valid, rewards > 0)
        assert (bf.to_grid(paths, "clock")[0] == np.arange(steps)[:, None])[valid].all()
    assert valid.all() == (mode != AutoresetMode.NEXT_STEP)
    assert any(path["steps"][0] > 0 for path in paths)
    assert recorder.take() == []
    bf.write_rollouts(tmp_path / "r.npz", [paths])
    np.testing.assert_equal(bf.read_rollouts(tmp_path / "r.npz"), [paths])
    with pytest.raises(ValueError, match="was cut .* add_advantages bootstraps"):
        bf.add_returns(paths)


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_single_environment(autoreset):
    env = gym.wrappers.Autoreset(Counting(3)) if autoreset else Counting(3)
    recorder = bf.PathRecorder(env)
    recorder.reset(env.reset())
    for _ in range(3):
        recorder.add(0, *env.step(0))
    if autoreset:
        recorder.add(0, *env.step(0))
    else:
        with pytest.raises(ValueError, match="recorder.reset"):
            recorder.add(0, *env.step(0))
        recorder.reset(env.reset()[0])
    recorder.add(1, *env.step(1))
    recorder.reset(env.reset()[0])
    recorder.add(1, *env.step(1))
    paths = recorder.take()
    assert [path["actions"].tolist() for path in paths] == [[0, 0, 0], [1], [1]]
    for path in paths:
        assert_true_to_the_environment(path)


@MODES
def test_structured_observations_reach_a_baseline(mode):
    envs = vector(Structured, mode, 3)
    recorder, baseline = started(envs), bf.LinearFeatureBaseline(envs)
    for _ in range(12):
        run(envs, recorder, 31)
        bf.add_advantages(paths := recorder.take(), baseline, 0.3)
        baseline.fit(paths)
    assert paths[0]["observations"]["image"].dtype == np.uint8
    assert all(p["final_observation"]["pair"][1] == p["steps"][-1] + 1 for p in paths)
    assert bf.to_grid(paths, "observations")[0]["image"].shape == (31, 3, 4, 4, 1)
    assert np.abs(np.concatenate([path["advantages"] for path in paths])).mean() < 0.3


def test_gymnasiums_own_vector_cartpole():
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    recorder = started(envs)
    for _ in range(100):
        recorder.add(actions := np.ones(4, int), *envs.step(actions))
    ended = [path for path in recorder.take() if path["terminated"]]
    assert len(ended) > 20
    assert all(
        abs(p["final_observation"][2]) > 0.2 and np.abs(p["observations"][0]).max() <= 0.05
        for p in ended
    )


def test_paths_of_two_takes_make_no_grid():
    envs = vector(Counting, AutoresetMode.SAME_STEP)
    recorder, paths = started(envs), []
    for _ in range(2):
        run(envs, recorder, 5)
        paths += recorder.take()
    with pytest.raises(ValueError, match="one take"):
        bf.to_grid(paths, "rewards")


class Simulator:
    """Two environments that reset within `step`. The first observes 0, 1, 2 and at last 3."""

    num_envs = 2

    def __init__(self, info_of, observe=lambda time: time[:, None]):
        self.info_of, self.observe = info_of, observe
        self.time = np.zeros(2)

    def reset(self, seed):
        return self.observe(self.time), {}

    def step(self, actions):
        final = self.time + 1
        ended = final == [3, 100]
        self.time = np.where(ended, 0, final)
        info = self.info_of(self.observe(final)) if ended.any() else {}
        return self.observe(self.time), np.ones(2), ended, np.zeros(2, bool), info


def simulated(envs, **arguments):
    recorder = bf.PathRecorder(envs, **arguments)
    recorder.reset(envs.reset(seed=0)[0])
    for _ in range(6):
        recorder.add(np.zeros(2), *envs.step(np.zeros(2)))
    return recorder.take()[:2]


@pytest.mark.parametrize("mode", ["SameStep", AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_a_simulator_that_declares_no_mode(mode, key):
    for given in (mode, None):
        paths = simulated(Simulator(lambda final: {key: final}), autoreset_mode=given)
        assert [path["observations"].ravel().tolist() for path in paths] == [[0, 1, 2]] * 2
        assert [path["final_observation"].tolist() for path in paths] == [[3]] * 2
    with pytest.raises(ValueError, match='not declared.*autoreset_mode="SameStep"'):
        simulated(Simulator(lambda final: {}))
    with pytest.raises(ValueError, match="autoreset_mode must be one of"):
        bf.PathRecorder(Simulator(dict), autoreset_mode="same")


def test_a_simulator_that_resets_on_the_next_step_must_say_so():
    envs = vector(Counting, AutoresetMode.NEXT_STEP)
    recorder = bf.PathRecorder(SimpleNamespace(num_envs=envs.num_envs))
    recorder.reset(envs.reset()[0])
    with pytest.raises(ValueError, match='not declared. Pass autoreset_mode="NextStep"'):
        run(envs, recorder, 3)

    recorder = bf.PathRecorder(SimpleNamespace(num_envs=envs.num_envs), autoreset_mode="NextStep")
    recorder.reset(envs.reset()[0])
    rewards = run(envs, recorder, 20)
    paths = recorder.take()
    np.testing.assert_array_equal(bf.to_grid(paths, "rewards")[1], rewards > 0)
    for path in paths:
        assert_true_to_the_environment(path)


def test_final_observations_as_a_dict_of_batched_arrays():
    def observe(time):
        return {"time": time, "pair": (-time, time[:, None] * [1, 2])}

    envs = Simulator(lambda final: {"final_obs": final}, observe)
    final = simulated(envs, autoreset_mode="SameStep")[0]["final_observation"]
    np.testing.assert_equal(final, {"time": 3, "pair": (-3, [3, 6])})


def test_info_as_a_list():
    envs = gym.wrappers.vector.DictInfoToList(vector(Counting, AutoresetMode.SAME_STEP))
    recorder = started(envs)
    for _ in range(20):
        recorder.add(actions := np.zeros(8, int), *envs.step(actions))
    paths = recorder.take()
    assert sum(len(path["rewards"]) for path in paths) == 20 * 8
    for path in paths:
        assert_true_to_the_environment(path)


def test_without_a_final_observation_the_last_stands_in():
    with pytest.warns(UserWarning, match="the last observation stands in") as caught:
        paths = simulated(Simulator(lambda final: {}), autoreset_mode="SameStep")
    assert len(caught) == 1
    assert [path["final_observation"].tolist() for path in paths] == [[2], [2]]
