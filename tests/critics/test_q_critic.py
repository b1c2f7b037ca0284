"""The action-value critic as a model: its arguments, memory, failures, files and groups."""

import pickle
import tracemalloc
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from groups import BOTH_KINDS
from gymnasium import spaces
from helpers import Row, assert_same_state
from trainers import ACTIONS, as_paths, regulated, regulator, regulator_errors

import baselines_fit as bf
from baselines_fit.cli.main import main


def small(**arguments):
    usual = {"discount": 0.9, "hidden_sizes": (32, 32), "replay_ratio": 4, "seed": 0}
    return bf.QCritic(1, ACTIONS, **usual | arguments)


def steady(observations):
    return -0.5 * observations


def trained(updates=3, policy=steady, **arguments):
    critic = small(**arguments)
    for batch in islice(regulated(), updates):
        critic.update(**batch, policy=policy)
    return critic


def a_batch(**changes):
    return next(regulated(seed=7)) | {"policy": steady} | changes


def remembered(critic, column="observations"):
    return critic.state_dict()[f"own.steps.{column}"]


def test_gradients_are_the_slopes_of_the_values():
    box = spaces.Box(np.float32([[0, -5], [1, 2]]), np.float32([[10, 5], [2, 2]]))
    critic = bf.QCritic(3, box, autoreset_mode="Disabled", seed=0)
    rng = np.random.default_rng(0)
    states = rng.normal(size=(257, 3))
    actions = rng.uniform(box.low, box.high, (256, 2, 2))
    ends = np.ones(256, bool)
    rewards = actions.sum(axis=(1, 2))
    critic.update(
        states[:-1],
        actions,
        rewards,
        states[1:],
        ends,
        ~ends,
        policy=lambda x: actions[[0] * len(x)],
    )
    gradients = critic.gradients(states[:-1], actions)
    for step in 1e-3 * np.eye(4).reshape(4, 2, 2):
        above, below = (critic.values(states[:-1], actions + sign * step) for sign in (1, -1))
        errors = (above - below) / 2e-3 - gradients[:, step > 0][:, 0]
        assert np.median(np.abs(errors)) < 0.01  # A few differences cross a ReLU's corner.


def test_any_leading_axes_or_none():
    critic, batch = trained(), a_batch()
    x, a = batch["observations"], batch["actions"]
    assert critic.values(x, a).shape == (64, 2)
    assert critic.gradients(x, a).shape == (64, 2, 1)
    assert critic.values(x[5, 1], a[5, 1]) == pytest.approx(critic.values(x, a)[5, 1])
    assert critic.gradients(x[:0, 0], a[:0, 0]).shape == (0, 1)


def test_a_row_that_is_not_finite_gets_nan_and_a_warning():
    critic = trained()
    for method in (critic.values, critic.gradients):
        with pytest.warns(bf.NonFiniteWarning):
            found = method([[0.0], [np.inf], [0.0]], [[0.0], [0.0], [np.nan]])
        assert np.isnan(found).ravel().tolist() == [False, True, True]


def test_structured_observations_come_back_in_their_form():
    space = spaces.Dict(
        place=spaces.Box(-1, 1, (2, 2)),
        more=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 4])]),
    )
    rows = gym.vector.utils.batch_space(space, 64)
    rows.seed(0)
    before, after, asked = rows.sample(), rows.sample(), []

    def policy(observations):
        asked.append(observations)
        return np.zeros(len(observations["place"]))

    def as_set(batch):
        parts = [batch["place"].reshape(-1, 4), *batch["more"]]
        return set(map(tuple, np.column_stack(parts)))

    critic, ends = bf.QCritic(space, ACTIONS, seed=0), np.ones(64, bool)
    critic.update(before, np.zeros(64), np.arange(64), after, ~ends, ends, policy=policy)
    assert as_set(critic.sample(2000)) == as_set(before)
    assert as_set(asked[0]) <= as_set(after)
    assert rows.contains(critic.sample(64))
    assert critic.values(before, np.zeros(64)).shape == (64,)


@pytest.mark.parametrize("earlier_updates", [0, 3])
def test_an_observation_of_integers_cuts_no_other(earlier_updates):
    critic, asked = trained(earlier_updates, replay_ratio=256), []

    def policy(observations):
        asked.extend(observations[:, 0])
        return steady(observations)

    critic.update([[0]], [[0.0]], [1.0], [[0.25]], [False], [True], policy=policy)
    critic.update([[1]], [[0.0]], [1.0], [[0.25]], [False], [True], policy=policy)
    assert 0.25 in asked
    assert set(critic.sample(1000)[:, 0]) <= set(remembered(critic)[:, 0])


