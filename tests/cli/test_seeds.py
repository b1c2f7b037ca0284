"""`train --seeds`, as real processes."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest
from analysis.test_show import shown
from helpers import wait_for

import baselines_fit as bf
from baselines_fit.cli.main import main
from cli.test_resume import PROGRAM, assert_same_run, contents, rows_in

SHORT = ["--algo", "ppo", "--steps", "64", "--total-steps", "192", "--entropy", "0.1"]


def train(out, *flags, env="CartPole-v1"):
    return main(["train", env, "--out", str(out), *flags])


@pytest.mark.parametrize("workers", ["1", "2"])
def test_each_seed_is_the_run_of_that_seed(workers, tmp_path, capsys):
    flags = [*SHORT, "--workers", workers]
    assert train(tmp_path / "lot", *flags, "--seeds", "1-2,7", "--jobs", "2") == 0
    assert train(tmp_path / "one", *flags, "--seed", "7") == 0
    assert_same_run(tmp_path / "one", tmp_path / "lot" / "seed-7")
    (group,) = shown(capsys, tmp_path / "lot", "--json")["groups"]
    assert group["runs"] == ["seed-1", "seed-2", "seed-7"]
    variants = [
        json.loads((tmp_path / run / "variant.json").read_text()) for run in ("one", "lot/seed-7")
    ]
    assert variants[0] == variants[1]


def test_a_resume_gives_seeds_that_had_not_begun_the_same_settings(tmp_path, capsys):
    lot = tmp_path / "lot"
    assert train(lot, *SHORT, "--seeds", "0-1") == 0
    whole = shutil.move(lot / "seed-1", tmp_path / "whole")
    before = contents(lot)
    for flags, message in (
        (["--seeds", "0-1"], "already holds a run"),
        (["--resume", "--entropy", "0.2"], "has entropy = 0.1"),
        (["--seed", "1"], "holds the runs of several seeds"),
    ):
        assert train(lot, *flags) == 2
        assert message in capsys.readouterr().err
    assert contents(lot) == before

    assert train(lot, "--resume") == 0
    assert_same_run(whole, lot / "seed-1")
    assert (
        train(lot, "--resume", "--seeds", "5", "--iterations", "4") == train(lot, "--resume") == 0
    )
    assert [rows_in(lot / f"seed-{seed}") for seed in (0, 1, 5)] == [4, 4, 4]


@pytest.mark.parametrize(
    ("fault", "message"), [("raise", "the simulator broke"), ("crash", "signal 9")]
)
def test_one_seeds_failure_does_not_end_the_others(fault, message, tmp_path, capsys):
    sampler_seed = np.random.SeedSequence(1).generate_state(3)[2]
    trap = tmp_path / str(np.random.default_rng([sampler_seed, 0]).integers(2**31))
    trap.write_text(fault)
    lot = tmp_path / "lot"
    env = "environments:Fragile-v0"
    assert train(lot, *SHORT, "--seeds", "0-2", "--env-arg", f"trap={tmp_path}", env=env) == 1
    printed = capsys.readouterr().err
    assert message in printed
    assert printed.splitlines()[-1].endswith("1 of 3 runs failed: seed 1")
    assert [rows_in(lot / f"seed-{seed}") for seed in range(3)] == [3, 0, 3]
    trap.unlink()
    assert train(lot, "--resume", env=env) == 0
    assert rows_in(lot / "seed-1") == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_seeds_end_with_their_command_and_resume(number, tmp_path):
    flags = ["--steps", "64", "--seeds", "0-2", "--jobs", "2", "--iterations", "100000"]
    command = [*PROGRAM, "train", "CartPole-v1", "--out", tmp_path, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_for(lambda: min(rows_in(tmp_path / f"seed-{seed}") for seed in (0, 1)) > 1, 120)
        process.send_signal(number)
        process.communicate(timeout=30)  # The pipe stays open for as long as any seed lives.
    assert not (tmp_path / "seed-2").exists()
    total = max(rows_in(tmp_path / f"seed-{seed}") for seed in (0, 1)) + 1
    assert train(tmp_path, "--resume", "--iterations", str(total), "--jobs", "2") == 0
    assert bf.read_log(tmp_path)["Iteration"].tolist() == [*range(total)] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seeds", "4-0"], "--seeds"),
        (["--seeds", "0-99999999999999999999"], "at most 1,000"),
        (["--seeds", "0-4", "--seed", "1"], "neither --seed"),
        (["--seeds", "0-4", "--jobs", "0"], "--jobs must be"),
        (["--seeds", "0-4", "--init-std", "1"], "init_std needs"),
        (["--jobs", "2"], "--jobs needs --seeds"),
    ],
)
def test_a_mistake_gets_one_message_for_all_seeds(flags, message, tmp_path, capsys):
    assert train(tmp_path / "lot", *flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "lot").exists()
