"""The limits of a container or of a cluster's job, in the layouts that Linux gives them."""

import os

import pytest

import baselines_fit as bf
from baselines_fit import cgroups
from baselines_fit.parallel.threads import available_threads

JOB = "system.slice/slurmstepd.scope/job_7"
GIB = str(2**30)
V1 = {"cpu.cfs_quota_us": "350000", "cpu.cfs_period_us": "100000"}

# Each has /proc/self/cgroup, the root that is mounted, and the files. All allow 3 cores and 1 GiB.
LAYOUTS = {
    "a container, version 2": ("0::/", "/", {"cpu.max": "350000 100000", "memory.max": GIB}),
    "Slurm, version 2": (
        f"0::/{JOB}/step_0/task_0",
        "/",
        {
            "system.slice/cpu.max": "600000 100000",
            f"{JOB}/cpu.max": "150000 50000",
            f"{JOB}/memory.max": GIB,
            f"{JOB}/step_0/task_0/cpu.max": "max 100000",
            f"{JOB}/step_0/task_0/memory.max": "max",
            "system.slice/other/cpu.max": "100000 100000",
        },
    ),
    "a container, version 1": (
        "4:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab\n2:cpuset:/\n0::/",
        "/docker/ab",
        {**{f"cpu/{name}": text for name, text in V1.items()}, "mem/memory.limit_in_bytes": GIB},
    ),
    "Slurm, version 1": (
        "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n2:cpuset:/other",
        "/",
        {
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            **{f"cpu/slurm/job_7/{name}": text for name, text in V1.items()},
            "mem/slurm/job_7/memory.limit_in_bytes": GIB,
            "mem/slurm/job_7/step_0/memory.limit_in_bytes": "9223372036854771712",
        },
    ),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def lay_out(groups, root, files):
        mounts = [
            f"35 27 0:32 / {tmp_path} rw shared:9 - cgroup2 cgroup2 rw",
            f"36 27 0:33 {root} {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
            f"37 27 0:34 {root} {tmp_path}/mem rw - cgroup cgroup rw,memory",
        ]
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(mounts), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cgroups.cores.cache_clear()
    yield lay_out
    cgroups.cores.cache_clear()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_is_obeyed(layout, lay_out):
    lay_out(*LAYOUTS[layout])
    assert available_threads() == 3
    with pytest.raises(ValueError, match=r"may have 1\.0 GiB"):
        bf.train("Pendulum-v1", algo="sac", memory=10**8, total_steps=10**8)


@pytest.mark.parametrize(("quota", "threads"), [("50000", 1), ("max", 8)])
def test_a_small_quota_and_none(quota, threads, lay_out):
    lay_out("0::/", "/", {"cpu.max": f"{quota} 100000"})
    assert available_threads() == threads
