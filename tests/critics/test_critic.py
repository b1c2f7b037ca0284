"""The critic's arguments, memory, failures, saving and groups."""

import copy
import warnings
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from groups import BOTH_KINDS
from gymnasium import spaces
from helpers import ROOT, Row, assert_same_state
from storage.test_saving import WAYS
from trainers import arrays, as_paths, constant, drifting, drifting_error, remembered

import baselines_fit as bf
from baselines_fit.cli.main import main


def trained(updates=2, steps=128, **arguments):
    critic = bf.Critic(1, autoreset_mode="Disabled", seed=0, **arguments)
    batches = map(remembered, drifting(steps))
    for batch in islice(batches, updates):
        critic.update(**batch)
    return critic, batches


def test_the_advantages_are_gae_from_the_values_before_the_fit():
    rng = np.random.default_rng(0)
    observations, following = rng.normal(size=(2, 50, 6, 3))
    rewards = rng.normal(size=(50, 6))
    terminated, truncated = rng.random((2, 50, 6)) < 0.1
    goes_on = ~(terminated | truncated)[:-1]
    following[:-1][goes_on] = observations[1:][goes_on]
    critic = bf.Critic(3, discount=0.9, gae_lambda=0.7, seed=0)
    critic.update(observations, rewards, following, terminated, truncated)
    values = [critic.values(observations), critic.values(following)]
    found = critic.update(observations, rewards, following, terminated, truncated)
    assert values[0].std() > 0.05
    expected = bf.gae(rewards, *values, terminated, truncated, 0.9, 0.7)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("grid", [(40,), (40, 1), (1, 40), (8, 5)])
def test_the_callers_arrays_are_not_written_to(grid):
    given = np.random.default_rng(0).normal(size=(2, *grid, 3))
    before = given.copy()
    terminated = np.arange(40).reshape(grid) % 7 == 0
    bf.Critic(3).update(given[0], np.ones(grid), given[1], terminated, ~terminated)
    np.testing.assert_array_equal(given, before)


@pytest.mark.parametrize("heads", [1, 2])
def test_paths_give_what_arrays_give(heads):
    arguments = {"heads": heads, "discount": [0.9, 0.5][:heads], "gae_lambda": 0.8, "seed": 0}
    by_arrays, by_paths = bf.Critic(1, **arguments), bf.Critic(1, **arguments)
    for batch in map(remembered, islice(drifting(), 3)):
        if heads == 2:
            batch["rewards"] = batch["rewards"][..., None] * [1, -3]
        advantages = by_arrays.update(**batch)
        paths = as_paths(batch)
        by_paths.fit(paths, log_prob=batch["log_prob"])
        bf.add_advantages(paths, by_paths)
    np.testing.assert_array_equal(by_arrays.get_param_values(), by_paths.get_param_values())
    np.testing.assert_allclose(np.stack([p["advantages"] for p in paths], 1), advantages, atol=1e-4)
    np.testing.assert_array_equal(
        by_paths.predict(paths[0]), by_paths.values(paths[0]["observations"])
    )
    with pytest.raises(ValueError, match="discount is 0.99, but the critic's values are for"):
        bf.add_advantages(paths, by_paths, 0.99)


def test_one_environment_needs_no_axis():
    batch = next(drifting(300, 1))
    single = bf.Critic(1, seed=0).update(**{key: array[:, 0] for key, array in batch.items()})
    np.testing.assert_array_equal(single, bf.Critic(1, seed=0).update(**batch)[:, 0])


def test_rows_that_are_not_valid_take_no_part():
    results = []
    for filler in (np.nan, 1e9):
        batch = copy.deepcopy(remembered(next(drifting())))
        valid = np.random.default_rng(0).random((128, 8)) > 0.1
        for key in ("observations", "rewards", "next_observations", "actions"):
            batch[key] = batch[key].copy()
            batch[key][~valid] = filler
        critic = bf.Critic(1, seed=0)
        advantages = critic.update(**batch, valid=valid)
        state = {k: a for k, a in critic.state_dict().items() if not k.startswith("own.carry.")}
        results.append((advantages, state))
    np.testing.assert_equal(*results)
    np.testing.assert_array_equal(results[0][0] != 0, valid)
    assert not critic.update(**batch, valid=valid & False).any()


