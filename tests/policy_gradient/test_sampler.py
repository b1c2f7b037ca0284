"""The sampler, on environments whose every step is known."""

import gymnasium as gym
import numpy as np
import pytest
from environments import Counting, Structured

import baselines_fit as bf
from baselines_fit.policy_gradient.policy import Policy
from baselines_fit.policy_gradient.sampler import Sampler


def sampler_of(envs):
    sampler = Sampler(envs, np.random.default_rng(0))
    sampler.policy = Policy(envs[0], envs[0].action_space, "ppo", seed=0)
    return sampler


class Overwriting(Counting):
    """Gives the same array at every step, as simulators that avoid copies do."""

    def observe(self):
        self.buffer = getattr(self, "buffer", np.zeros(2, np.float32))
        self.buffer[:] = self.length, self.time
        return self.buffer


@pytest.mark.parametrize("kind", [Counting, Overwriting, Structured])
@pytest.mark.parametrize("steps", [3, 12, 13, 50])
def test_paths_hold_every_step_once(kind, steps):
    lengths = [3, 4, 7]
    sampler = sampler_of([kind(length) for length in lengths])
    batches = [sampler.collect(steps) for _ in range(4)]

    def length_and_time(observations):
        if kind is Structured:
            return observations["pair"]
        return observations[..., 0], observations[..., 1]

    times = {length: [] for length in lengths}
    for paths, episodes in batches:
        assert sum(len(path["rewards"]) for path in paths) == steps
        ended = []
        for path in paths:
            length, final_time = map(int, length_and_time(path["final_observation"]))
            np.testing.assert_array_equal(length_and_time(path["observations"])[1], path["steps"])
            np.testing.assert_array_equal(path["rewards"], path["steps"] + 1)
            assert final_time == path["steps"][-1] + 1
            assert path["cut"] == (final_time < length)
            assert path["terminated"] == (final_time == length == 4)
            times[length] += path["steps"].tolist()
            if not path["cut"]:
                ended.append((length * (length + 1) / 2, length))
        assert sorted(each[:2] for each in episodes) == sorted(ended)
    for number, length in enumerate(lengths):
        own_steps = 4 * len(range(number, steps, 3))
        assert times[length] == [step % length for step in range(own_steps)]


def test_each_environment_gets_the_action_that_its_path_holds():
    class Echo(gym.Wrapper):
        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, float(action[0]), *rest

    paths, _ = sampler_of([Echo(gym.make("Pendulum-v1")) for _ in range(3)]).collect(700)
    for path in paths:
        np.testing.assert_allclose(path["rewards"], 2 * path["actions"][:, 0].clip(-1, 1), 1e-6)
    assert len({path["rewards"][0] for path in paths}) > 1


def test_a_loaded_sampler_goes_on_alike():
    def new():
        return sampler_of([gym.make("CartPole-v1") for _ in range(3)])

    first = new()
    first.collect(20)
    first.collect(20)
    second = new()
    second.load_state_dict(first.state_dict())
    np.testing.assert_equal(second.state_dict(), first.state_dict())
    np.testing.assert_equal(second.collect(100), first.collect(100))


def test_environments_must_be_separate():
    env = gym.make("CartPole-v1")
    with pytest.raises(ValueError, match="same environment twice.*envs=1"):
        bf.train(lambda: gym.Wrapper(env), algo="ppo")