@pytest.mark.slow
def test_tensors_give_what_arrays_do():
    torch = pytest.importorskip("torch")
    batch, first, second = next(regulated()), small(), small()
    first.update(**batch, policy=lambda x: (steady(x), x[:, 0]))
    tensors = {name: torch.tensor(array) for name, array in batch.items()}
    tensors["actions"].requires_grad_()

    def policy(observations):
        x = torch.tensor(observations, requires_grad=True)
        return steady(x), x[:, 0]

    second.update(**tensors, policy=policy)
    assert_same_state(first, second)
    np.testing.assert_array_equal(
        first.gradients(batch["observations"], batch["actions"]),
        second.gradients(tensors["observations"], tensors["actions"]),
    )


def test_paths_give_what_arrays_do():
    batch, first, second = next(regulated()), small(), small()
    first.update(**batch, policy=steady)
    second.fit(as_paths(batch), policy=steady)
    np.testing.assert_array_equal(first.get_param_values(), second.get_param_values())


@pytest.mark.parametrize(
    "change",
    [{"trace_lambda": 0}, {"learning_rate": 1e-4}, {"replay_ratio": 8}, {"memory": 200}],
    ids=str,
)
def test_an_argument_has_its_effect(change):
    assert trained(**change).values([0.1], [0.1]) != trained().values([0.1], [0.1])


def test_the_rate_falls_with_what_remains():
    def move(remaining):
        critic = trained()
        before = critic.state_dict()["params"][:, :64]  # The first layer is never rewritten.
        critic.update(**a_batch(remaining=remaining))
        return np.linalg.norm(critic.state_dict()["params"][:, :64] - before)

    assert move(0.0) < 0.3 * move(1.0)


def test_the_memory_holds_the_latest_valid_steps():
    critic, given = small(memory=300), []
    for batch in islice(regulated(), 5):
        valid = batch["observations"][..., 0] > -0.5
        critic.update(**batch, policy=steady, valid=valid)
        given += batch["observations"][..., 0].T[valid.T].tolist()
    assert remembered(critic)[:, 0].tolist() == given[-300:]
    assert set(critic.sample(10_000)[:, 0]) == set(given[-300:])


