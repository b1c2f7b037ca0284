"""One table of small environments, each run singly and as a vector in every autoreset mode."""

import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from environments import Counting, Lives, Structured, Toy
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import assert_same_state

import baselines_fit as bf
from baselines_fit.algorithms.policy import Policy
from baselines_fit.data.recorder import paths_of
from baselines_fit.envs.collector import Collector, adapted
from baselines_fit.envs.nested import named_leaves
from baselines_fit.envs.wrappers import action_space_of
from baselines_fit.fitting.model import core_of

VECTORS = {
    f"{kind.__name__}-{mode.value}": partial(kind, autoreset_mode=mode)
    for kind in (SyncVectorEnv, AsyncVectorEnv)
    for mode in AutoresetMode
}
EACH_VECTOR = pytest.mark.parametrize("way", VECTORS)
EACH_WAY = pytest.mark.parametrize("way", ["single", *VECTORS])


def maker(way, make, envs=2):
    return make if way == "single" else lambda: VECTORS[way]([make] * envs)


class Overwriting(Counting):
    """Gives the same array at every step, as simulators that avoid copies do."""

    def observe(self):
        self.buffer = getattr(self, "buffer", np.zeros(2, np.float32))
        self.buffer[:] = self.length, self.time
        return self.buffer


class EndingInNaN(Counting):
    def observe(self):
        return super().observe() * (np.nan if self.time == self.length else 1)


class Leaving(Counting):
    """Its terminal observation lies outside its space."""

    observation_space = spaces.Discrete(4)

    def observe(self):
        return self.time


class Labelled(Counting):
    def step(self, action):
        return *super().step(action)[:-1], {"episode": 7}


class Shifting(Counting):
    """Its choices have two parts, of which one choice each is allowed by the time."""

    action_space = spaces.MultiDiscrete([3, 3])
    FORMS = (list, tuple, np.array, np.concatenate, lambda parts: [p.tolist() for p in parts])

    def __init__(self, form=0, place="info"):
        super().__init__(4)
        self.form, self.place = form, place
        if place == "observation":
            mask = spaces.MultiBinary(np.shape(self.mask(0)) if form else 6)
            self.observation_space = spaces.Dict(action_mask=mask, seen=Counting.observation_space)
        if place == "method":
            self.action_masks = self.mask_of_a_running_episode

    def mask(self, time):
        return self.FORMS[self.form]([np.arange(3) == (time + part) % 3 for part in (0, 1)])

    def mask_of_a_running_episode(self):
        return self.mask(range(self.length)[self.time])

    def masked(self, observation, *rest):
        mask = self.mask(self.time)
        if self.place == "attribute":
            self.action_masks = mask
        if self.place == "observation":
            observation = {"action_mask": np.int8(mask), "seen": observation}
        return observation, *rest[:-1], {"action_mask": mask} if self.place == "info" else {}

    def reset(self, **arguments):
        return self.masked(*super().reset(**arguments))

    def step(self, action):
        assert list(action) == [self.time % 3, (self.time + 1) % 3], "a masked action was taken"
        return self.masked(*super().step(action))


def recorded(length):
    return wrappers.RecordEpisodeStatistics(Counting(length))


def scaled(env):
    return wrappers.TransformReward(env, lambda reward: reward / 100)


# Each has the return and the length of all its episodes.
TABLE = {
    "terminating": (partial(Counting, 4), 10, 4),
    "truncated": (partial(Counting, 3), 6, 3),
    "one step": (partial(Counting, 1), 1, 1),
    "structured": (partial(Structured, 3), 6, 3),
    "scaled": (lambda: wrappers.TransformReward(Counting(3), lambda reward: 2 * reward), 12, 3),
    "scaled outside the recorder": (lambda: scaled(recorded(4)), 10, 4),
    "cut outside the recorder": (lambda: wrappers.TimeLimit(recorded(9), 3), 6, 3),
    "cut and scaled": (lambda: wrappers.TimeLimit(scaled(recorded(9)), 3), 6, 3),
    "lives": (lambda: Lives(scaled(recorded(6))), 21, 6),
    "a terminal state outside the space": (partial(Leaving, 4), 10, 4),
    "a recorder with another key": (
        lambda: wrappers.RecordEpisodeStatistics(Labelled(4), stats_key="stats"),
        10,
        4,
    ),
    "a final NaN": (partial(EndingInNaN, 4), 10, 4),
    **{f"a mask in info, form {form}": (partial(Shifting, form), 10, 4) for form in range(5)},
    "a mask's method": (partial(Shifting, 3, "method"), 10, 4),
    "a mask's attribute": (partial(Shifting, 0, "attribute"), 10, 4),
    "a mask in the observation": (partial(Shifting, 3, "observation"), 10, 4),
    "a mask's rows in the observation": (partial(Shifting, 2, "observation"), 10, 4),
}


