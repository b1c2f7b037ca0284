"""Checkpoints write a replay memory's steps once, and restore all of them."""

import shutil
from itertools import islice

import numpy as np
import pytest
from groups import on_shared_memory
from helpers import DATA, assert_same_state
from trainers import ACTIONS, regulated

import baselines_fit as bf
from baselines_fit.fitting.model import core_of


def critic_with(**arguments):
    return bf.QCritic(1, ACTIONS, hidden_sizes=(8,), replay_ratio=1, seed=0, **arguments)


def feed(critic, batches, count):
    """Each batch has 1,000 steps."""
    for batch in islice(batches, count):
        critic.update(**batch, policy=lambda x: -0.5 * x)


def blocks_in(folder):
    return {file: file.stat().st_mtime_ns for file in (folder / "memory").iterdir()}


def saved(folder, iterations, seed=0, group=None, **arguments):
    critic = critic_with(group=group, **arguments)
    checkpoints = bf.Checkpoints(folder, {"critic": critic}, group=group)
    batches = regulated(500, seed=seed)
    for iteration in range(iterations):
        feed(critic, batches, 1)
        checkpoints.save(iteration)
    return critic, checkpoints


def restored(folder, group=None, **arguments):
    critic = critic_with(group=group, **arguments)
    bf.Checkpoints(folder, {"critic": critic}, group=group).restore()
    return critic


def test_a_checkpoint_writes_only_the_new_steps(tmp_path):
    critic, checkpoints = saved(tmp_path, 20)
    before = blocks_in(tmp_path)
    feed(critic, regulated(500, seed=1), 2)
    checkpoints.save(20)
    after = blocks_in(tmp_path)
    assert before.items() < after.items()
    assert len(after) == len(before) + 1 == 22_000 // 2048
    memory_bytes = sum(file.stat().st_size for file in after)
    assert max(file.stat().st_size for file in tmp_path.glob("*.npz")) < memory_bytes / 5
    assert_same_state(critic, restored(tmp_path), generator=True)


@pytest.mark.parametrize("memory", [700, 2048, 5000])
def test_forgotten_steps_leave_the_disk(memory, tmp_path):
    critic, _ = saved(tmp_path, 21, memory=memory)
    assert len(blocks_in(tmp_path)) <= memory // 2048 + 3
    assert_same_state(critic, restored(tmp_path, memory=memory), generator=True)


def by_age(folder):
    return sorted(blocks_in(folder), key=blocks_in(folder).get)


def damage(file, how):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.unlink()
    if how != "lost":
        file.write_bytes(data[: 1000 if how == "cut" else None])


def steps_of(critic):
    buffer = core_of(critic).memory.buffer
    return buffer.steps(np.arange(buffer.oldest, buffer.count))


@pytest.mark.parametrize(
    ("how", "numbers"), [("flipped", [1]), ("cut", [0]), ("lost", [1, 3]), ("lost", [0, 1, 2, 3])]
)
def test_a_memory_goes_on_without_a_damaged_block(how, numbers, tmp_path):
    critic, checkpoints = saved(tmp_path, 9)
    for step in (9, 10):  # No checkpoint is left from before the last block.
        checkpoints.save(step)
    for file in [by_age(tmp_path)[number] for number in numbers]:
        damage(file, how)
    with pytest.warns(UserWarning, match=f"without up to {2048 * len(numbers):,} of its steps"):
        resumed = restored(tmp_path)
    kept = ~np.isin(np.arange(9000) // 2048, numbers)
    for column in ("observations", "actions", "rewards", "next_observations", "terminated"):
        np.testing.assert_array_equal(steps_of(resumed)[column], steps_of(critic)[column][kept])

    # A trace goes on only into a step's true successor.
    steps = steps_of(resumed)
    later = np.flatnonzero(np.arange(len(steps)) >= steps["back"])
    later = later[~steps["ends"][later - steps["back"][later]]]
    assert len(later) > 0.9 * len(steps)
    np.testing.assert_array_equal(
        steps["next_observations"][later - steps["back"][later]], steps["observations"][later]
    )
    feed(resumed, regulated(500, seed=1), 1)
    bf.Checkpoints(tmp_path, {"critic": resumed}).save(11)
    assert_same_state(resumed, restored(tmp_path), generator=True)


def test_an_earlier_checkpoint_that_is_whole_is_preferred(tmp_path):
    saved(tmp_path, 9)
    damage(by_age(tmp_path)[-1], "flipped")
    with pytest.warns(UserWarning, match="going back to the checkpoint of step 7"):
        assert len(steps_of(restored(tmp_path))) == 8000


def test_a_run_writes_a_damaged_block_again(tmp_path):
    critic, checkpoints = saved(tmp_path, 8)
    damage(by_age(tmp_path)[0], "flipped")
    checkpoints.save(8)
    assert_same_state(critic, restored(tmp_path), generator=True)


def test_a_run_of_an_earlier_release_resumes_without_a_damaged_block(tmp_path):
    run = shutil.copytree(DATA / "format3" / "sac", tmp_path / "run")
    *older, _ = sorted(run.glob("checkpoints/*.npz"))
    for file in older:
        file.unlink()
    damage(next(run.glob("checkpoints/memory/*")), "flipped")
    done = len(bf.read_log(run))
    with pytest.warns(UserWarning, match="missing or damaged"):
        bf.train("Pendulum-v1", run, resume=True, iterations=done + 1)
    assert len(bf.read_log(run)) == done + 1


def test_another_memory_in_the_same_critic_is_written_anew(tmp_path):
    critic, checkpoints = saved(tmp_path / "first", 5)
    other, _ = saved(tmp_path / "second", 5, seed=1)
    critic.load_state_dict(other.state_dict())
    checkpoints.save(5)
    assert_same_state(other, restored(tmp_path / "first"), generator=True)


def save_and_restore(group, folder):
    critic, _ = saved(folder, 5, seed=group.rank, group=group)
    assert_same_state(critic, restored(folder, group), generator=True)
    return critic.state_dict()["own.steps.rewards"].sum()


def test_each_rank_gets_its_own_memory_back(tmp_path):
    first, second = on_shared_memory(save_and_restore, 2, tmp_path)
    assert first != second