@pytest.mark.parametrize("key", ["observations", "rewards", "next_observations", "actions"])
def test_a_nan_costs_the_rows_that_it_reaches(key, tmp_path, capsys):
    log = Row()
    critic, batches = trained(error_file=tmp_path / "e.jsonl", logger=log)
    batch = next(batches)
    batch["truncated"][3, 2] = True
    batch[key] = batch[key].copy()
    batch[key][7, 2] = np.nan
    with pytest.warns(bf.NonFiniteWarning, match=f"{key} has nan at step 7 of environment 2"):
        advantages = critic.update(**batch)
    first = 7 if key == "observations" else 4  # Step 6 did not lead to that NaN.
    assert np.argwhere(advantages == 0).tolist() == [[step, 2] for step in range(first, 8)]
    assert log["vf_RolledBack"] == 1
    assert log["vf_LossAfter"] < log["vf_LossBefore"]
    assert all(np.isfinite(array).all() for array in critic.state_dict().values())
    assert isinstance(bf.load(tmp_path / "e-0001.npz"), bf.Critic)
    assert main(["replay", str(tmp_path / "e-0001.npz")]) == 0
    assert "came with the data" in capsys.readouterr().out


def test_what_follows_a_termination_may_be_anything():
    batch = next(drifting())
    batch["terminated"][5] = True
    expected = trained(0)[0].update(**batch)
    batch["next_observations"] = batch["next_observations"].copy()
    batch["next_observations"][5] = np.nan
    np.testing.assert_array_equal(trained(0)[0].update(**batch), expected)


@pytest.mark.parametrize("mode", ["rollback", "raise"])
def test_the_stricter_modes_leave_the_critic_as_it_was(mode):
    critic, batches = trained(on_nonfinite=mode)
    before, batch = critic.state_dict(), next(batches)
    batch["rewards"][0, 0] = np.inf
    noticed = pytest.raises(bf.NonFiniteError) if mode == "raise" else pytest.warns(RuntimeWarning)
    with noticed:
        critic.update(**batch)
    assert_same_state(critic, before)


def test_an_overflow_is_rolled_back_and_does_not_fail_later_fits(tmp_path, capsys):
    critic = bf.Critic(3, seed=0, error_file=tmp_path / "e.jsonl")
    batches = constant(16, 8)
    critic.update(**{**next(batches), "rewards": np.zeros((16, 8))})
    critic.update(**{**next(batches), "rewards": np.full((16, 8), 1e200)})  # It is only gathered.
    before = critic.get_param_values()
    with pytest.warns(bf.NonFiniteWarning, match="the step diverged"):
        critic.update(**next(batches))
    np.testing.assert_array_equal(critic.get_param_values(), before)
    assert main(["replay", str(tmp_path / "e-0001.npz")]) == 0
    assert "Repeated: the data was finite" in capsys.readouterr().out
    for batch in islice(batches, 2):
        critic.update(**batch)
    assert critic.values(np.zeros(3)) > 1


def failing(observations, actions):
    raise KeyError("the user's own")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros((128, 8, 2))}, "^observations must have shape"),
        ({"observations": np.zeros((8, 128, 1))}, r"^observations must begin with .*\(128, 8\)"),
        ({"next_observations": np.zeros((127, 8, 1))}, "^next_observations must begin"),
        ({"rewards": np.zeros((128, 8, 1))}, "^rewards must have the axes"),
        ({"rewards": np.zeros((128, 7))}, "with which rewards begins"),
        ({"terminated": np.zeros(128)}, "^terminated must have the shape"),
        ({"truncated": None}, "^truncated must hold real numbers"),
        ({"valid": np.ones((128, 1))}, "^valid must have the shape"),
        ({"actions": None}, "^log_prob needs actions"),
        ({"actions": np.zeros(1024)}, "^actions must begin"),
        ({"actions": np.zeros((128, 8, 2))}, "^actions must keep the form"),
        ({"log_prob": np.zeros((128, 8))}, "^log_prob must be a function"),
        ({"log_prob": lambda o, a: 0.0}, "^log_prob must return one number for each"),
        ({"log_prob": lambda o, a: np.zeros((len(a), 2))}, "^log_prob must return one number"),
        ({"log_prob": lambda o, a: None}, "of log_prob must hold real numbers"),
        ({"log_prob": lambda o, a: a * np.nan}, "^log_prob returned nan"),
        ({"log_prob": lambda o, a: a - np.inf}, "^log_prob returned -inf"),
        ({"log_prob": failing}, "the user's own"),
    ],
)
def test_a_wrong_argument_is_named_and_changes_nothing(change, message):
    critic, batches = trained()
    before = critic.state_dict()
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        critic.update(**{**next(batches), **change})
    assert_same_state(critic, before, generator=True)