def collector_of(made, seed=0):
    rng = np.random.default_rng(seed)
    envs = adapted(made, lambda: int(rng.integers(2**31)))
    policy = Policy(envs.env, action_space_of(envs.env), "ppo", masks=envs.has_masks(), seed=0)
    return Collector(envs, policy, rng)


def first_steps(collector, steps=12):
    """The first environment's real steps, from several batches."""
    batches = [collector.collect(10) for _ in range(2 * steps // 5 + 1)]
    names = ("observations", "rewards", "next_observations", "terminated", "truncated", "masks")
    columns = {}
    for batch in batches:
        given = {name: getattr(batch, name) for name in names if getattr(batch, name) is not None}
        for name, array in named_leaves(given, "").items():
            columns.setdefault(name, []).append(array[batch.valid[:, 0], 0])
    episodes = {each[:2] for batch in batches for each in batch.episodes}
    return {name: np.concatenate(parts)[:steps] for name, parts in columns.items()}, episodes


@EACH_VECTOR
@pytest.mark.parametrize("name", TABLE)
def test_a_vector_gives_the_steps_masks_and_episodes_of_a_list(name, way):
    make, total, length = TABLE[name]
    expected, episodes = first_steps(collector_of([make(), make()]))
    assert episodes == {(total, length)}
    assert ("/masks" in expected) == ("mask" in name)
    vector = VECTORS[way]([make] * 2)
    np.testing.assert_equal(first_steps(collector_of([vector])), (expected, episodes))
    vector.close()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["single", *list(VECTORS)[:3], "AsyncVectorEnv-SameStep"])
@pytest.mark.parametrize("name", TABLE)
def test_the_log_and_the_evaluations_have_those_episodes(name, way):
    make, total, length = TABLE[name]
    settings = {"iterations": 2, "steps": 32, "envs": 2, "hidden_sizes": [4], "evaluate_every": 32}
    policy, _, log = bf.train(maker(way, make), seed=0, **settings)
    for row in log:
        assert [row["MinReturn"], row["MaxReturn"], row["AverageLength"]] == [total, total, length]
    assert log[0]["EvalReturn"] == total
    returns, lengths = bf.evaluate(policy, maker(way, make), episodes=3)
    assert (returns.tolist(), lengths.tolist()) == ([total] * 3, [length] * 3)


def test_a_policy_obeys_the_mask_in_its_observation():
    env = Shifting(2, "observation")
    policy = bf.train(lambda: copy.deepcopy(env), iterations=1, steps=16).policy
    assert policy.act(env.reset()[0]).tolist() == [0, 1]
    assert policy.act(env.reset()[0], mask=[[0, 0, 1], [1, 0, 0]]).tolist() == [2, 0]


@pytest.mark.parametrize("way", list(VECTORS)[:3])
def test_returns_are_in_the_units_of_a_recorder_around_the_vector(way):
    envs = VECTORS[way]([partial(Counting, length) for length in (3, 4, 7)])
    envs = wrappers.vector.RecordEpisodeStatistics(envs)
    envs = wrappers.vector.TransformReward(envs, lambda rewards: rewards / 100)
    policy, _, (row,) = bf.train(envs, iterations=1, steps=60)
    assert [row["MinReturn"], row["MaxReturn"]] == [6, 28]
    assert sorted(bf.evaluate(policy, envs, episodes=6).returns) == [6, 6, 10, 10, 28, 28]


class Noisy(gym.vector.VectorWrapper):
    """Gymnasium's own wrappers of a vector's observations refuse same-step autoreset."""

    rng = np.random.default_rng(0)

    def reset(self, **arguments):
        return self.noisy(*self.env.reset(**arguments))

    def step(self, actions):
        return self.noisy(*self.env.step(actions))

    def noisy(self, observations, *rest):
        return observations + self.rng.random(observations.shape, np.float32), *rest


@pytest.mark.parametrize("way", list(VECTORS)[:3])
def test_each_step_leads_to_the_next_under_a_noisy_wrapper(way):
    envs = VECTORS[way]([partial(Counting, length) for length in (3, 4, 7)])
    steps = collector_of([Noisy(envs)]).collect(60)
    goes_on = (steps.valid & ~steps.terminated & ~steps.truncated)[:-1]
    np.testing.assert_equal(steps.next_observations[:-1][goes_on], steps.observations[1:][goes_on])


@pytest.mark.parametrize("way", ["single", *list(VECTORS)[:3]])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_reward_that_is_not_finite_outside_a_recorder_spoils_its_episode(bad, way):
    make = maker(way, lambda: wrappers.TransformReward(recorded(4), lambda r: bad if r == 2 else r))
    with pytest.warns(bf.NonFiniteWarning, match="2 of 2"):
        bf.evaluate(Policy(Counting(), Counting.action_space, "ppo"), make, episodes=2)


def test_an_environment_can_still_be_copied_after_an_evaluation():
    env = recorded(3)
    bf.evaluate(Policy(env, env.action_space, "ppo"), env, episodes=1)
    twin = pickle.loads(pickle.dumps(env))
    twin.step(0)
    twin.reset()
    env.step(0)
    assert (twin.unwrapped.time, env.unwrapped.time) == (0, 1)


class Sampling(Toy):
    """It draws from its own spaces, and from NumPy's global generator."""

    observation_space = spaces.Box(-1, 1, (2,))

    def observe(self):
        self.x = self.observation_space.sample() * np.random.random()
        return np.float32(self.x * self.action_space.sample())


@EACH_WAY
def test_an_environment_that_samples_its_spaces_repeats_itself(way):
    make = maker(way, lambda: wrappers.TimeLimit(Sampling(), 7))
    first, second, other = (bf.train(make, iterations=2, steps=32, seed=s) for s in (0, 0, 1))
    assert_same_state(first.policy, second.policy)
    assert first.log[0]["AverageReturn"] != other.log[0]["AverageReturn"]


@EACH_WAY
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_the_bounds_inside_clip_action_count(algo, way):
    make = maker(way, lambda: wrappers.ClipAction(gym.make("Pendulum-v1", max_episode_steps=5)))
    policy = bf.train(make, algo=algo, iterations=1, steps=16, hidden_sizes=[4]).policy
    assert core_of(policy).settings["action_space"]["high"] == [2.0]
    assert bf.evaluate(policy, make, episodes=1).lengths.tolist() == [5]


@pytest.mark.parametrize("way", ["single", *list(VECTORS)[:3]])
def test_environments_must_be_separate(way):
    env = gym.make("CartPole-v1")
    with pytest.raises(ValueError, match="same environment twice"):
        bf.train(maker(way, lambda: gym.Wrapper(env)), iterations=1)


@EACH_WAY
def test_a_resume_on_another_task_is_refused(way, tmp_path):
    class Another(Counting):
        pass

    def function(kind):
        return lambda: maker(way, kind)()

    settings = {"steps": 16, "envs": 2, "resume": True}
    bf.train(function(Counting), tmp_path, iterations=1, **settings)
    with pytest.raises(ValueError, match="cannot resume with .*Another"):
        bf.train(function(Another), tmp_path, iterations=2, **settings)
    assert len(bf.train(function(Counting), tmp_path, iterations=2, **settings).log) == 1


class SignedSeeds(Counting):
    def reset(self, *, seed=None, options=None):
        np.int32(seed or 0)
        return super().reset(seed=seed)


@pytest.mark.parametrize("way", ["single", "SyncVectorEnv-NextStep"])
def test_seeds_fit_in_32_signed_bits(way):
    make = maker(way, SignedSeeds)
    for seed in range(6):
        policy, _, (row,) = bf.train(make, iterations=1, steps=16, evaluate_every=16, seed=seed)
        assert row["EvalReturn"] == 15
    for seed in (None, 2**31 - 1, 2**40):
        assert bf.evaluate(policy, make, episodes=2, seed=seed).returns.tolist() == [15, 15]


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.parametrize(
    "way", ["single", "SyncVectorEnv-NextStep", "AsyncVectorEnv-NextStep", "outside"]
)
def test_a_normalising_wrapper_is_refused(way, name, tmp_path):
    def around_a_vector():
        return getattr(wrappers.vector, name)(gym.make_vec("Pendulum-v1", 2, "sync"))

    make = maker(way, lambda: getattr(wrappers, name)(gym.make("Pendulum-v1")))
    with pytest.raises(ValueError, match=f"{name}.*leave it out"):
        bf.train(around_a_vector if way == "outside" else make, tmp_path / "run", algo="sac")
    assert not (tmp_path / "run").exists()


def test_a_normalising_wrapper_that_is_frozen_is_a_plain_wrapper():
    def make():
        env = wrappers.NormalizeObservation(Counting())
        env.update_running_mean = False
        return env

    assert bf.train(make, iterations=1, steps=64).log[0]["AverageReturn"] == 15


def test_a_pettingzoo_environment_is_named():
    class Parallel:
        possible_agents = ("left", "right")
        step = close = observation_space = lambda self: None

    for env in (Parallel, Parallel()):
        with pytest.raises(TypeError, match="PettingZoo environment.*wrap it"):
            bf.train(env)


class Context(Counting):
    """Its observation changes only at a reset."""

    def observe(self):
        if self.time == 0:
            self.context = self.np_random.random(2, np.float32)
        return self.context


def test_a_vector_resumes_though_nothing_moves_within_an_episode(tmp_path):
    make = maker("SyncVectorEnv-NextStep", partial(Context, 101))
    bf.train(make, tmp_path, iterations=1, steps=16)
    assert len(bf.train(make, tmp_path, iterations=2, resume=True).log) == 1


@pytest.mark.parametrize("way", ["single", *list(VECTORS)[:3]])
@pytest.mark.parametrize("kind", [Counting, Overwriting, Structured])
@pytest.mark.parametrize("steps", [3, 12, 13, 50])
def test_paths_hold_every_step_once(kind, steps, way):
    if kind is Overwriting and "SameStep" in way:
        pytest.skip("Gymnasium does not copy the final observation before it resets")
    lengths = [3, 4, 7]
    makers = [partial(kind, length) for length in lengths]
    if way != "single":
        steps -= steps % 3
    made = [make() for make in makers] if way == "single" else [VECTORS[way](makers)]
    collector = collector_of(made)

    def length_and_time(observations):
        if kind is Structured:
            return observations["pair"]
        return observations[..., 0], observations[..., 1]

    times = {length: [] for length in lengths}
    for batch in (collector.collect(steps) for _ in range(4)):
        ended = []
        for path in paths_of(batch):
            length, final_time = map(int, length_and_time(path["final_observation"]))
            np.testing.assert_array_equal(length_and_time(path["observations"])[1], path["steps"])
            np.testing.assert_array_equal(path["rewards"], path["steps"] + 1)
            assert final_time == path["steps"][-1] + 1
            assert path["cut"] == (final_time < length)
            assert path["terminated"] == (final_time == length == 4)
            times[length] += path["steps"].tolist()
            if not path["cut"]:
                ended.append((length * (length + 1) / 2, length))
        assert sorted(each[:2] for each in batch.episodes) == sorted(ended)
    for number, length in enumerate(lengths):
        assert times[length] == [step % length for step in range(len(times[length]))]
        if "NextStep" not in way:
            assert len(times[length]) == 4 * len(range(number, steps, 3))


def test_each_environment_gets_the_action_that_the_batch_holds():
    class Echo(gym.Wrapper):
        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, float(action[0]), *rest

    steps = collector_of([Echo(gym.make("Pendulum-v1")) for _ in range(3)]).collect(699)
    np.testing.assert_allclose(steps.rewards, 2 * steps.actions[..., 0].clip(-1, 1), 1e-6)
    assert len(set(steps.rewards[0])) == 3


def test_a_loaded_collector_goes_on_alike():
    first, second = (collector_of([gym.make("CartPole-v1") for _ in range(3)], s) for s in (0, 1))
    first.collect(20)
    first.collect(20)
    second.load_state_dict(first.state_dict())
    np.testing.assert_equal(second.state_dict(), first.state_dict())
    np.testing.assert_equal(second.collect(100), first.collect(100))


class Costly(Counting):
    """It mentions a cost only at the steps that have one, which the last does not."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"cost": 100}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"time": self.time} | ({"cost": 2} if self.time in (1, 3) else {})


@pytest.mark.parametrize("way", ["single", *list(VECTORS)[:3], "AsyncVectorEnv-SameStep"])
@pytest.mark.parametrize("has_lives", [False, True])
def test_a_key_of_info_is_summed_over_each_episode(way, has_lives):
    with_lives = lambda: Lives(wrappers.RecordEpisodeStatistics(Costly(6)))  # noqa: E731
    make = maker(way, with_lives if has_lives else partial(Costly, 6))
    for row in bf.train(make, iterations=2, steps=40, envs=2, log_info=["cost", "time"]).log:
        assert (row["cost_sum"], row["time_sum"], row["time"]) == (4, 21, 6)
