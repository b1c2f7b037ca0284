"""Vector environments in `train` and `evaluate`, in each autoreset mode."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from analysis.test_show import shown
from environments import Counting, Doors, Toy
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import assert_same_state

import baselines_fit as bf
from baselines_fit.fitting.model import core_of
from envs.test_wrappers import Reporting

EACH_MODE = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)


def counting(mode, kind=Counting, lengths=(3, 4, 7)):
    return SyncVectorEnv([partial(kind, length) for length in lengths], autoreset_mode=mode)


@EACH_MODE
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_it_learns(mode, algo):
    envs = SyncVectorEnv([Toy] * 3, autoreset_mode=mode)
    lengths = {"ppo": {"iterations": 6}, "sac": {"iterations": 1, "hidden_sizes": (32, 32)}}
    policy, _, log = bf.train(envs, algo=algo, seed=0, **lengths[algo])
    assert log[0]["TotalSteps"] == {"ppo": 1026, "sac": 1002}[algo]
    assert not envs.closed
    assert bf.evaluate(policy, Toy, seed=0).returns.mean() > -0.2  # Doing nothing has -1.4.


@EACH_MODE
@pytest.mark.parametrize(("sizes", "by"), [(4, "info"), ([3, 4], "info"), (4, "method")])
def test_masks_are_obeyed(mode, sizes, by):
    makers = [partial(Doors, sizes, by), lambda: gym.wrappers.TimeLimit(Doors(sizes, by), 3)]
    envs = SyncVectorEnv(makers, autoreset_mode=mode)
    policy = bf.train(envs, iterations=10, steps=256, seed=0).policy
    assert sorted(bf.evaluate(policy, envs, episodes=4, seed=0).returns) == [3, 3, 5, 5]


@EACH_MODE
def test_info_and_a_recorders_returns_are_logged(mode):
    def make():
        recorded = gym.wrappers.RecordEpisodeStatistics(Reporting(5))
        return gym.wrappers.TransformReward(recorded, lambda reward: reward / 100)

    envs = SyncVectorEnv([make] * 2, autoreset_mode=mode)
    (row,) = bf.train(envs, iterations=1, steps=2 * 8 * 5, log_info=["time"]).log
    assert [row[key] for key in ("AverageReturn", "time", "SuccessRate")] == [15, 5, 0.25]


@pytest.mark.parametrize("workers", [1, 2])
def test_processes_give_what_a_plain_vector_gives_and_resume(workers, tmp_path):
    def make(kind):
        return lambda: kind([partial(Doors, by="method")] * 2)

    settings = {"iterations": 2, "steps": 128, "seed": 0, "workers": workers}
    plain = bf.train(make(SyncVectorEnv), **settings)
    trained = bf.train(make(AsyncVectorEnv), tmp_path, evaluate_every=128, **settings)
    assert_same_state(trained.policy, plain.policy)
    bf.train(make(AsyncVectorEnv), tmp_path, resume=True, iterations=3)
    assert bf.read_log(tmp_path)["EvalReturn"].notna().tolist() == [True] * 3


def test_a_batched_simulator_gets_enough_steps_in_each_environment(tmp_path):
    envs = gym.make_vec("CartPole-v1", 128, vectorization_mode="vector_entry_point")
    policy = bf.train(envs, tmp_path, total_steps=20_000, seed=0).policy
    variant = json.loads((tmp_path / "variant.json").read_text())
    assert [variant[name] for name in ("envs", "steps", "iterations")] == [128, 2048, 10]
    assert bf.evaluate(policy, "CartPole-v1", seed=0).returns.mean() > 150


@EACH_MODE
def test_an_evaluation_does_not_favour_short_episodes(mode):
    policy = bf.train(Counting, iterations=1, steps=16).policy
    returns, lengths = bf.evaluate(policy, counting(mode, lengths=(1, 9)), episodes=5)
    assert (returns.tolist(), lengths.tolist()) == ([1, 1, 1, 45, 45], [1, 1, 1, 9, 9])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"envs": 2}, "the vector has 3"),
        ({"workers": 2}, "pass a function"),
        ({"evaluate_every": 100}, "pass a function"),
        ({"env_kwargs": {"length": 2}}, "env_kwargs needs"),
    ],
)
def test_what_a_given_vector_cannot_do_is_refused(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bf.train(counting(AutoresetMode.NEXT_STEP), tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_step_that_resets_every_environment_is_no_batch(algo):
    envs = gym.make_vec("Pendulum-v1", 8, max_episode_steps=2)
    log = bf.train(envs, algo=algo, steps=8, iterations=6, hidden_sizes=(8,), seed=0).log
    assert [row["NumTrajs"] for row in log] == [0, 8] * 3


class Simulator:
    """Its episodes take three steps, and all succeed. It writes every result into one buffer."""

    num_envs = 4
    single_observation_space = gym.spaces.Box(0, 9, (1,))
    single_action_space = gym.spaces.MultiDiscrete([2, 3])

    def __init__(self, library=np, mode="SameStep"):
        self.library = library
        self.metadata = {"autoreset_mode": mode}
        self.time, self.done = library.zeros((4, 1)), library.zeros((4, 1))
        masks = library.ones((4, 2)), library.ones((4, 3))
        masks[1][:, 0] = 0
        self.info = {"is_success": self.done, "action_mask": masks}
        if mode:
            self.info["final_obs"] = library.ones((4, 1)) * 3

    def reset(self, *, seed):
        self.time *= 0
        if self.library is not np:
            self.library.manual_seed(seed)
        return self.time, self.info

    def step(self, actions):
        assert actions[:, 1].all()
        self.time += 1
        self.done[:] = self.time == 3
        self.time *= 1 - self.done
        rewards = np.ones(4) if self.library is np else self.library.rand(4)
        return self.time, rewards, self.done, 0 * self.done, self.info

    def close(self):
        pass


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_simulator_with_its_own_buffers_and_a_global_generator(library):
    make = partial(Simulator, pytest.importorskip(library))
    plain = bf.train(make, iterations=3, steps=64, seed=0)
    watched = bf.train(make, iterations=3, steps=64, seed=0, evaluate_every=64)
    assert_same_state(watched.policy, plain.policy)
    assert [row["SuccessRate"] for row in plain.log] == [1] * 3
    with pytest.raises(ValueError, match=r"metadata\['autoreset_mode'\]"):
        bf.evaluate(plain.policy, Simulator(mode=None))


def test_short_paths_are_no_cause_for_a_warning(tmp_path, capsys):
    bf.train(gym.make_vec("Pendulum-v1", 64), tmp_path, iterations=4, seed=0)
    assert "Nothing looks amiss" in shown(capsys, tmp_path)


def test_sac_sees_the_bounds_that_clip_action_hides():
    envs = gym.wrappers.vector.ClipAction(gym.make_vec("Pendulum-v1", 2, "sync"))
    critic = bf.train(envs, algo="sac", iterations=1, steps=16, seed=0).baseline
    assert core_of(critic).settings["action_space"] == {"low": [-2.0], "high": [2.0]}
