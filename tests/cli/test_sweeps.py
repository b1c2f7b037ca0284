"""`train --sweep`, as real processes."""

import json
import re
import subprocess

import pytest
from analysis.test_show import shown
from helpers import wait_for

from cli.test_resume import PROGRAM, assert_same_run, contents, rows_in
from cli.test_seeds import train

SHORT = ["--steps", "64", "--iterations", "2"]


def variants(folder):
    files = sorted(folder.rglob("variant.json"))
    return {str(file.parent.relative_to(folder)): json.loads(file.read_text()) for file in files}


def test_each_combination_and_seed_is_the_run_of_those_flags(tmp_path, capsys):
    sweep = ["--sweep", "hidden-sizes=[8,4],6", "--sweep", "env-arg.max_episode_steps=3,5"]
    assert train(tmp_path / "lot", *SHORT, *sweep, "--seeds", "1,2", "--jobs", "2") == 0
    flags = ["--hidden-sizes", "8,4", "--env-arg", "max_episode_steps=5", "--seed", "2"]
    assert train(tmp_path / "one", *SHORT, *flags) == 0
    name = "hidden_sizes=8x4,env_kwargs.max_episode_steps=5/seed-2"
    assert_same_run(tmp_path / "one", tmp_path / "lot" / name)
    assert variants(tmp_path / "lot")[name] == variants(tmp_path / "one")["."]
    groups = shown(capsys, tmp_path / "lot", "--json")["groups"]
    assert [len(group["runs"]) for group in groups] == [2] * 4
    assert re.findall(r"128 steps +(\d)", shown(capsys, tmp_path / "lot")) == list("5533")


def test_a_killed_sweep_resumes_without_its_flags(tmp_path):
    flags = ["--steps", "64", "--iterations", "25", "--sweep", "algo=ppo,vpg", "--seeds", "0-1"]
    assert train(tmp_path / "whole", *flags, "--jobs", "2") == 0
    lot = tmp_path / "lot"
    with subprocess.Popen(
        [*PROGRAM, "train", "CartPole-v1", "--out", lot, *flags], stderr=subprocess.PIPE
    ) as process:
        wait_for(lambda: rows_in(lot / "algo=ppo" / "seed-0") > 1, 120)
        process.kill()
        process.communicate(timeout=30)
    assert len(variants(lot)) < 4
    assert train(lot, "--resume", "--jobs", "2") == 0
    for name in variants(tmp_path / "whole"):
        assert_same_run(tmp_path / "whole" / name, lot / name)


def test_a_resume_adds_values_and_steps_but_changes_nothing_else(tmp_path):
    assert train(tmp_path, *SHORT, "--sweep", "clip=0.1", "--entropy", "0.5", "--seed", "3") == 0
    before = contents(tmp_path)
    for flags in (["--sweep", "clip=0.3"], ["--resume", "--sweep", "epochs=2"]):
        assert train(tmp_path, *flags) == 2
    assert train(tmp_path, "--resume", "--entropy", "0.2") == 2
    assert contents(tmp_path) == before
    assert train(tmp_path, "--resume", "--sweep", "clip=0.3") == 0
    assert train(tmp_path, "--resume", "--total-steps", "192") == 0
    found = {
        name: (own["entropy"], rows_in(tmp_path / name)) for name, own in variants(tmp_path).items()
    }
    assert found == {"clip=0.1/seed-3": (0.5, 3), "clip=0.3/seed-3": (0.5, 3)}


def test_a_values_text_stays_within_one_folder(tmp_path):
    values = ["../up", "A", "a", "x" * 300]
    assert train(tmp_path / "lot", *SHORT, "--sweep", f"tags.note={','.join(values)}") == 0
    found = variants(tmp_path / "lot")
    assert sorted(own["tags"]["note"] for own in found.values()) == values
    assert len({name.lower() for name in found if name.count("/") == 1}) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["clip"], "KEY=A,B,C"),
        (["clip=0.1,"], "KEY=A,B,C"),
        (["clip=0.1,none"], "must be given"),
        (["clipp=0.1"], "cannot be swept"),
        (["seed=1,2"], "cannot be swept"),
        (["wrapper=a:b"], "cannot be swept"),
        (["clip=0.1,-1"], "clip=-1.0: clip must be"),
        (["hidden_sizes=64,64"], "in brackets"),
        (["algo=ppo,sac"], "algo=sac: SAC needs"),
        (["clip=0.1", "--clip", "0.2"], "its own flag"),
        (["clip=0.1", "--sweep", "clip=0.2"], "more than once"),
        (["epochs=" + ",".join(map(str, range(1, 1002)))], "at most 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_message_before_any_run(flags, message, tmp_path, capsys):
    assert train(tmp_path / "lot", "--sweep", *flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "lot").exists()
