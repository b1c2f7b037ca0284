"""Images among the parts of an observation, and mappings of tensors."""

import pickle
from collections.abc import Mapping

import gymnasium as gym
import numpy as np
import pytest
from engines import problems
from gymnasium import spaces
from helpers import assert_same_state, onnx_session, update_policy

import baselines_fit as bf
from baselines_fit.algorithms.policy import Policy
from baselines_fit.fitting.model import core_of
from baselines_fit.networks.towers import tower_for
from critics.test_images import SIDE, Quarters

SPACE = spaces.Dict(
    a=spaces.Box(-9, 9, (3,)),
    b=spaces.Box(0, 255, (13, 12, 2), np.uint8),
    c=spaces.Discrete(3),
    d=spaces.Box(0, 1, (16, 17)),
)


def observations_of(space, *leading):
    space.seed(0)
    batch = [space.sample() for _ in range(np.prod(leading))]
    return {k: np.reshape([o[k] for o in batch], leading + space[k].shape) for k in space}


@pytest.mark.parametrize("hidden", [(), (7, 5)])
def test_the_passes_are_the_graphs(hidden):
    def tower(outputs):
        return tower_for([[3], [13, 12, 2], [2], [1], [16, 17]], hidden, outputs)

    problems.compare_passes(problems.problem(tower, 590, 3, "vector", 70, "float32"))


class Turned(Quarters):
    """The right action is the dot's quarter plus a number that is given beside the image."""

    observation_space = spaces.Dict(image=Quarters.observation_space, turn=spaces.Discrete(2))

    def observe(self):
        image, turn = super().observe(), int(self.np_random.integers(2))
        self.quarter = (self.quarter + turn) % 4
        return {"image": image, "turn": turn}


@pytest.mark.slow
def test_ppo_learns_from_an_image_and_a_number(tmp_path):
    """A policy that misses either part gets 5 at most. Eight seeds give 9.4 to 9.9."""
    policy, critic, _ = bf.train(Turned, tmp_path, iterations=60, steps=1024, seed=0)
    assert bf.evaluate(policy, Turned, episodes=50, seed=0).returns.mean() > 9
    for model in (policy, critic):
        (image, _), _ = core_of(model).learner.network.branches
        assert image == slice(0, SIDE**2)
    assert_same_state(bf.load(tmp_path), policy)
    assert_same_state(bf.load(tmp_path / "model.npz"), critic)


def test_trpo_keeps_its_trust_region():
    (row,) = bf.train(Turned, algo="trpo", iterations=1, steps=256, seed=0).log
    assert 0 < row["policy_MeanKL"] <= 0.05


def test_onnx_gives_the_same_actions(tmp_path):
    policy = Policy(SPACE, spaces.Box(-1, 1, (2,)), "ppo", seed=0)
    given, zeros = observations_of(SPACE, 20), np.zeros(20)
    path = {
        "actions": np.zeros((20, 2)),
        "returns": zeros,
        "advantages": zeros,
        "valid": zeros == 0,
    }
    update_policy(policy, {**path, "observations": given}, remaining=0)
    actions = policy.act(given)
    bf.export(policy, tmp_path / "p.onnx")
    inputs = {f"observations/{k}": a if k == "c" else np.float32(a) for k, a in given.items()}
    (exported,) = onnx_session(tmp_path / "p.onnx").run(None, inputs)
    np.testing.assert_allclose(exported, actions, atol=1e-3 * actions.std())
    given["b"] = np.where(np.arange(2) == 1, np.nan, given["b"])
    with pytest.raises(ValueError, match="must be finite"):
        policy.act(given)


def test_a_stored_critic_keeps_its_plain_network(tmp_path, monkeypatch):
    given, ends = observations_of(SPACE, 30), np.ones(30, bool)
    steps = given, np.arange(30.0), given, ends, ~ends
    with monkeypatch.context() as patch:
        patch.setattr("baselines_fit.networks.towers.is_image", lambda shape: False)
        stored = bf.Critic(SPACE, seed=0)
    stored.update(*steps)
    bf.save(stored, tmp_path / "stored.npz")
    by_state = bf.Critic(SPACE)
    assert core_of(by_state).learner.network.branches
    by_state.load_state_dict(stored.state_dict())
    opened = [by_state, bf.load(tmp_path / "stored.npz"), pickle.loads(pickle.dumps(stored))]
    for critic in (stored, *opened):
        critic.update(*steps)
        assert_same_state(critic, stored)


class Batched(Mapping):
    """As in a TensorDict, its length and its iteration are those of its first axis."""

    def __init__(self, parts):
        self.parts = parts

    def keys(self):
        return self.parts.keys()

    def items(self):
        return self.parts.items()

    def __getitem__(self, key):
        return self.parts[key]

    def __len__(self):
        return len(next(iter(self.parts.values())))

    def __iter__(self):
        return (Batched({k: a[row] for k, a in self.items()}) for row in range(len(self)))


def tensor_dict(parts):
    tensordict = pytest.importorskip("tensordict")
    return tensordict.TensorDict(parts, batch_size=[16, 4])


@pytest.mark.parametrize("kind", [Batched, pytest.param(tensor_dict, marks=pytest.mark.slow)])
def test_any_mapping_gives_what_a_dict_gives(kind):
    space = spaces.Dict(a=SPACE["a"], c=SPACE["c"])
    given, ends = observations_of(space, 16, 4), np.ones((16, 4), bool)
    rewards, actions = given["a"][..., 0], given["a"][..., 1:] / 9
    results = []
    for form in (dict, kind):
        own = form(given)
        critic = bf.Critic(space, seed=0)
        asking = {"actions": form({"u": actions}), "log_prob": lambda o, a: -(a["u"][:, 0] ** 2)}
        critic.update(own, rewards, own, ends, ~ends, **asking)
        q = bf.QCritic(space, gym.spaces.Box(-1, 1, (2,)), hidden_sizes=(8,), seed=0)
        q.update(own, actions, rewards, own, ends, ~ends, policy=lambda o: o["a"][:, 1:] / 9)
        results.append([critic.values(own), q.values(own, actions), q.gradients(own, actions)])
    np.testing.assert_equal(*results)
