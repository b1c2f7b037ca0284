import csv
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, assert_same_state

import baselines_fit as bf
from baselines_fit.cli.main import main

EXAMPLE = ROOT / "examples" / "cartpole.npz"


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
