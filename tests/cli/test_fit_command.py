import csv
import os
import pty
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from environments import Constant
from helpers import ROOT, assert_same_state

import baselines_fit as bf
from baselines_fit.cli.main import main

EXAMPLE = ROOT / "examples" / "cartpole.npz"


def test_cut_paths_are_bootstrapped_and_joined_into_episodes(tmp_path):
    envs = gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Constant(), 100)] * 8)
    recorder = bf.PathRecorder(envs)
    recorder.reset(envs.reset(seed=0)[0])
    iterations = []
    for _ in range(15):
        for _ in range(32):
            recorder.add(np.zeros(8, int), *envs.step(np.zeros(8, int)))
        iterations.append(recorder.take())
    bf.write_rollouts(tmp_path / "r.npz", iterations)
    flags = ["--out", str(tmp_path / "run"), "--discount", "0.9"]
    assert main(["fit", str(tmp_path / "r.npz"), *flags]) == 0
    np.testing.assert_allclose(bf.load(tmp_path / "run").predict(iterations[-1][0]), 10, atol=0.2)
    log = bf.read_log(tmp_path / "run")
    assert log["AverageReturn"].dropna().tolist() == [100] * 4
    assert log["NumTrajs"].sum() == 32


def test_an_episode_that_the_files_end_cuts_is_left_out(tmp_path):
    paths = [{"observations": np.zeros((n, 1)), "rewards": np.ones(n)} for n in (10, 10, 4)]
    bf.write_rollouts(tmp_path / "r.npz", [paths[:1], [paths[1], {**paths[2], "cut": True}]])
    flags = ["--out", str(tmp_path / "run"), "--discount", "1", "--baseline", "linear"]
    assert main(["fit", str(tmp_path / "r.npz"), *flags]) == 0
    values = bf.load(tmp_path / "run").predict(paths[0])
    np.testing.assert_allclose(values, np.arange(10, 0, -1), atol=0.05)


def test_the_command_is_the_loop_that_a_user_would_write(tmp_path, capsys):
    command = [
        "fit",
        str(EXAMPLE),
        "--out",
        str(tmp_path),
        "--baseline",
        "linear",
        "--discount",
        "0.9",
    ]
    assert main(command) == 0
    assert "ExplainedVariance" in capsys.readouterr().out
    written = (tmp_path / "progress.csv").read_text()
    baseline = bf.LinearFeatureBaseline(4)
    for row, paths in zip(
        csv.DictReader(written.splitlines()), bf.read_rollouts(EXAMPLE), strict=True
    ):
        bf.add_returns(paths, 0.9)
        actual, predicted = np.concatenate(
            [[p["returns"], baseline.predict(p)] for p in paths], axis=1
        )
        expected = bf.explained_variance(predicted=predicted, actual=actual)
        assert float(row["ExplainedVariance"]) == pytest.approx(expected, abs=1e-9)
        assert float(row["AverageReturn"]) == pytest.approx(len(actual) / len(paths))
        baseline.fit(paths)
    assert_same_state(bf.load(tmp_path / "model.npz"), baseline)

    assert main(command) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert (tmp_path / "progress.csv").read_text() == written


@pytest.mark.parametrize(
    "flags", [["--seed", "-1"], ["--discount", "2"], ["--baseline", "x"], ["--what"]]
)
def test_a_bad_flag_is_named(tmp_path, capsys, flags):
    assert main(["fit", str(EXAMPLE), "--out", str(tmp_path), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert flags[0] in line


def test_a_terminal_gets_a_bar_and_a_notice_of_compiling(tmp_path):
    screen, terminal = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "baselines_fit",
        "fit",
        EXAMPLE,
        "--out",
        tmp_path / "run",
        "--baseline",
        "zero",
    ]
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "TERM": "xterm"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment):
        shown = b""
        while b"are in" not in shown and b"Error" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"10/10" in shown
    assert shown.count(b"Compiling") == 1
