"""Runs that are killed and resumed, as real processes."""

import shutil
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from groups import NEEDS_MPI, mpiexec
from helpers import DATA, assert_same_state, episodes, wait_for, without_times

import baselines_fit as bf
from baselines_fit.cli.main import main

PROGRAM = [sys.executable, "-m", "baselines_fit"]
ITERATIONS = {"fit": 400, "train": 120, "sac": 120}  # Enough to outlast all the kills.


@pytest.fixture
def commands(tmp_path):
    bf.write_rollouts(
        tmp_path / "r.npz", [episodes(5, 100, seed=seed) for seed in range(ITERATIONS["fit"])]
    )
    train = ["train", "CartPole-v1", "--steps", "150", "--iterations", str(ITERATIONS["train"])]
    sac = ["train", "Pendulum-v1", *train[2:], "--algo", "sac"]
    sac += ["--hidden-sizes", "16", "--replay-ratio", "2"]
    return {"fit": ["fit", str(tmp_path / "r.npz")], "train": train, "sac": sac}


def rows_in(folder):
    file = folder / "progress.csv"
    return max(0, file.read_bytes().count(b"\n") - 1) if file.exists() else 0


def assert_same_run(first, second):
    logs = [without_times(bf.read_log(folder).to_dict("records")) for folder in (first, second)]
    assert logs[0] == logs[1]
    assert logs[0]
    assert (first / "model.npz").exists()
    for file in first.glob("*.npz"):
        assert_same_state(bf.load(file), bf.load(second / file.name), generator=True)


def start(command, folder, more_rows):
    """A process that has logged that many rows more."""
    goal = rows_in(folder) + more_rows
    process = subprocess.Popen(
        [*PROGRAM, *command, "--out", folder, "--resume"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    wait_for(lambda: rows_in(folder) >= goal or process.poll() is not None, 120)
    return process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "workers"), [("fit", "1"), ("train", "1"), ("train", "2"), ("sac", "2")]
)
def test_kills_change_nothing(commands, kind, workers, tmp_path):
    command, rng = [*commands[kind], "--workers", workers], np.random.default_rng(0)
    if (kind, workers) in [("train", "1"), ("sac", "2")]:  # Some kills then fall in a checkpoint.
        command += ["--checkpoint-every", "1"]
    subprocess.run(
        [*PROGRAM, *command, "--out", tmp_path / "whole"], check=True, capture_output=True
    )
    killed = 0
    # The longer spans take SAC past its first blocks of memory.
    for more_rows in (0, 1, 1, 15, 0, 1, 15):
        with start(command, tmp_path / "broken", more_rows) as process:
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
            assert "error" not in process.communicate()[1]
            killed += process.returncode == -signal.SIGKILL
    with start(command, tmp_path / "broken", 0) as process:
        assert process.wait() == 0
    assert killed >= 4
    assert rows_in(tmp_path / "broken") == ITERATIONS[kind]
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, "2"), (signal.SIGTERM, "1")])
def test_a_signal_leaves_a_run_that_resumes(number, workers, tmp_path, capsys):
    command = ["train", "CartPole-v1", "--steps", "100", "--workers", workers]
    with start([*command, "--iterations", "100000"], tmp_path, 3) as process:
        assert main([*command, "--out", str(tmp_path), "--resume", "--workers", "1"]) == 2
        assert "another process" in capsys.readouterr().err
        assert main(["show", str(tmp_path)]) == 0
        process.send_signal(number)
        assert (
            process.communicate()[1]
            .splitlines()[-1]
            .endswith("--resume goes on from the last checkpoint")
        )
        assert process.returncode == 128 + number
    total = rows_in(tmp_path) + 2
    with start(["train", "CartPole-v1", "--iterations", str(total)], tmp_path, 0) as process:
        assert process.wait() == 0
    assert bf.read_log(tmp_path)["TotalSteps"].tolist() == [100 * (i + 1) for i in range(total)]


