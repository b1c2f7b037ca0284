"""A job on a cluster: its output is a file, it is ended by a signal, and its folder may move."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import wait_for

import baselines_fit as bf
from baselines_fit.cli.main import main


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--seeds", "0-1"]])
def test_progress_reaches_a_file_as_the_run_goes(flags, tmp_path):
    command = [sys.executable, "-m", "baselines_fit", "train", "CartPole-v1", *flags]
    command += ["--iterations", "100000", "--out", tmp_path / "run", "--checkpoint-every", "1"]
    output = tmp_path / "output"
    with output.open("wb") as stream, subprocess.Popen(command, stdout=stream) as job:
        try:
            wait_for(lambda: "00000 iterations after" in output.read_text(), 120)
            wait_for(lambda: list(tmp_path.rglob("checkpoint-00000002*")))
        finally:
            job.send_signal(signal.SIGTERM)
    assert job.returncode == 143
    first, *_, last = output.read_text().splitlines()
    assert int(first.split()[0]) < int(last.split()[0])
    assert flags or "AverageReturn" in last


@pytest.mark.parametrize("flags", [[], ["--seeds", "0"]])
@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_run_that_started_from_another_resumes_after_a_move(flags, how, tmp_path, monkeypatch):
    def train(project, iterations, start="runs/first"):
        monkeypatch.chdir(tmp_path / project)
        command = ["train", "CartPole-v1", "--start-from", start, "--out", "runs/second", *flags]
        return main([*command, "--steps", "64", "--iterations", str(iterations), "--resume"])

    for name in ("first", "another"):
        bf.train("CartPole-v1", tmp_path / "old" / "runs" / name, iterations=1, steps=64)
    assert train("old", 1) == 0
    how(tmp_path / "old", tmp_path / "elsewhere" / "new")
    assert train("elsewhere/new", 2, "runs/another") == 2
    assert train("elsewhere/new", 2) == 0
    assert len(bf.read_log("runs/second")) == 2
    (variant,) = Path("runs/second").rglob("variant.json")
    assert json.loads(variant.read_text())["start_from"] == str(tmp_path / "old/runs/first")


@pytest.mark.slow
def test_a_study_goes_on_when_nobody_reads_its_progress(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-m", "baselines_fit", "train", "CartPole-v1", "--seeds", "0-2"]
    command += ["--steps", "64", "--iterations", "3", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        job.stdout.close()
    assert (job.returncode, len(list(tmp_path.glob("*/policy.npz")))) == (0, 3)
