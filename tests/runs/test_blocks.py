"""Checkpoints write a replay memory's steps once, and restore all of them."""

from itertools import islice

import pytest
from groups import on_shared_memory
from helpers import assert_same_state
from trainers import ACTIONS, regulated

import baselines_fit as bf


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


@pytest.mark.parametrize("damage", ["lost", "cut", "replaced"])
def test_a_damaged_block_is_named_or_else_written_again(damage, tmp_path):
    critic, checkpoints = saved(tmp_path, 8)
    oldest, other, *_ = sorted(blocks_in(tmp_path), key=blocks_in(tmp_path).get)
    if damage == "lost":
        oldest.unlink()
    else:
        oldest.write_bytes(other.read_bytes()[: 1000 if damage == "cut" else None])
    with (
        pytest.warns(UserWarning, match="going back"),
        pytest.raises(ValueError, match=oldest.name),
    ):
        restored(tmp_path)
    checkpoints.save(8)
    assert_same_state(critic, restored(tmp_path), generator=True)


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
