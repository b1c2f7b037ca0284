"""Actions that have parts, and a Box of integers."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import assert_same_state, onnx_session

import baselines_fit as bf
from baselines_fit.envs.nested import named_leaves
from baselines_fit.networks.categorical import Categorical
from baselines_fit.networks.gaussian import Gaussian
from baselines_fit.networks.mixed import Mixed

POWER, COUNT = spaces.Box(0, 10, (1,)), spaces.Box(0, 6, (1,), int)
GEAR = spaces.Discrete(3, start=1)
# Each has the space, and how its parts are found.
KINDS = {
    "dict": (spaces.Dict(power=POWER, gear=GEAR), dict),
    "tuple": (spaces.Tuple([GEAR, POWER]), lambda a: {"gear": a[0], "power": a[1]}),
    "nested": (
        spaces.Dict(a=spaces.Tuple([COUNT, GEAR]), b=POWER),
        lambda a: {"count": a["a"][0], "gear": a["a"][1], "power": a["b"]},
    ),
    "choices": (spaces.Dict(gear=GEAR), dict),
    "numbers": (spaces.Tuple([POWER]), lambda a: {"power": a[0]}),
    "integers": (COUNT, lambda a: {"count": a}),
}


class Machine(gym.Env):
    """Shows -1, 0 or 1. The best gear is 2 more, the power 5 + 3 times that, and the count 3 - it.

    With ``mask``, a function of the gears' flags, gear 3 is not allowed.
    """

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, kind="dict", mask=None):
        self.action_space, self.parts = KINDS[kind]
        self.info = {"action_mask": mask(np.int8([1, 1, 0]))} if mask else {}

    def show(self):
        self.x = int(self.np_random.integers(-1, 2))
        return np.float32([self.x])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), self.info

    def step(self, action):
        assert self.action_space.contains(action)
        parts = self.parts(action)
        assert not self.info or parts["gear"] != 3
        best = {"gear": 2 + self.x, "power": 5 + 3 * self.x, "count": 3 - self.x}
        cost = sum(np.square(part - best[name]).sum() for name, part in parts.items())
        self.time += 1
        return self.show(), -float(cost), False, self.time == 7, self.info


def assert_exported(policy, file, **mask):
    bf.export(policy, file)
    session, observations = onnx_session(file), np.float32([[-1], [0], [0.3], [1]])
    names = [output.name for output in session.get_outputs()]
    results = session.run(None, {"observations": observations, **mask})
    outputs = dict(zip(names, results, strict=True))
    acted = named_leaves(policy.act(observations, **mask), "actions")
    assert outputs.keys() == acted.keys()
    for name, actions in acted.items():
        np.testing.assert_allclose(outputs[name], actions, atol=1e-5, strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_ppo_finds_the_known_optimum_and_exports_it(kind, tmp_path):
    bf.train(
        partial(Machine, kind),
        tmp_path,
        iterations=24,
        steps=512,
        learning_rate=3e-3,
        discount=0,
        seed=0,
    )
    policy = bf.load(tmp_path)
    for x in (-1, 0, 1):
        best = {"gear": 2 + x, "power": 5 + 3 * x, "count": 3 - x}
        for name, part in KINDS[kind][1](policy.act([x])).items():
            assert part == pytest.approx(best[name], abs=0.3)
    assert bf.evaluate(policy, Machine(kind), seed=0).returns.mean() > -7 * 0.3
    assert_exported(policy, tmp_path / "policy.onnx")


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(
    ("kind", "mask"),
    [
        ("dict", np.array),
        ("dict", lambda flags: {"gear": flags}),
        ("dict", lambda flags: {"gear": flags, "power": None}),
        ("tuple", lambda flags: (flags, None)),
        ("nested", lambda flags: {"a": (None, flags)}),
    ],
)
def test_a_mask_is_flat_or_nested_as_the_action_is(kind, mask, mode, tmp_path):
    single = partial(Machine, kind, mask)
    make = single if mode is None else partial(SyncVectorEnv, [single] * 2, autoreset_mode=mode)
    policy = bf.train(make, iterations=3, steps=64, seed=0).policy
    assert policy.takes_masks
    assert len(bf.evaluate(policy, make, sample=True).returns) == 10
    assert KINDS[kind][1](policy.act([1], mask=mask(np.int8([0, 0, 1]))))["gear"] == 3
    assert_exported(policy, tmp_path / "policy.onnx", mask=np.eye(3, dtype=bool)[[0, 1, 2, 0]])


def test_a_vectors_members_may_mask_different_parts():
    masks = [lambda flags: {"gear": flags}, lambda flags: {"power": None}]
    envs = SyncVectorEnv([partial(Machine, "dict", mask) for mask in masks])
    envs.envs[1].parts = lambda action: {**action, "gear": 1}  # It may take any gear.
    assert bf.train(envs, iterations=1, steps=64).policy.takes_masks


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_resumes_to_the_bit(workers, tmp_path):
    make = partial(Machine, "nested", np.array)
    settings = {"iterations": 4, "steps": 100, "workers": workers, "seed": 0}
    whole = bf.train(make, **settings).policy
    bf.train(make, tmp_path, callback=lambda row, _: row["Iteration"] == 1, **settings)
    assert_same_state(bf.train(make, tmp_path, resume=True).policy, whole)


@pytest.mark.parametrize(
    ("kind", "algo"), [("dict", "sac"), ("integers", "sac"), ("numbers", "sac"), ("dict", "trpo")]
)
def test_other_algorithms_point_to_ppo(kind, algo):
    with pytest.raises(ValueError, match="use PPO"):
        bf.train(partial(Machine, kind), algo=algo)


def test_the_gradients_of_a_mixed_distribution_are_its_slopes():
    rng, mixed = np.random.default_rng(0), Mixed(Gaussian(2), Categorical((3, 2)))
    outputs, old, direction = rng.normal(size=(3, 5, 14))
    values = mixed.sample(old, rng)

    def slope(function):
        return (function(outputs + 1e-6 * direction) - function(outputs - 1e-6 * direction)) / 2e-6

    for function, gradient in [
        (lambda o: mixed.log_prob(o, values), mixed.log_prob_and_gradient(outputs, values)[1]),
        (mixed.entropy, mixed.entropy_gradient(outputs)),
        (partial(mixed.kl, old), mixed.kl_gradient(old, outputs)),
    ]:
        np.testing.assert_allclose((gradient * direction).sum(axis=1), slope(function), 1e-5)
    curvature = slope(partial(mixed.kl_gradient, outputs))
    np.testing.assert_allclose(mixed.fisher_product(outputs, direction), curvature, atol=1e-5)