def test_wrong_paths_and_settings_are_named():
    batch = remembered(next(drifting()))
    paths = as_paths(batch)
    del paths[1]["actions"]
    with pytest.raises(ValueError, match=r"paths\[1\] has no 'actions'"):
        bf.Critic(1).fit(paths, log_prob=batch["log_prob"])
    with pytest.raises(ValueError, match=r"paths\[0\]\['rewards'\] must have shape \(steps, 2\)"):
        bf.Critic(1, heads=2).fit(paths)
    with pytest.raises(ValueError, match="no rows"):
        bf.Critic(1).fit([])
    with pytest.raises(ValueError, match="one for each of the 3 heads"):
        bf.Critic(1, heads=3, discount=[0.9, 0.9])
    with pytest.raises(ValueError, match="gae_lambda must be"):
        bf.Critic(1, gae_lambda=2)


IMAGE = spaces.Box(0, 255, (3, 2, 1), np.uint8)


@pytest.mark.parametrize(
    "space",
    [
        IMAGE,
        spaces.Box(-1, 1, ()),
        spaces.Discrete(4, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        spaces.MultiDiscrete([3]),
        spaces.MultiBinary(3),
        spaces.Tuple([spaces.Discrete(5), spaces.Discrete(2)]),
        spaces.Dict({7: IMAGE, 3: spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))])}),
    ],
    ids=lambda space: type(space).__name__,
)
def test_any_space_reaches_the_network_and_log_prob(space, tmp_path):
    def grid(steps):
        batched = gym.vector.utils.batch_space(space, 4)
        out = gym.vector.utils.create_empty_array(batched, len(steps))
        return gym.vector.utils.concatenate(batched, steps, out)

    def log_prob(observations, actions):
        rows = gym.vector.utils.iterate(
            gym.vector.utils.batch_space(space, len(actions)), observations
        )
        for row, action in zip(rows, actions, strict=True):
            assert space.contains(np.asarray(row) if isinstance(space, spaces.Box) else row)
            assert spaces.flatten(space, row)[0] == action
        return np.zeros(len(actions))

    batched = gym.vector.utils.batch_space(space, 4)
    batched.seed(0)
    steps = [batched.sample() for _ in range(65)]
    samples = [list(gym.vector.utils.iterate(batched, step)) for step in steps]
    flat = np.array([[spaces.flatten(space, one) for one in step] for step in samples], float)
    first = flat[:-1, :, 0]
    flags = np.zeros((64, 4))
    critic = bf.Critic(space, discount=0, seed=0)
    for _ in range(8):
        # A list of steps serves as well as stacked arrays.
        critic.update(
            steps[:-1], first, grid(steps[1:]), flags, flags, actions=first, log_prob=log_prob
        )
        bf.save(critic, tmp_path / "critic.npz")
        critic = bf.load(tmp_path / "critic.npz")
    values = critic.values(grid(steps))
    assert bf.explained_variance(predicted=values[:-1], actual=first) > 0.95
    np.testing.assert_array_equal(critic.predict({"observations": flat[:, 0]}), values[:, 0])
    assert critic.values(samples[3][1]).shape == ()
    assert critic.values(samples[3][1]) == pytest.approx(values[3, 1], abs=1e-4)


@WAYS
@pytest.mark.parametrize("steps", [128, 5], ids=["remembering", "gathering"])
def test_a_duplicate_goes_on_with_the_same_bits(duplicate, steps, tmp_path):
    critic, batches = trained(4, steps)
    twin = duplicate(critic, tmp_path)
    for batch in islice(batches, 8):
        np.testing.assert_array_equal(twin.update(**batch), critic.update(**batch))
    assert_same_state(critic, twin, generator=True)


def test_a_damaged_memory_is_refused():
    critic, _ = trained()
    state = critic.state_dict()
    remembered_names = [name for name, a in state.items() if name.startswith("own.") and a.ndim]
    remembered_names.remove("own.carry.unfinished")  # Any number of episodes may be.
    remembered_names.remove("own.latest")  # So may any number of environments.
    assert remembered_names
    for name in remembered_names:
        with pytest.raises(ValueError, match=r"state\['own\."):
            critic.load_state_dict({**state, name: state[name][1:]})
    assert_same_state(critic, state)


