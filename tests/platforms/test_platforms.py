"""A system without POSIX, a full disk, and the compiler's cache."""

import shutil

import pytest
from helpers import ROOT, episodes, python

import baselines_fit as bf
from baselines_fit.cli.main import main

# The standard library's own modules are imported first, since they go by the system's name.
WITHOUT_POSIX = """
import asyncio, multiprocessing.connection, multiprocessing.reduction, os, signal, subprocess, sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
del multiprocessing.reduction.DupFd
for name in ["fork", "register_at_fork", "memfd_create", "sched_yield", "sched_getaffinity",
             "killpg", "setsid", "getpgid", "pread", "pwrite", "lockf"]:
    vars(os).pop(name, None)
for name in ["SIGKILL", "SIGHUP", "SIGPIPE", "SIGALRM", "SIGUSR1"]:
    delattr(signal, name)

import numpy as np
import baselines_fit as bf
from baselines_fit.cli.main import main

with bf.TabularLogger(sys.argv[1] + "/fit") as log:
    bf.GaussianMLPRegressor((1,), 1, logger=log).fit(np.arange(9.0)[:, None], np.arange(9.0))
train = ["train", "CartPole-v1", "--algo", "ppo", "--steps", "128", "--out", sys.argv[1] + "/train"]
assert main([*train, "--iterations", "1"]) == 0
assert main([*train, "--iterations", "2", "--resume"]) == 0
assert main(["show", sys.argv[1] + "/train"]) == 0
for needs_posix in (lambda: bf.SharedStats(1), lambda: bf.run_workers(print, 2)):
    try:
        needs_posix()
    except OSError as error:
        print(error)
"""


def test_one_process_needs_no_posix(tmp_path):
    assert python(WITHOUT_POSIX, tmp_path).count("need Linux or macOS") == 2
    assert [len(bf.read_log(tmp_path / run)) for run in ("fit", "train")] == [1, 2]


FULL_DISK = """
import resource, signal, sys
import baselines_fit as bf
from baselines_fit.cli.main import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
sys.stderr = sys.stdout
print(main(["fit", sys.argv[1], "--out", sys.argv[2]]))
with bf.TabularLogger(sys.argv[3]) as log:
    log.record_tabular("text", "kept")
    log.dump_tabular()
    try:
        log.log("x" * 5000)
    except OSError as error:
        print(error)
"""


def test_a_write_that_has_no_room_names_its_file(tmp_path):
    rollouts = ROOT / "examples" / "cartpole.npz"
    error, status, of_log = python(FULL_DISK, rollouts, tmp_path / "run", tmp_path).split("\n")
    assert f"{tmp_path}/run/checkpoints/checkpoint-000000000.npz: File too large" in error
    assert status == "2"
    assert str(tmp_path / "debug.log") in of_log
    assert (tmp_path / "debug.log").read_bytes() == b""


def test_too_many_inputs_for_the_linear_baseline(tmp_path, capsys):
    file = tmp_path / "wide.npz"
    bf.write_rollouts(file, [episodes(count=2, length=2, width=30_000)])
    assert main(["fit", str(file), "--baseline", "linear", "--out", str(tmp_path / "run")]) == 2
    assert "at most 16,000 inputs, got 30,000" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


SMALL_KERNEL = """
import logging, sys, baselines_fit as bf
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
path = {"rewards": [1, 1]}
bf.add_returns([path], 0.5)
assert path["returns"].tolist() == [1.5, 1]
"""


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.slow
def test_a_damaged_cache_is_compiled_afresh(tmp_path):
    def compiles():
        return "Compiling" in python(SMALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))

    assert compiles()
    for damaged in (flipped, lambda data: data[:512] + bytes(512) + data[1024:], lambda _: b""):
        for file in tmp_path.rglob("*.nbc"):
            file.write_bytes(damaged(file.read_bytes()))
        assert compiles()
    assert not compiles()


def test_no_folder_is_writable():
    # Root can write anywhere, so permissions would not do. Numba probes with a temporary file.
    refuse = (
        "import tempfile\ndef refuse(**_): raise PermissionError\ntempfile.TemporaryFile = refuse"
    )
    assert "NUMBA_CACHE_DIR" in python(refuse + SMALL_KERNEL)


@pytest.fixture
def copy(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "baselines_fit", tmp_path / "baselines_fit", ignore=ignored)


def in_copy(copy, code):
    # Python's own cache goes by a file's size and its time in whole seconds.
    environment = {"PYTHONPATH": str(copy.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    return python(code, PYTHONSAFEPATH="1", **environment)


def test_a_constant_from_another_folder_is_not_kept_when_it_changes(copy):
    (copy / "networks" / "relay.py").write_text("from ..number import NUMBER\n")
    (copy / "stats" / "baked.py").write_text(
        "from ..compiling.jit import kernel\nfrom ..networks import relay\n"
        "@kernel\ndef baked():\n    return relay.NUMBER\n"
    )
    for number in ("1", "2"):
        (copy / "number.py").write_text(f"NUMBER = {number}\n")
        assert in_copy(copy, "from baselines_fit.stats.baked import *; print(baked())") == number
    assert list(copy.rglob("baked*.nbc"))
