"""An MPI job ends soon after a rank fails, wherever the others wait."""

import re
import time

import pytest
from groups import NEEDS_MPI, mpiexec

pytestmark = [NEEDS_MPI, pytest.mark.slow]

START = """
import sys, time
from mpi4py import MPI
import baselines_fit as bf
world = MPI.COMM_WORLD
"""
# The groups wait for an hour, and a hang would be stopped after three minutes.
SOON = 60


def run(tmp_path, code, ranks=2, runner=()):
    script = tmp_path / "job.py"
    script.write_text(START + code)
    started = time.monotonic()
    done = mpiexec(ranks, *runner, script)
    assert time.monotonic() - started < SOON
    return done


@pytest.mark.parametrize(
    ("runner", "failure"),
    [
        ((), "raise RuntimeError('no more')"),
        ((), "sys.excepthook = sys.__excepthook__; raise RuntimeError('no more')"),
        (("-m", "mpi4py"), "raise RuntimeError('no more')"),
        (("-m", "mpi4py"), "sys.exit('no more')"),
    ],
)
def test_the_others_are_in_the_programs_own_barrier(runner, failure, tmp_path):
    code = f"groups = [bf.MPIGroup(), bf.MPIGroup()]\nif world.rank: {failure}\nworld.Barrier()"
    done = run(tmp_path, code, runner=runner)
    assert done.returncode != 0
    assert "no more" in done.stderr


def test_the_others_catch_the_error_and_then_wait_in_a_barrier(tmp_path):
    code = """
group = bf.MPIGroup()
if world.rank:
    raise RuntimeError("no more")
try:
    group.allreduce(1)
except bf.WorkerError as error:
    print(error, flush=True)
world.Barrier()
"""
    done = run(tmp_path, code)
    assert done.returncode != 0
    assert "rank 1 raised RuntimeError: no more" in done.stdout


def test_a_rank_outside_the_group_waits_in_a_barrier(tmp_path):
    code = """
part = world.Split(world.rank == 2)
if world.rank < 2:
    bf.MPIGroup(part)
    raise RuntimeError("no more")
world.Barrier()
"""
    done = run(tmp_path, code, ranks=3)
    assert done.returncode != 0
    assert "no more" in done.stderr


def test_both_of_two_groups_notice_an_exit(tmp_path):
    code = """
groups = [bf.MPIGroup(), bf.MPIGroup()]
for group in groups if world.rank == 0 else []:
    try:
        group.allreduce(1)
    except bf.WorkerError as error:
        print(error)
"""
    done = run(tmp_path, code)
    assert done.returncode == 0
    assert len(re.findall("rank 1 has exited", done.stdout)) == 2


@pytest.mark.parametrize("runner", [(), ("-m", "mpi4py")])
def test_a_rank_may_work_on_long_after_the_others_have_finished(runner, tmp_path):
    code = "bf.MPIGroup().allreduce(1)\nif world.rank == 0:\n    time.sleep(7)\n    print('done')"
    done = run(tmp_path, code, runner=runner)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")