def test_the_memory_is_bounded_and_is_a_copy():
    def size(critic):
        return sum(array.nbytes for array in critic.state_dict().values())

    critic, batches = trained(9)
    full = size(critic)
    for batch in islice(batches, 5):
        critic.update(**batch)
    before = critic.state_dict()
    for key in ("observations", "rewards", "actions"):
        batch[key][:] = 0
    assert_same_state(critic, before)
    assert size(critic) == full
    assert critic.fit(as_paths(batch), log_prob=batch["log_prob"]).rows == 8192 + 1024
    assert critic.fit(as_paths(batch)).rows == 1024

    wide = bf.Critic(2**16, hidden_sizes=(), seed=0)
    batch = remembered(arrays(np.zeros((81, 1, 2**16), np.uint8), np.ones((80, 1))))
    wide.update(**batch)
    assert len(wide.state_dict()["own.steps.rewards"]) == 64


@pytest.mark.parametrize("steps", [128, 5], ids=["fitted", "gathered"])
def test_a_call_without_log_prob_leaves_the_memory(steps):
    critic, batches = trained(3)
    critic.update(**next(drifting(steps, seed=1)))
    batch = next(batches)
    rows = critic.fit(as_paths(batch), log_prob=batch["log_prob"]).rows
    assert rows == 4 * 1024 + (40 if steps == 5 else 0)
    assert len(critic.state_dict()["own.steps.rewards"]) == 4 * 1024


def test_actions_with_other_parts_begin_a_new_memory():
    critic, batches = trained(3)
    batch = next(batches)
    masked = {"actions": {"taken": batch["actions"], "mask": batch["actions"]}}
    critic.update(**{**batch, **masked, "log_prob": lambda o, a: a["taken"]})
    assert len(critic.state_dict()["own.steps.rewards"]) == 1024


def test_gathered_steps_with_other_parts_are_fitted_and_not_remembered():
    critic, batches = trained(1, 5)
    for parts in ({"taken": 1, "mask": 1}, {"taken": 2}):
        batch = next(batches)
        actions = {name: np.zeros((5, 8, width)) for name, width in parts.items()}
        critic.update(**{**batch, "actions": actions, "log_prob": lambda o, a: a["taken"][:, 0]})
    paths = as_paths(remembered(next(drifting())))
    assert critic.fit(paths, log_prob=lambda o, a: a).rows == 40 + 80 + 1024
    assert len(critic.state_dict()["own.steps.rewards"]) == 40 + 1024


def test_a_wrapper_that_forwards_to_a_critic_gets_its_advantages():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(critic, name)

    critic, batches = trained(discount=0.5)
    direct = as_paths(next(batches))
    wrapped = copy.deepcopy(direct)
    critic.fit(direct)
    bf.add_advantages(direct, critic)
    bf.add_advantages(wrapped, Wrapper())
    np.testing.assert_equal(wrapped, direct)


def test_small_batches_are_gathered():
    critic = bf.Critic(1, seed=0)
    rows = [critic.fit(as_paths(batch)).rows for batch in islice(drifting(10, 8), 6)]
    assert rows == [80, 0, 0, 0, 320, 0]

    asked, log = [], Row()
    critic, _ = trained(9, logger=log)
    small = share_of(next(drifting()), slice(1))
    critic.update(**{**small, "log_prob": lambda o, a: asked.append(len(a)) or np.zeros(len(a))})
    assert asked == [128]
    assert log["vf_LossAfter"] < log["vf_LossBefore"]


def test_what_takes_no_part_need_not_be_in_the_space():
    space = spaces.Dict(cell=spaces.Discrete(2))
    cells = np.array([[0, 1], [1, 1], [-1, 0]], np.float32)
    following = np.array([[1, 1], [-1, 0], [-1, 1]])
    critic = bf.Critic(space, seed=0)
    advantages = critic.update(
        {"cell": cells, "mission": "go"},
        np.ones((3, 2)),
        {"cell": following},
        terminated=following < 0,
        truncated=np.zeros((3, 2)),
        valid=cells >= 0,
    )
    np.testing.assert_array_equal(advantages != 0, cells >= 0)
    assert critic.values({"cell": cells[0]}).shape == (2,)