@pytest.mark.slow
@NEEDS_MPI
@pytest.mark.parametrize("kind", ["fit", "train"])
def test_mpi_gives_the_run_of_two_workers(commands, kind, tmp_path):
    bf.write_rollouts(tmp_path / "r.npz", [episodes(5, 100, seed=seed) for seed in range(4)])
    commands["train"] += ["--iterations", "4"]
    subprocess.run(
        [*PROGRAM, *commands[kind], "--workers", "2", "--out", tmp_path / "memory"],
        check=True,
        capture_output=True,
    )
    command = [*PROGRAM[1:], *commands[kind], "--mpi", "--out", tmp_path / "mpi"]
    assert mpiexec(2, *command).stdout.count("The log and the model") == 1
    assert_same_run(tmp_path / "memory", tmp_path / "mpi")
    again = mpiexec(2, *command)
    assert (again.returncode, again.stderr.count("already holds a run")) == (2, 1)


def test_what_cannot_resume_is_left_alone(commands, tmp_path, capsys):
    command = [*commands["fit"], "--out", str(tmp_path / "run"), "--resume"]
    assert main([*command, "--baseline", "linear"]) == main(command) == 0
    log = (tmp_path / "run" / "progress.csv").read_bytes()

    def refused(message, *flags):
        assert main([*command, *flags]) == 2
        assert message in capsys.readouterr().err
        assert (tmp_path / "run" / "progress.csv").read_bytes() == log

    refused("has seed = 0, so it cannot resume with 1", "--seed", "1")
    for file in (tmp_path / "run" / "checkpoints").iterdir():
        file.unlink()
    refused("no checkpoint")
    bf.write_rollouts(tmp_path / "r.npz", [episodes()])
    refused("checksum")


def test_an_environment_that_does_not_repeat_resumes_at_an_episodes_start(tmp_path):
    noise = np.random.default_rng(0)

    def noisy():
        env = gym.make("Pendulum-v1")
        return gym.wrappers.TransformReward(env, lambda reward: reward + noise.random())

    bf.train(noisy, tmp_path, iterations=1, steps=150, envs=1)
    with pytest.warns(UserWarning, match="a new one begins"):
        bf.train(noisy, tmp_path, iterations=3, steps=150, resume=True)
    assert bf.read_log(tmp_path)["NumTrajs"].tolist() == [0, 0, 1]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


REFUSALS = {
    "seed": "has seed = 0",
    "damaged": "no checkpoint could be read",
    "missing": "has a log but no checkpoint",
    "newer": "format version 99",
    "foreign": "must have shape",
    "no --resume": "already holds a run",
}


@pytest.mark.parametrize("fault", REFUSALS)
@pytest.mark.parametrize("lock", [True, False])
def test_a_refused_resume_changes_no_file(fault, lock, tmp_path, capsys):
    run = shutil.copytree(DATA / "format1" / "unfinished_train", tmp_path / "run")
    (checkpoint,) = (run / "checkpoints").iterdir()
    with (run / "progress.csv").open("a") as log:
        log.write("3,200,")
    if not lock:
        (run / ".lock").unlink()
    if fault == "damaged":
        checkpoint.write_bytes(b"PK")
    elif fault == "missing":
        checkpoint.unlink()
    elif fault in ("newer", "foreign"):
        change = {"format_version": 99} if fault == "newer" else {"0/baseline/params": [0]}
        with np.load(checkpoint) as archive:
            arrays = {**archive, **change}
        np.savez(checkpoint, **arrays)

    before = contents(run)
    flags = {"seed": ["--resume", "--seed", "1"], "no --resume": []}.get(fault, ["--resume"])
    assert main(["train", "CartPole-v1", "--out", str(run), "--iterations", "9", *flags]) == 2
    assert REFUSALS[fault] in capsys.readouterr().err
    assert contents(run) == before
