"""A command never ends well without its job done, hides an error, or replaces another's file."""

import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import traceback

import numpy as np
import pytest
from helpers import ROOT, assert_same_state, python

import baselines_fit as bf
from baselines_fit.cli.main import main

SHORT = ["--steps", "32", "--envs", "1", "--iterations", "3"]


@pytest.fixture(autouse=True)
def workers_get_the_variables():
    """A fork server, which Python 3.14 made the default, keeps those that it began with."""
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method.replace("forkserver", "spawn"), force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


def training(env, out, *flags):
    return ["train", env, "--out", str(out), *SHORT, *flags]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    assert main(training("CartPole-v1", run)) == 0
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    ("error", "flags"),
    [
        ("BrokenPipeError", []),
        ("ValueError", []),
        ("SystemExit", []),
        ("ValueError", ["--env-arg", "when=init"]),
        ("ValueError", ["--workers", "2", "--iterations", "4"]),
        ("KeyError", ["--workers", "2", "--iterations", "4"]),
    ],
)
def test_an_environments_error_keeps_its_traceback(error, flags, tmp_path, monkeypatch):
    command = training("environments:Breaking-v0", tmp_path / "run", *flags)
    with monkeypatch.context() as patch:
        patch.setenv("BREAK", error)
        with pytest.raises(Exception) as raised:  # noqa: PT011
            main(command)
    text = "".join(traceback.format_exception(raised.value))
    assert "in raise_if" in text
    assert error in text
    assert main([*command, "--resume"]) == 0
    assert main(training("environments:Breaking-v0", tmp_path / "whole", *flags)) == 0
    assert_same_state(bf.load(tmp_path / "run"), bf.load(tmp_path / "whole"))


def test_one_of_several_runs_prints_its_traceback(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("BREAK", "ValueError")
    assert main(training("environments:Breaking-v0", tmp_path, "--seeds", "0")) == 1
    assert "in raise_if" in capfd.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ["--env-arg", "gravity=3"],
        ["--env-arg", "g=high"],
        ["--wrapper", "gymnasium.wrappers:FrameStackObservation(stack_size=0)"],
        ["--wrapper", "gymnasium.wrappers:FrameStackObservation"],
        ["--wrapper", "absent:Wrapper"],
    ],
)
def test_bad_input_that_gymnasium_finds_gets_one_line(flags, tmp_path, capsys):
    assert main(training("Pendulum-v1", tmp_path, *flags)) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_run_that_never_updated_has_failed(tmp_path, capsys):
    assert main(training("environments:Blind-v0", tmp_path)) == 1
    assert "every fit was rolled back" in capsys.readouterr().err
    assert main(["evaluate", str(tmp_path), "--env", "environments:Blind-v0"]) == 1
    assert main(["plot", str(tmp_path), "--key", "AverageReturn", "-o", "p.png"]) == 2


def test_a_run_outlives_the_reader_of_its_warnings(tmp_path):
    command = training("environments:Grumbling-v0", tmp_path)
    unread, stream = os.pipe()
    os.close(unread)
    program = [sys.executable, "-m", "baselines_fit", *command]
    subprocess.run(program, stderr=stream, stdout=stream, cwd=ROOT / "tests")
    os.close(stream)
    assert (tmp_path / "policy.npz").exists()


@pytest.mark.parametrize("flags", [["--envs", "8"], ["--workers", "2"], ["--seeds", "0-1"]])
def test_gymnasiums_warning_is_said_once_as_plain_text(flags, tmp_path, capfd):
    assert main(training("environments:Grumbling-v0", tmp_path, *flags)) == 0
    (line,) = capfd.readouterr().err.splitlines()
    assert line == "baselines-fit: warning: It grumbles"


def test_a_disabled_compiler_is_named(tmp_path):
    code = "import sys; from baselines_fit.cli.main import main; sys.stderr = sys.stdout; main()"
    said = python(code, *training("CartPole-v1", tmp_path / "run"), NUMBA_DISABLE_JIT="1")
    assert said.startswith("baselines-fit: error: NUMBA_DISABLE_JIT is set")
    assert not (tmp_path / "run").exists()