def test_the_log_and_the_flat_parameters():
    log, others = Row(), Row()
    critic, batches = trained(name="cost", logger=log, gae_lambda=0.5, hidden_sizes=(5,))
    paths = as_paths(next(batches))
    baseline = bf.ValueBaseline(1, name="cost", logger=others)
    for _ in range(2):
        bf.add_advantages(paths, baseline)
        baseline.fit(paths)

    bf.add_advantages(paths, critic, lambda_returns=True)
    joined = {k: np.concatenate([p[k] for p in paths]) for k in ("values", "returns", "rewards")}
    critic.fit(paths)
    assert log.keys() == others.keys()
    expected = {
        "cost_ExplainedVariance": 1
        - np.var(joined["returns"] - joined["values"]) / np.var(joined["returns"]),
        "cost_TargetMean": joined["returns"].mean(),
        "cost_ValueMaxAbs": np.abs(joined["values"]).max(),
        "cost_ValueBound": 100 * np.abs(joined["rewards"]).max(),
    }
    assert {key: log[key] for key in expected} == pytest.approx(expected, rel=1e-5)

    other = bf.Critic(1, hidden_sizes=(5,))
    other.set_param_values(critic.get_param_values())
    np.testing.assert_array_equal(other.predict(paths[0]), critic.predict(paths[0]))


def test_the_commands_fit_and_predict(tmp_path, capsys):
    example = str(ROOT / "examples" / "cartpole.npz")
    flags = ["--baseline", "critic", "--discount", "0.5"]
    assert main(["fit", example, "--out", str(tmp_path), *flags]) == 0
    path = bf.read_rollouts(example)[-1][0]
    assert np.median(bf.load(tmp_path / "model.npz").predict(path)) == pytest.approx(2, abs=0.1)
    bf.save(bf.Critic(4, heads=2), tmp_path / "two.npz")
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "two.npz"), example]) == 0
    assert capsys.readouterr().out.startswith("iteration,episode,step,value0,value1\n0,0,0,0.0,0.0")


def share_of(batch, columns):
    return remembered({key: array[:, columns] for key, array in batch.items()})


def learn_in_a_group(group, folder):
    """Rank 0 has three environments and rank 1 five."""
    own = slice(None) if group is None else (slice(3), slice(3, None))[group.rank]
    critic = bf.Critic(1, seed=group.rank if group else 0, group=group)
    errors = []
    batches = drifting()
    for batch in islice(batches, 50):
        critic.update(**share_of(batch, own))
        errors.append(drifting_error(critic.values))
    if group is None:
        return np.mean(errors[30:])
    state = critic.state_dict()

    batch = share_of(next(batches), own)
    odd = {"log_prob": lambda observations, actions: 0} if group.rank else {}
    with pytest.raises(ValueError, match="log_prob must return"):
        critic.update(**{**batch, **odd})
    assert_same_state(critic, state)
    batch["rewards"][0, 0] = (0, np.nan)[group.rank]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        critic.update(**batch)
    assert "on rank 1, rewards has nan at step 0 of environment 0" in str(caught[0].message)

    # A rank whose arrays have no environments still trains on its memory.
    asked, empty = [], share_of(next(batches), slice(0 if group.rank else 3))
    critic.update(**{**empty, "log_prob": lambda o, a: asked.append(len(a)) or np.zeros(len(a))})
    assert asked[-1] == 4096

    # Rank 1 now has no paths, and a shorter memory that must not be filled in from rank 0's.
    critic.fit(
        [] if group.rank else as_paths(share_of(next(batches), own)), log_prob=batch["log_prob"]
    )
    bf.Checkpoints(folder, {"critic": critic}, group=group).save(1)
    restored = bf.Critic(1, group=group)
    bf.Checkpoints(folder, {"critic": restored}, group=group).restore()
    assert_same_state(restored, critic, generator=True)
    return np.mean(errors[30:]), state


@pytest.mark.slow
@BOTH_KINDS
def test_two_workers_share_all_but_their_memories(launch, tmp_path):
    (error, first), (_, second) = launch(learn_in_a_group, 2, tmp_path)
    assert_same_state(
        *({k: a for k, a in state.items() if not k.startswith("own.")} for state in (first, second))
    )
    assert len(first["own.steps.rewards"]) == len(second["own.steps.rewards"]) == 4096
    assert (first["own.steps.rewards"] != second["own.steps.rewards"]).all()
    assert error < 1.25 * learn_in_a_group(None, None)
