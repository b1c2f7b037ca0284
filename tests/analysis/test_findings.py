"""Runs that went wrong in ways that a table of their figures does not show."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import baselines_fit as bf
from analysis.test_comparisons import drawn, labels  # noqa: F401
from analysis.test_other_trainers import kinds_of_findings, write_events, write_table
from analysis.test_show import shown
from baselines_fit.cli.main import main

NAN = np.nan
ROWS = np.arange(12)


def written(folder, form, columns):
    """Write a log in which None is a value that was not logged."""
    rows = pd.DataFrame(columns, dtype=object).to_dict("records")
    rows = [{key: value for key, value in row.items() if value is not None} for row in rows]
    if form == "events":
        points = [(step, *pair) for step, row in enumerate(rows) for pair in row.items()]
        return write_events(folder / "events.out.tfevents.1", points)
    if form == "json":
        lines = map(json.dumps, rows)
    else:
        cells = ([str(row.get(key, "")) for key in columns] for row in rows)
        lines = map(",".join, [columns, *cells])
    (file := folder / f"progress.{form}").write_text("\n".join(lines) + "\n")
    return file


@pytest.mark.parametrize("form", ["csv", "json", "events"])
@pytest.mark.parametrize("key", ["train/value_loss", "LossV", "trainer/QF1 Loss", "Loss/surrogate"])
@pytest.mark.parametrize(
    ("losses", "iterations"),
    [
        ([0.5] * 8 + [NAN] * 4, [8, 9, 10, 11]),
        ([0.5] * 11 + [NAN], [11]),
        ([NAN] * 12, list(range(12))),
        ([0.5] * 5 + [np.inf] + [0.5] * 6, [5]),
        ([0.5] * 2 + [NAN] * 4 + [0.5] * 6, [2, 3, 4, 5]),
        ([NAN] * 4 + [0.5] * 8, None),
        ([0.5] * 11 + [None], None),
        ([0.5, None, None, None] * 3, None),
    ],
    ids=[
        "turns",
        "last",
        "always",
        "infinite",
        "recovers",
        "warm-up",
        "last unlogged",
        "now and then",
    ],
)
def test_losses_that_are_not_finite(form, key, losses, iterations, tmp_path, capsys):
    log = written(tmp_path, form, {"Epoch": ROWS.tolist(), key: losses, "other": 1.5})
    findings = shown(capsys, log, "--json")["runs"][0]["findings"]
    expected = [] if iterations is None else [("not_finite", key, iterations)]
    assert [(each["kind"], each["key"], each["iterations"]) for each in findings] == expected


def test_losses_that_were_saved_as_empty_cells(tmp_path, capsys):
    losses = np.where(ROWS < 7, 0.5, NAN)
    run = write_table(tmp_path / "run", {"Epoch": ROWS, "LossPi": losses, "LossV": losses})
    assert "LossPi: the loss is not finite in iterations 7-11. Nor is LossV." in shown(capsys, run)
    phases = write_table(tmp_path / "phases", {"Epoch": ROWS, "bc_loss": losses, "loss": 0.5})
    assert kinds_of_findings(capsys, phases) == []


def test_a_charts_losses_that_turn_nan(tmp_path, capsys):
    rows = "".join(f"{step},{loss},{loss},{loss}\n" for step, loss in enumerate([1, 1, "", "NaN"]))
    (tmp_path / "chart.csv").write_text("Step,a - loss,a - loss__MIN,a - loss__MAX\n" + rows)
    assert "loss: the loss is not finite in step 3." in shown(capsys, tmp_path / "chart.csv")


def test_a_study_with_a_seed_that_has_not_begun_is_unfinished(tmp_path, capsys):
    flags = ["--steps", "32", "--iterations", "1", "--seeds", "0-1", "--out", str(tmp_path)]
    assert main(["train", "CartPole-v1", *flags]) == 0
    assert "unfinished" not in shown(capsys, tmp_path)
    shutil.rmtree(tmp_path / "seed-1")
    assert "seed-1 has not begun" in " ".join(shown(capsys, tmp_path).split())


@pytest.mark.parametrize("key", ["ExplainedVariance", "train/explained_variance"])
@pytest.mark.parametrize(
    ("course", "kinds"), [([0, 0], ["nothing_explained"]), ([0, 0, 0.8], []), ([0.8, 0, 0], [])]
)
def test_a_baseline_that_explains_nothing(key, course, kinds, tmp_path, capsys):
    levels = np.interp(np.linspace(0, len(course) - 1, 40), range(len(course)), course)
    explained = levels + np.random.default_rng(0).normal(0, 0.015, 40)
    assert kinds_of_findings(capsys, write_table(tmp_path / "run", {key: explained})) == kinds


class KilledError(Exception):
    pass


def test_a_run_that_stopped_part_way_is_unfinished(tmp_path, capsys):
    def train(stop=None, **settings):
        def callback(row, policy):
            if row["Iteration"] == stop:
                raise KilledError
            return row["Iteration"] == 17

        bf.train("CartPole-v1", tmp_path, resume=True, callback=callback, seed=0, **settings)

    with pytest.raises(KilledError):
        train(12, iterations=14, steps=256)
    first_line = shown(capsys, tmp_path).splitlines()[0]
    assert first_line.startswith("The run is unfinished: it has done 12 of its 14 iterations.")
    train()
    assert "unfinished" not in shown(capsys, tmp_path)
    with pytest.raises(KilledError):
        train(15, iterations=20)
    assert "unfinished" in kinds_of_findings(capsys, tmp_path)
    train()  # The callback ends it.
    assert "unfinished" not in shown(capsys, tmp_path)


@pytest.mark.parametrize(
    ("env", "settings", "said", "unsaid"),
    [
        ("MountainCarContinuous-v0", {"algo": "sac"}, "longer", ["SAC", "masks"]),
        ("MountainCarContinuous-v0", {"algo": "ppo"}, "SAC", ["masks"]),
        ("CartPole-v1", {}, "masks", ["SAC"]),
        ("CartPole-v1", {"algo": "trpo"}, "step_size", ["learning_rate"]),
    ],
)
def test_advice_fits_the_run(env, settings, said, unsaid, tmp_path, capsys):
    bf.train(env, tmp_path, iterations=1, steps=64, **settings)
    course = [-50, -50, -1] if said != "step_size" else [20, 400, 20, 20]
    returns = np.interp(np.linspace(0, len(course) - 1, 40), range(len(course)), course)
    log = pd.DataFrame({"AverageReturn": returns, "AverageLength": 999})
    log.assign(NumTrajs=10, StdReturn=1).to_csv(tmp_path / "progress.csv", index=False)
    (finding,) = shown(capsys, tmp_path, "--json")["runs"][0]["findings"]
    assert said in finding["advice"]
    assert not [word for word in unsaid if word in finding["advice"]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    bf.train("CartPole-v1", folder, iterations=4, steps=128, evaluate_every=256, seed=0)
    return folder


def test_show_leads_with_ten_keys(trained, capsys):
    def keys(*flags):
        lines = shown(capsys, trained, *flags).splitlines()
        return [line.split()[0] for line in lines if line.split()[0] in logged]

    logged = list(bf.read_log(trained))
    assert keys("--all") == logged
    assert len(keys()) == 10
    assert {"AverageReturn", "EvalReturn", "ExplainedVariance", "policy_Entropy"} < set(keys())


def test_a_log_with_a_header_and_no_rows(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "progress.csv").write_text((trained / "progress.csv").read_text().split()[0] + "\n")
    assert "no rows" in shown(capsys, run)
    assert "amiss" not in shown(capsys, run)
    assert "no rows yet in the log of run" in shown(capsys, run, trained)
    assert main(["plot", str(run), "-o", str(tmp_path / "p.png")]) == 2
    assert "no numbers to plot" in capsys.readouterr().err


def test_a_task_with_and_without_its_module_is_one(trained, tmp_path, capsys):
    named = "gymnasium.envs:CartPole-v1"
    bf.train(named, tmp_path, iterations=4, steps=128, evaluate_every=256, seed=1)
    assert labels(capsys, tmp_path, trained) == ["all runs"]
    assert len(bf.train("CartPole-v1", tmp_path, iterations=5, resume=True).log) == 1


def test_a_plot_marks_few_points_and_has_a_short_legend(trained, tmp_path, drawn):  # noqa: F811
    other = tmp_path / "other"
    bf.train("CartPole-v1", other, algo="trpo", iterations=3, steps=100, evaluate_every=150)
    log = bf.read_log(other).assign(SuccessRate=0.5)
    log.to_csv(other / "progress.csv", index=False)
    picture = drawn(trained, other)
    titles = [axes.get_title() for axes in picture.axes]
    assert titles == ["EvalReturn", "SuccessRate", "ExplainedVariance"]
    assert [line.get_marker() for line in picture.axes[0].lines] == ["o", "o"]
    assert [text.get_text() for text in picture.legends[0].texts] == ["algo=ppo", "algo=trpo"]
