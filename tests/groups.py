"""Runs a test's function on each rank of either kind of group."""

import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import baselines_fit as bf

MPIEXEC = Path(sys.executable).with_name("mpiexec")
NEEDS_MPI = pytest.mark.skipif(
    not (importlib.util.find_spec("mpi4py") and MPIEXEC.exists()), reason="no mpi extra"
)


def on_shared_memory(function, workers, *args, **options):
    # pytest-xdist runs threads, beside which Python 3.12 warns of fork; a fresh process tests that.
    return bf.run_workers(function, workers, *args, start_method="spawn", **options)


def mpiexec(workers, *command):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2])),
    }
    command = [MPIEXEC, "-n", workers, sys.executable, *command]
    return subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=180
    )


def on_mpi(function, workers, *args, timeout=120):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task").write_bytes(pickle.dumps((function, args, timeout)))
        done = mpiexec(workers, __file__, folder)
        if done.returncode:
            raise bf.WorkerError(done.stdout + done.stderr)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(workers)]


BOTH_KINDS = pytest.mark.parametrize(
    "launch",
    [on_shared_memory, pytest.param(on_mpi, marks=[NEEDS_MPI, pytest.mark.slow])],
    ids=["memory", "mpi"],
)

if __name__ == "__main__":
    function, args, timeout = pickle.loads(Path(sys.argv[1], "task").read_bytes())
    group = bf.MPIGroup(timeout=timeout)
    Path(sys.argv[1], str(group.rank)).write_bytes(pickle.dumps(function(group, *args)))