def test_a_whole_policy_serves_when_no_checkpoint_does(run, capsys):
    for file in run.glob("checkpoints/*"):
        file.write_bytes(file.read_bytes()[:100])
    assert main(["evaluate", str(run)]) == 0
    assert "no checkpoint could be read" in capsys.readouterr().err
    (run / "policy.npz").unlink()
    (run / "model.npz").unlink()
    assert main(["evaluate", str(run)]) == 2


@pytest.mark.parametrize("kept", [[], ["variant.json"]])
@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_folder_with_a_policy_is_not_trained_over(kept, flags, finished, tmp_path):
    for name in ("policy.npz", *kept):
        shutil.copy(finished / name, tmp_path)
    assert main(training("CartPole-v1", tmp_path, *flags)) == 2
    assert (tmp_path / "policy.npz").read_bytes() == (finished / "policy.npz").read_bytes()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["predict", str(ROOT / "examples/cartpole.npz"), "-o"], "values.csv"),
        (["plot", "-o"], "p.png"),
        (["plot", "-o"], "p.pdf"),
        (["plot", "-o"], "p.svg"),
        (["export", "-o"], "p.onnx"),
        (["evaluate", "--episodes", "1", "--video"], "v.mp4"),
    ],
)
def test_a_command_replaces_only_what_it_made(command, name, run, capsys):
    file, log = run / name, (run / "progress.csv").read_bytes()
    arguments = [command[0], str(run), *command[1:], str(file)]
    file.touch()
    assert main(arguments) == main(arguments) == 0
    file.write_bytes(log)
    assert main(arguments) == 2
    assert "did not make it" in capsys.readouterr().err
    assert file.read_bytes() == log


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a file"):
        bf.save(bf.ZeroBaseline(3), pipe)
    assert pipe.is_fifo()


def test_a_tables_predictions_are_replaced_but_not_a_table_that_has_them(tmp_path):
    rows = np.random.default_rng(0).random((30, 3))
    np.savetxt(table := tmp_path / "t.csv", rows, delimiter=",", header='a,"b, c",y', comments="")
    run, out = str(tmp_path / "run"), tmp_path / "out.csv"
    targets = ["--target", "b, c", "--target", "y"]
    assert main(["fit", str(table), "--out", run, "--epochs", "1", *targets]) == 0
    command = ["predict", run, str(table), "-o", str(out)]
    assert main(command) == main(command) == 0
    out.write_text("y_mean,y_std\n2,3\n")
    assert main(command) == 2
    table.write_text("a,y\n,1\n")
    assert main(command[:3]) == 2


def test_a_part_that_is_text_is_named_with_the_flag_that_leaves_it_out(tmp_path, capsys):
    command = training("environments:Spaced-v0", tmp_path, "--env-arg", "kind=text")
    assert main(command) == 2
    said = capsys.readouterr().err
    assert "part 'mission' is a Text" in said
    assert main([*command, *shlex.split(said.split("in train with ")[1].split(", or in")[0])]) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env-arg", "kind=states"], "discrete observations may be at most 262,144"),
        (["--env-arg", "kind=image"], "observation may be at most 8,388,608"),
        (["--env-arg", "kind=actions"], "choices may be at most 262,144"),
        (["--envs", "1e7"], "envs may be at most 65,536"),
        (["--workers", "1e5"], "workers may be at most 1,024"),
        (["--epochs", "1e9"], "epochs may be at most 1,000"),
        (["--hidden-sizes", "100000,100000"], "parameters may be at most 268,435,456"),
        (["--steps", "1e12"], "lower steps"),
    ],
)
def test_input_past_a_limit_is_refused(flags, message, tmp_path, capsys):
    kind = [] if "--env-arg" in flags else ["--env-arg", "kind=plain"]
    assert main(training("environments:Spaced-v0", tmp_path / "run", *kind, *flags)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