def test_memory_is_allocated_as_it_fills():
    trained(1)  # This loads the kernels.
    tracemalloc.start()
    trained(memory=10_000_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6  # All of it would take 420 MB.


@pytest.mark.parametrize(
    ("spec", "actions", "arguments", "message"),
    [
        (4, spaces.MultiBinary(2), {}, "Box of floats.*use PPO"),
        (4, spaces.Box(0, np.inf, (1,)), {}, "finite bounds"),
        (4, {"left": ACTIONS}, {}, "Box of floats"),
        (4, None, {}, "action_space is needed"),
        (spaces.Box(0, 255, (64, 64, 3), np.uint8), ACTIONS, {}, "images.*use PPO"),
        (400, ACTIONS, {"memory": 10**11}, "GiB.*give a smaller memory"),
        (4, ACTIONS, {"trace_lambda": 2}, "trace_lambda"),
        (4, ACTIONS, {"replay_ratio": 0}, "replay_ratio"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(spec, actions, arguments, message):
    with pytest.raises(ValueError, match=message):
        bf.QCritic(spec, actions, **arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.zeros((64, 2, 3))}, r"actions must have shape \(64, 2, 1\)"),
        ({"policy": None}, "policy must be a function"),
        ({"policy": lambda x: x[:5]}, "the policy's actions must have shape"),
        ({"policy": lambda x: (x, np.zeros(3))}, "the policy's bonus must have shape"),
        ({"policy": lambda x: int("the user's own")}, "the user's own"),
        ({"remaining": 2}, "remaining"),
    ],
)
def test_a_call_that_raises_leaves_the_critic_as_it_was(changes, message):
    critic, untouched = trained(memory=300), trained(memory=300)
    with pytest.raises((ValueError, TypeError), match=message):
        critic.update(**a_batch(**changes))
    assert_same_state(critic, untouched, generator=True)


@pytest.mark.parametrize("name", ["observations", "actions", "rewards", "next_observations"])
def test_a_step_that_is_not_finite_is_recorded_and_not_remembered(name, tmp_path, capsys):
    critic = trained(error_file=tmp_path / "errors", logger=(row := Row()))
    batch = a_batch()
    batch[name] = batch[name].copy()
    batch[name][10, 1] = np.nan
    with pytest.warns(bf.NonFiniteWarning, match=f"{name} has nan at step 10 of environment 1"):
        report = critic.update(**batch)
    assert (len(remembered(critic)), row["qf_RolledBack"]) == (4 * 128 - 1, 1)
    assert report.batches > 0
    assert main(["replay", str(report.failures[0].file)]) == 0
    assert "Repeated: 1 of the rows" in capsys.readouterr().out


def test_a_policy_that_gives_nan_is_named():
    critic = trained()
    with pytest.warns(bf.NonFiniteWarning, match="the policy's action is not finite"):
        critic.update(**a_batch(policy=lambda x: np.where(x > 1, np.nan, x)))
    assert np.isfinite(critic.values([1.0], [1.0]))


def test_a_failed_sweep_is_rolled_back_and_its_record_holds_no_memory(tmp_path, capsys):
    critic = trained(40, error_file=tmp_path / "errors")
    before = critic.values([0.1], [0.1])
    with pytest.warns(bf.NonFiniteWarning, match="diverged"):
        report = critic.update(**a_batch(policy=lambda x: (x, 1e306 * x[:, 0])))
    assert report.batches == 0
    assert critic.values([0.1], [0.1]) == before
    assert len(remembered(critic)) == 41 * 128
    with np.load(report.failures[0].file) as record:
        assert len(record["rows"]) <= 2048
        assert not any("own.steps" in name for name in record)
    assert main(["replay", str(report.failures[0].file)]) == 0
    assert "Repeated" in capsys.readouterr().out


def test_raising_on_a_nan_keeps_the_state():
    critic = trained(on_nonfinite="raise")
    with pytest.raises(bf.NonFiniteError):
        critic.update(**a_batch(rewards=np.full((64, 2), np.nan)))
    assert_same_state(critic, trained(on_nonfinite="raise"))


def test_a_later_fit_in_a_row_of_the_log_hides_no_fault(tmp_path):
    with bf.TabularLogger(tmp_path) as log:
        critic = small(logger=log)
        odd = a_batch()
        odd["observations"][5, 0] = 7
        critic.update(**odd)
        for _ in range(2):
            with pytest.warns(bf.NonFiniteWarning):
                critic.update(**a_batch(rewards=np.full((64, 2), np.nan)))
        critic.update(**a_batch())
        log.dump_tabular()
        critic.update(**a_batch())
    rows = bf.read_log(tmp_path)
    assert rows["qf_RolledBack"].tolist() == [2, 0]
    assert rows["qf_InputMaxAbs"].tolist() == [7, np.abs(a_batch()["observations"]).max()]


@pytest.mark.parametrize("way", ["file", "pickle", "state"])
def test_a_copy_goes_on_alike(way, tmp_path):
    critic = trained(5, memory=500)
    if way == "file":
        bf.save(critic, tmp_path / "critic.npz")
        copy = bf.load(tmp_path / "critic.npz")
    elif way == "pickle":
        copy = pickle.loads(pickle.dumps(critic))
    else:
        copy = small(memory=500, seed=1)
        copy.load_state_dict(critic.state_dict())
    for each in (critic, copy):
        each.update(**a_batch())
    assert_same_state(critic, copy, generator=True)


def learn_in_a_group(group):
    """Rank 0 has one environment and rank 1 three. At first rank 0 has no valid step."""
    own = (slice(1), slice(1, None))[group.rank]
    critic = small(group=group, seed=group.rank, replay_ratio=8, hidden_sizes=(64, 64))
    policy = regulator(seed=group.rank)
    for number, batch in enumerate(islice(regulated(32, 4), 60)):
        batch = {name: array[:, own] for name, array in batch.items()}
        valid = np.full(batch["rewards"].shape, number + group.rank > 0)
        critic.update(**batch, policy=policy, valid=valid, remaining=1 - number / 60)
    errors = regulator_errors(critic.values, critic.gradients)
    return errors, len(remembered(critic))


@BOTH_KINDS
def test_ranks_fit_one_critic_from_their_own_memories(launch):
    (errors, first), (same_errors, second) = launch(learn_in_a_group, 2)
    assert errors == same_errors
    assert errors[0] < 0.1
    assert errors[1] < 0.4
    assert (first, second) == (59 * 32, 60 * 96)
