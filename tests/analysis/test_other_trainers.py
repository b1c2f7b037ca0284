"""Other trainers' logs, as tables and as TensorBoard's event files."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import DATA
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary import Writer
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

import baselines_fit as bf
from analysis.test_comparisons import drawn, labels, write_run  # noqa: F401
from analysis.test_show import shown
from baselines_fit.cli.main import main

# Each trainer's names for the return, the steps and the explained variance.
NAMES = {
    "Stable-Baselines3": (
        "rollout/ep_rew_mean",
        "time/total_timesteps",
        "train/explained_variance",
    ),
    "garage": (
        "Evaluation/AverageReturn",
        "TotalEnvSteps",
        "LinearFeatureBaseline/ExplainedVariance",
    ),
    "rlkit": ("evaluation/Average Returns", "exploration/num steps total", "trainer/QF1 Loss"),
    "RLlib": (
        "env_runners/episode_return_mean",
        "num_env_steps_sampled_lifetime",
        "learners/default_policy/vf_explained_var",
    ),
    "Spinning Up": ("AverageEpRet", "TotalEnvInteracts", "LossV"),
}
STEPS = 500 * np.arange(1, 9)


def write_table(folder, columns, **settings):
    folder.mkdir(parents=True)
    pd.DataFrame(columns).to_csv(folder / "progress.csv", index=False)
    if settings:
        (folder / "config.json").write_text(json.dumps(settings))
    return folder


def write_events(file, points, **settings):
    """Each point is a step, a tag and a value, and comes a second after the one before."""
    file.parent.mkdir(parents=True, exist_ok=True)
    entries = [(step, {"tag": tag, "simple_value": value}) for step, tag, value in points]
    if settings:
        table = "|param|value|\n|-|-|\n" + "\n".join(f"|{k}|{v}|" for k, v in settings.items())
        text = {"tag": "hyperparameters/text_summary", "tensor": make_tensor_proto([table])}
        entries.insert(0, (0, text))
    with file.open("wb") as stream:
        for number, (step, entry) in enumerate(entries):
            event = Event(wall_time=1e9 + number, step=step, summary={"value": [entry]})
            RecordWriter(stream).write(event.SerializeToString())
    return file


def test_all_trainers_share_a_panel(tmp_path, drawn, capsys):  # noqa: F811
    runs = tmp_path / "runs"
    for number, (returns, steps, other) in enumerate(NAMES.values()):
        write_table(runs / str(number), {returns: STEPS + number, other: 0.5, steps: STEPS})
    points = [(step, "charts/episodic_return", step + 5) for step in STEPS]
    points += [(step + 1, "losses/explained_variance", 0.5) for step in STEPS]
    write_events(runs / "5" / "events.out.tfevents.1", points, env_id="E-v0", seed=1)
    write_run(runs / "6", STEPS + 6, STEPS, env="E-v0", algo="ppo")

    assert labels(capsys, runs) == [*NAMES, "CleanRL", "baselines-fit"]
    returns, variances = drawn(runs).axes
    assert (returns.get_title(), returns.get_xlabel()) == ("Return", "Environment steps")
    for number, line in enumerate(returns.lines):
        np.testing.assert_array_equal(line.get_data(), [STEPS, STEPS + number])
    assert (len(returns.lines), len(variances.lines)) == (7, 4)
    assert len(drawn(runs, "--key", "AverageReturn").axes[0].lines) == 7
    assert "Warning" not in shown(capsys, runs)


def test_the_steps_of_a_monitor_file_and_a_log_without_any(drawn, capsys):  # noqa: F811
    monitor = DATA / "logs" / "sb3" / "monitor.csv"
    (line,) = drawn(monitor).axes[0].lines
    np.testing.assert_array_equal(line.get_xdata(), bf.read_log(monitor)["l"].cumsum())
    assert drawn(monitor, DATA / "logs" / "rllab").axes[0].get_xlabel() == "Episode or iteration"
    assert main(["plot", str(DATA / "logs" / "rllab"), "--x", "steps", "-o", "p.png"]) == 2
    assert "does not log its steps" in capsys.readouterr().err


def test_the_monitor_files_of_one_run_are_not_seeds(tmp_path, capsys, drawn):  # noqa: F811
    for seed, env in np.ndindex(2, 3):
        (folder := tmp_path / f"s{seed}").mkdir(exist_ok=True)
        rows = "".join(f"{time},10,{time}\n" for time in range(env, 6, 3))
        (folder / f"{env}.monitor.csv").write_text('#{"t_start": 1, "env_id": "E"}\nr,l,t\n' + rows)
    (group,) = shown(capsys, tmp_path, "--json")["groups"]
    assert group["runs"] == ["s0", "s1"]
    line = drawn(tmp_path / "s0").axes[0].lines[0]
    assert line.get_xydata().tolist() == [[10 * (time + 1), time] for time in range(6)]


def kinds_of_findings(capsys, run):
    return [each["kind"] for each in shown(capsys, run, "--json")["runs"][0]["findings"]]


@pytest.mark.parametrize("trainer", ["Stable-Baselines3", "garage", "RLlib"])
def test_negative_variance_is_found_under_any_name(trainer, tmp_path, capsys):
    key = NAMES[trainer][2]
    write_table(tmp_path / "table", {"Iteration": range(8), key: -2.5})
    points = [(step + k, tag, -2.5) for step in STEPS for k, tag in enumerate([key, "a", "b", "c"])]
    write_events(tmp_path / "events" / "events.out.tfevents.1", points)
    for run in tmp_path.iterdir():
        assert kinds_of_findings(capsys, run) == ["negative_variance"]


def test_addresses_do_not_part_seeds(tmp_path, capsys):
    for seed in range(3):
        settings = {
            "env_fn": f"<function <lambda> at 0x7f3a{seed}>",
            "helper": {f"<a.B object at 0x00007F{seed}>": {"size": 1}},
        }
        write_table(tmp_path / str(seed), {"AverageEpRet": STEPS}, seed=seed, **settings)
    assert labels(capsys, tmp_path) == ["all runs"]


@pytest.mark.parametrize("columns", [None, "80"])
def test_long_cells_fit_the_terminal(columns, tmp_path, capsys, monkeypatch):
    long = str([1.5] * 800)
    run = write_table(tmp_path / "r", {"episode_reward_mean": STEPS, "hist_stats/r": long}, a=long)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    if columns:
        monkeypatch.setenv("COLUMNS", columns)
    lines = shown(capsys, run.name).splitlines()
    assert max(map(len, lines)) <= int(columns or 120)
    assert len(lines) < 20
    assert shown(capsys, run, "--json")["runs"][0]["keys"]["hist_stats/r"]["last"] == long


@pytest.mark.parametrize("counts", [["Iteration"], ["TotalEnvSteps"], ["Epoch", "TotalSteps"], []])
def test_after_a_restore_the_later_rows_count(counts, tmp_path, capsys, drawn):  # noqa: F811
    iterations = np.array([0, 1, 2, 3, 4, 5, 3, 4, 5, 6]) + 1
    returns = [0, 1, 2, 99, 99, 99, 3, 4, 5, 6]
    run = tmp_path / "run"
    if counts:
        write_table(run, {**dict.fromkeys(counts, iterations), "AverageReturn": returns})
    else:
        points = [(i, "AverageReturn", value) for i, value in zip(iterations, returns, strict=True)]
        write_events(run / "events.out.tfevents.1", points[:6])
        write_events(run / "events.out.tfevents.2", points[6:])
    assert sorted(bf.read_log(run)["AverageReturn"]) == sorted(returns)
    assert "goes back from 6 to 4" in shown(capsys, run)
    assert shown(capsys, run, "--json")["runs"][0]["keys"]["AverageReturn"]["max"] == 6
    assert drawn(run).axes[0].lines[0].get_xydata().tolist() == [[i + 1, i] for i in range(7)]


@pytest.mark.parametrize(
    "columns",
    [
        {"time/iterations": [1, 2, 1, 2], "time/total_timesteps": [10, 20, 30, 40]},
        {"Epoch": [0, 0, 1, 1], "loss": 1},
    ],
)
def test_counts_that_repeat_without_a_restore(columns, tmp_path, capsys):
    (run,) = shown(capsys, write_table(tmp_path / "run", columns), "--json")["runs"]
    assert (run["rows"], run["findings"]) == (4, [])


def test_every_point_of_an_event_file_is_kept(tmp_path):
    points = [(step // 2, "many", step) for step in range(12_000)]
    points += [(7, "step", 0.1), (9, "other", np.inf)]
    log = bf.read_log(write_events(tmp_path / "events.out.tfevents.1", points))
    assert log["many"].tolist() == list(range(12_000))
    assert log["step"].tolist() == [step // 2 for step in range(12_000)]
    assert log.set_index("step")[["tag.step", "other"]].stack().dropna().to_dict() == {
        (7, "tag.step"): float(np.float32(0.1)),
        (9, "other"): np.inf,
    }


def test_scalars_that_are_written_as_tensors(tmp_path):
    writer = Writer(str(tmp_path))
    for step in range(3):
        writer.add_scalar("loss", step / 4, step)
    writer.close()
    assert bf.read_log(tmp_path)["loss"].tolist() == [0, 0.25, 0.5]


def test_our_own_events_after_a_resume(tmp_path, capsys):
    bf.train("CartPole-v1", tmp_path, iterations=3, steps=100, tensorboard=True)
    max(tmp_path.glob("checkpoints/*")).unlink()
    bf.train("CartPole-v1", tmp_path, iterations=4, resume=True, tensorboard=True)
    table, events = (shown(capsys, run, "--json") for run in (tmp_path, tmp_path / "tensorboard"))
    assert events["runs"][0]["rows"] == 4
    assert "restarted" not in kinds_of_findings(capsys, tmp_path / "tensorboard")
    assert events["groups"][0]["return"]["mean"] == pytest.approx(
        table["groups"][0]["return"]["mean"]
    )


@pytest.mark.slow
def test_a_real_stable_baselines3_run(tmp_path, capsys):
    sb3 = pytest.importorskip("stable_baselines3")
    model = sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0, device="cpu")
    model.set_logger(sb3.common.logger.configure(str(tmp_path), ["csv", "tensorboard"]))
    model.learn(640).logger.close()
    table = pd.read_csv(tmp_path / "progress.csv")
    (file,) = tmp_path.glob("events*")
    events = bf.read_log(file)
    assert events["step"].tolist() == table["time/total_timesteps"].tolist()
    assert {"rollout/ep_rew_mean", "train/explained_variance"} < set(events)
    for key in set(events) - {"step", "wall_time"}:
        np.testing.assert_array_equal(np.float32(events[key]), np.float32(table[key]))
    assert shown(capsys, file, "--json")["groups"][0]["return"]["runs"] == 1


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("cut", 0, "cut off or damaged"),
        ("flipped", 0, "cut off or damaged"),
        ("text", 2, "not an event file"),
        ("large", 2, "--max-bytes"),
        ("no extra", 2, "tensorboard extra"),
    ],
)
def test_a_bad_event_file_gets_one_message(fault, status, message, tmp_path, capsys, monkeypatch):
    file = write_events(tmp_path / "events.out.tfevents.1", [(s, "loss", s) for s in STEPS])
    data = file.read_bytes()
    damaged = {"cut": data[:-9], "flipped": data[:-9] + b"?" + data[-8:], "text": b"a,b\n" * 9}
    file.write_bytes(damaged.get(fault, data))
    if fault == "no extra":
        monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    limit = "100" if fault == "large" else "1M"
    assert main(["show", str(tmp_path), "--json", "--max-bytes", limit]) == status
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    if status == 0:
        assert json.loads(printed.out)["runs"][0]["keys"]["loss"]["last"] == STEPS[-2]


def test_monitors_are_joined_by_their_start_whatever_their_names(tmp_path, capsys):
    for name, start, times in (("env_1.", 100.5, [0, 2]), ("b-", 100, [0, 1]), ("", 103, [0])):
        rows = "".join(f"{start + time - 100},10,{time}\n" for time in times)
        header = f'#{{"t_start": {start}, "env_id": "E"}}\nr,l,t\n'
        (tmp_path / f"{name}monitor.csv").write_text(header + rows)
    log = bf.read_log(tmp_path)
    assert log["t"].tolist() == log["r"].tolist() == [0, 0.5, 1, 2.5, 3]
    (group,) = shown(capsys, tmp_path, "--json")["groups"]
    assert (len(group["runs"]), group["return"]["length"]) == (1, 50)


def test_rsl_rl_counts_iterations_and_in_some_tags_seconds(tmp_path, drawn):  # noqa: F811
    points = []
    for number in range(6):
        speed = {"total_fps": int(98304 / 0.75), "collection time": 0.5, "learning_time": 0.25}
        points += [(number, f"Perf/{name}", value) for name, value in speed.items()]
        points += [(number, "Train/mean_reward", number)]
        points += [(number // 2, "Train/mean_reward/time", number)]
    write_events(tmp_path / "events.out.tfevents.1", points)

    def curve(*flags):
        (axes,) = drawn(tmp_path, *flags).axes
        assert axes.lines[0].get_ydata().tolist() == list(range(6))
        return axes.get_xlabel(), axes.lines[0].get_xdata().tolist()

    assert curve() == ("Environment steps", [98304 * (number + 1) for number in range(6)])
    for key in ("Train/mean_reward", "Train/mean_reward/time"):
        assert curve("--x", "iteration", "--key", key) == ("Iteration", list(range(6)))


@pytest.mark.parametrize("form", ["download", "events"])
def test_a_step_of_unknown_meaning_is_called_a_step(form, tmp_path, drawn):  # noqa: F811
    if form == "download":
        rows = "".join(f"{1e9 + n},{step},{n}\n" for n, step in enumerate(STEPS))
        (file := tmp_path / "run-tag-loss.csv").write_text("Wall time,Step,Value\n" + rows)
    else:
        file = write_events(tmp_path / "tfevents", [(s, "Value", n) for n, s in enumerate(STEPS)])
    (axes,) = drawn(file).axes
    assert (axes.get_title(), axes.get_xlabel()) == ("Value", "Step")
    assert axes.lines[0].get_xdata().tolist() == STEPS.tolist()
    assert drawn(file, "--x", "time").axes[0].lines[0].get_xdata().tolist() == list(range(8))


@pytest.mark.parametrize(
    ("iterations", "clock"),
    [
        ([1, 2, 1, 2], [2, 4, 2, 4]),
        ([1, 1, 1, 1], [2, 2, 2, 2]),
        ([1, None, 3, 1], [2, None, 6, 2]),
    ],
)
def test_several_calls_of_learn_have_one_clock(iterations, clock, tmp_path, drawn):  # noqa: F811
    columns = {"time/iterations": iterations, "time/time_elapsed": clock}
    columns |= {"time/total_timesteps": STEPS[:4], "rollout/ep_rew_mean": range(4)}
    run = write_table(tmp_path / "run", columns)
    for axis, expected in (("time", [2, 4, 6, 8]), ("iteration", [1, 2, 3, 4])):
        assert drawn(run, "--x", axis).axes[0].lines[0].get_xdata().tolist() == expected


def test_a_small_file_of_many_keys_does_not_become_a_huge_table(tmp_path):
    (tmp_path / "log.json").write_text("".join(f'{{"{key}": 1}}\n' for key in range(1000)))
    events = write_events(tmp_path / "tfevents", [(key, str(key), 1) for key in range(1000)])
    for file in (tmp_path / "log.json", events):
        with pytest.raises(ValueError, match="over the limit"):
            bf.read_log(file, max_bytes=2**20)


def rsl_rl_6(number, steps, value):
    speed = {"steps_per_second": int(500 / 0.03), "collection_time": 0.02, "learning_time": 0.01}
    points = [(number, f"Performance/{name}", own) for name, own in speed.items()]
    return [
        *points,
        (number, "Training/mean_reward", value),
        (0, "Training/mean_reward/time", value),
    ]


def tianshou(key):
    return lambda number, steps, value: [
        (steps, key, value),
        (steps // 10, "update/loss", 0.5),
        (number, "info/best_reward", value),
    ]


@pytest.mark.parametrize(
    ("trainer", "points"),
    [
        ("rsl_rl", rsl_rl_6),
        ("Tianshou", tianshou("training/returns_stat/mean")),
        ("Tianshou", tianshou("train/returns_stat/mean")),
        ("Tianshou", tianshou("test/reward")),
        ("skrl", lambda number, steps, value: [(steps, "Reward / Total reward (mean)", value)]),
    ],
)
def test_the_returns_and_steps_of_events(trainer, points, tmp_path, capsys, drawn):  # noqa: F811
    steps = 500 * np.arange(1, 31)
    returns = np.minimum(steps / 50, 200) * np.random.default_rng(0).uniform(0.6, 1.4, 30).round(1)
    written = [
        p for n, pair in enumerate(zip(steps, returns, strict=True)) for p in points(n, *pair)
    ]
    write_events(tmp_path / "run" / "events.out.tfevents.1", written)
    report = shown(capsys, tmp_path, "--json", "--group-by", "trainer")
    assert report["groups"][0]["label"] == trainer
    assert (report["runs"][0]["learning"]["verdict"], report["runs"][0]["rows"]) == ("learned", 30)
    assert report["runs"][0]["findings"] == []
    (axes,) = drawn(tmp_path).axes
    assert axes.get_xlabel() == "Environment steps"
    np.testing.assert_allclose(axes.lines[0].get_data(), [steps, returns], rtol=1e-6)


@pytest.mark.parametrize("table", ["", "\ufeff\n", "time/fps,rollout/ep_rew_mean\n"])
@pytest.mark.parametrize("below", ["", "tb/PPO_1"])
def test_events_stand_in_for_a_table_without_rows(table, below, tmp_path, capsys):
    (tmp_path / "progress.csv").write_text(table)
    assert len(bf.read_log(tmp_path)) == 0
    write_events(tmp_path / below / "events.out.tfevents.1", [(s, "loss", s) for s in STEPS])
    (tmp_path / "monitor.csv").write_text('#{"t_start": 1}\nr,l,t\n')
    (tmp_path / "params.json").write_text('{"rate": 2}')
    assert bf.read_log(tmp_path)["loss"].tolist() == STEPS.tolist()
    assert shown(capsys, tmp_path, "--json")["runs"][0]["settings"] == {"rate": 2}


@pytest.mark.parametrize(
    ("axis", "label"),
    [("Step", "Step"), ("global_step", "Environment steps"), ("env_step", "Env_step")],
)
def test_a_chart_from_weights_and_biases(axis, label, tmp_path, capsys, drawn):  # noqa: F811
    returns = {"calm-sun-1": STEPS / 10, "ppo - v2": np.where(STEPS % 1000, np.nan, STEPS / 20)}
    columns = {axis: STEPS}
    for run, values in returns.items():
        keys = {} if axis == "Step" else {"_step": STEPS + 0 * values}
        for key, own in (keys | {"charts/episodic_return": values}).items():
            columns |= {f"{run} - {key}{ending}": own for ending in ("", "__MIN", "__MAX")}
    pd.DataFrame(columns).to_csv(file := tmp_path / "wandb_export.csv", index=False, quoting=1)

    assert labels(capsys, file) == list(returns)
    assert bf.read_log(file)["run"].tolist() == ["calm-sun-1"] * 8 + ["ppo - v2"] * 4
    (axes,) = drawn(file).axes
    assert (axes.get_title(), axes.get_xlabel()) == ("charts/episodic_return", label)
    np.testing.assert_array_equal(axes.lines[0].get_data(), [STEPS, STEPS / 10])
    np.testing.assert_array_equal(axes.lines[1].get_data(), [STEPS[1::2], STEPS[1::2] / 20])
