"""From runs to a result: scores, intervals, verdicts and the plots of groups."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from analysis.test_show import shown
from baselines_fit.analysis import plots, statistics
from baselines_fit.cli.main import main


def write_run(folder, returns, steps=None, **settings):
    folder.mkdir(parents=True)
    rows = np.arange(len(returns))
    steps = 1000 * (rows + 1) if steps is None else steps
    columns = {"Iteration": rows, "TotalSteps": steps, "AverageReturn": returns}
    pd.DataFrame({**columns, "IterationTime": 0.5}).to_csv(folder / "progress.csv", index=False)
    (folder / "variant.json").write_text(json.dumps(settings))


def write_group(folder, levels, **settings):
    for seed, level in enumerate(levels):
        write_run(folder / str(seed), np.full(20, level), seed=seed, **settings)


@pytest.mark.parametrize(
    "distribution", [scipy.stats.norm(), scipy.stats.lognorm(1)], ids=["normal", "skewed"]
)
@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("strata", [1, 3])
def test_intervals_cover_as_often_as_they_say(distribution, seeds, strata):
    truth = distribution.expect(
        lb=distribution.ppf(0.25), ub=distribution.ppf(0.75), conditional=True
    )
    low, high = statistics.interval(distribution.rvs((strata, 5000, seeds), random_state=0))
    assert np.mean((low < truth) & (truth < high)) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize("name", ["seed", "algo.seed", None])
def test_runs_that_repeat_each_other_are_one_sample(name, tmp_path, capsys, drawn):
    for rate, copy in np.ndindex(2, 4):
        # With one seed, runs may still differ a little. Without any, only copies are known.
        returns = 10 * rate + np.arange(20) + (copy / 100 if name else 0)
        write_run(tmp_path / f"{rate}-{copy}", returns, rate=rate, **({name: 0.0} if name else {}))
    report = shown(capsys, tmp_path, "--json")
    assert {each["verdict"] for each in report["comparisons"]} == {"too few seeds"}
    scores = report["groups"][0]["return"]
    assert (scores["runs"], scores["seeds"], scores["mean"]["low"]) == (4, 1, None)
    assert scores["mean"]["iqm"] == pytest.approx(9.515 if name else 9.5)
    assert "count once" in shown(capsys, tmp_path)
    assert not drawn(tmp_path).axes[0].collections


@pytest.mark.parametrize("seeds", [4, 10])
def test_groups_that_are_alike_are_seldom_called_different(seeds):
    trials = np.random.default_rng(0).normal(size=(300, 2, 1, seeds))
    p_values = [statistics.probability_of_beating(*pair)[1] for pair in trials]
    assert 0.01 <= np.mean(np.less(p_values, statistics.LEVEL)) <= 0.08


def test_the_probability_is_mann_and_whitneys():
    first, second = np.random.default_rng(0).normal(size=(2, 8)) + np.array([[1], [0]])
    expected = scipy.stats.mannwhitneyu(first, second[:6], method="exact")
    probability, p_value = statistics.probability_of_beating([first], [second[:6]])
    assert probability == pytest.approx(expected.statistic / 48)
    assert p_value == pytest.approx(expected.pvalue, abs=0.01)
    assert statistics.probability_of_beating([np.ones(5)], [np.ones(5)]) == (0.5, 1)


def test_a_groups_scores_are_interquartile_means(tmp_path, capsys):
    returns = np.random.default_rng(0).normal(size=(9, 50)).cumsum(axis=1)
    for seed, own in enumerate(returns):
        write_run(tmp_path / str(seed), own, seed=seed)
    report = shown(capsys, tmp_path, "--json")
    (group,) = report["groups"]
    for name, rows in [("mean", returns), ("last_tenth", returns[:, -5:])]:
        score = group["return"][name]
        assert score["iqm"] == pytest.approx(scipy.stats.trim_mean(rows.mean(axis=1), 0.25))
        assert rows.mean(axis=1).min() < score["low"] < score["iqm"] < score["high"]
    assert group["last"]["AverageReturn"]["max"] == pytest.approx(returns[:, -1].max())
    backwards = shown(capsys, *sorted(tmp_path.iterdir(), reverse=True), "--json")
    assert backwards["groups"][0]["return"] == group["return"]


def test_a_return_stands_for_the_steps_since_the_one_before(tmp_path, capsys):
    write_run(tmp_path / "run", [np.nan, np.nan, 10, 50, np.nan], [100, 200, 300, 400, 500])
    scores = shown(capsys, tmp_path, "--json")["groups"][0]["return"]
    assert scores["mean"] == {"iqm": 20, "low": None, "high": None}
    assert scores["last_tenth"]["iqm"] == 50


@pytest.mark.parametrize(
    ("others", "probability", "verdict"),
    [
        ([5, 6, 7, 8], 1, "beyond the noise"),
        ([1.5, 2.5, 3.5, 4.5], 10 / 16, "within the noise"),
        ([50, 60, 70], 1, "too few seeds"),
    ],
)
def test_the_verdict(others, probability, verdict, tmp_path, capsys):
    write_group(tmp_path / "a", [1, 2, 3, 4], rate=1)
    write_group(tmp_path / "b", others, rate=2)
    comparisons = shown(capsys, tmp_path, "--json")["comparisons"]
    assert [each["score"] for each in comparisons] == ["mean", "last_tenth"]
    for each in comparisons:
        assert (each["first"], each["second"], each["verdict"]) == ("rate=2", "rate=1", verdict)
        assert each["probability"] == pytest.approx(probability)
    assert shown(capsys, tmp_path).count(verdict) == 2


def test_of_many_groups_only_the_leader_is_compared(tmp_path, capsys):
    for rate, level in enumerate([1, 2, 9, 3, 4, 5]):
        write_group(tmp_path / str(rate), [level], rate=rate)
    comparisons = shown(capsys, tmp_path, "--json")["comparisons"]
    pairs = {(each["first"], each["second"]) for each in comparisons}
    assert pairs == {("rate=2", f"rate={rate}") for rate in (0, 1, 3, 4, 5)}


def test_runs_at_a_ceiling_tie_whatever_their_batch_size(tmp_path, capsys):
    for batch in (700, 2100):
        steps = np.arange(batch, 63_001, batch)
        for seed in range(5):
            returns = np.full(len(steps), 500.0)
            write_run(tmp_path / f"{batch}-{seed}", returns, steps, seed=seed, batch=batch)
    comparisons = shown(capsys, tmp_path, "--json")["comparisons"]
    assert [each["probability"] for each in comparisons] == [0.5, 0.5]


@pytest.fixture
def two_environments(tmp_path):
    for env, scale in [("Small-v0", 1), ("Large-v0", 1000)]:
        write_group(tmp_path / f"a{env}", scale * np.arange(3), env=env, algo="a")
        write_group(tmp_path / f"b{env}", scale * np.arange(3, 6), env=env, algo="b")
    return tmp_path


def test_environments_are_strata(two_environments, capsys):
    report = shown(capsys, two_environments, "--json")
    assert len(report["groups"]) == 4
    means = {each["label"]: each["return"]["mean"] for each in report["across_environments"]}
    assert {label: mean["iqm"] for label, mean in means.items()} == pytest.approx(
        {"algo=a": 0.2, "algo=b": 0.8}
    )
    # Three seeds cannot tell in one environment, but they can in two.
    assert report["comparisons"][0]["verdict"] == "beyond the noise"
    assert report["comparisons"][0]["probability"] == pytest.approx(1)
    by_algo = shown(capsys, two_environments, "--json", "--group-by", "algo")["groups"]
    assert by_algo[0]["return"]["mean"] == means["algo=a"]
    # Were runs drawn across the strata, the mean of 0s and 1s would vary.
    assert statistics.interval([np.zeros(4), np.ones(4)]) == (0.5, 0.5)


@pytest.mark.parametrize("ending", ["rows", "returns"])
def test_groups_are_compared_over_the_same_steps(ending, tmp_path, capsys):
    for name, lengths in {"short": [20, 20, 20, 5], "long": [100] * 4}.items():
        for seed, length in enumerate(lengths):
            returns = np.where(np.arange(100) < length, np.arange(100), np.nan)
            logged = returns[:length] if ending == "rows" else returns
            write_run(tmp_path / f"{name}{seed}", logged, seed=seed, kind=name)
    report = shown(capsys, tmp_path, "--json")
    means = [group["return"]["mean"]["iqm"] for group in report["groups"]]
    assert means == pytest.approx([49.5, 9.5])
    assert report["not_scored"] == ["short3"]
    (cut,) = report["comparisons"][0]["cuts"]
    assert cut["length"] == (20_000 if ending == "rows" else 21_000)
    assert report["comparisons"][0]["probability"] == (0.5 if ending == "rows" else 1)
    text = shown(capsys, tmp_path)
    assert f"their first {cut['length']:,} steps" in text
    assert re.search("not scored.*short3", text)


@pytest.mark.parametrize("returns", [[], [np.nan], [3.0]])
def test_a_run_that_has_just_begun_changes_no_verdict(returns, tmp_path, capsys):
    for seed in range(4):
        write_run(tmp_path / f"a{seed}", [0, 5 + seed], seed=seed, kind="a")
        write_run(tmp_path / f"b{seed}", [0, seed], seed=seed, kind="b")
    before = shown(capsys, tmp_path, "--json")["comparisons"]
    write_run(tmp_path / "c", returns, kind="c")
    assert shown(capsys, tmp_path, "--json")["comparisons"][:2] == before
    assert before[0]["verdict"] == "beyond the noise"
    assert "Warning" not in shown(capsys, tmp_path / "c")


def test_rows_are_not_compared_with_steps(tmp_path, capsys):
    write_group(tmp_path / "a", range(4), kind="a")
    for seed in range(4):
        write_run(tmp_path / f"b{seed}", [9.0], [np.nan], seed=seed, kind="b")
    assert shown(capsys, tmp_path).count("There is no verdict") == 2


def test_an_algorithm_is_one_group_across_kinds_of_action(tmp_path, capsys):
    for algo, std in [("ppo", 0.4), ("trpo", 1.0)]:
        for env, own_std in [("Box-v0", std), ("Discrete-v0", None)]:
            settings = {"command": "train", "algo": algo, "env": env, "init_std": own_std}
            write_group(tmp_path / algo / env, [1, 2], **settings)
    pooled = shown(capsys, tmp_path, "--json")["across_environments"]
    assert [group["label"] for group in pooled] == ["algo=ppo", "algo=trpo"]


def labels(capsys, *arguments):
    return [group["label"] for group in shown(capsys, *arguments, "--json")["groups"]]


def test_folders_tell_apart_what_the_settings_do_not(tmp_path, capsys):
    for name in ("after", "before"):
        write_group(tmp_path / "code" / name, [1, 2])
    assert labels(capsys, tmp_path / "code") == ["after", "before"]
    for seed in range(4):
        write_run(tmp_path / "days" / str(seed // 2) / str(seed), [1], seed=seed)
    assert labels(capsys, tmp_path / "days") == ["all runs"]
    for seed, name in np.ndindex(2, 2):
        write_run(tmp_path / "flat" / f"{name}-{seed}", [1], seed=seed, exp_name=f"script{name}")
    assert labels(capsys, tmp_path / "flat") == ["script0", "script1"]


def test_tags_group_runs_and_a_setting_that_a_release_lacked_does_not(tmp_path, capsys):
    write_run(tmp_path / "0", [1], command="train", seed=0)
    new = {"command": "train", "envs": 1, "hidden_sizes": [64, 64], "learning_rate": None}
    write_run(tmp_path / "1", [1], seed=1, **new)
    write_run(tmp_path / "2", [1], seed=2, tags={"idea": "x"}, **new)
    assert labels(capsys, tmp_path) == ["the others", "tags.idea=x"]
    assert labels(capsys, tmp_path, "--group-by", "idea") == ["the others", "tags.idea=x"]


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """A function that runs plot, and gives Matplotlib's figure."""
    pictures = []
    picture = plots._picture
    monkeypatch.setattr(plots, "_picture", lambda *a: pictures.append(picture(*a)) or pictures[-1])

    def draw(*arguments):
        assert main(["plot", *map(str, arguments), "-o", str(tmp_path / "p.png")]) == 0
        return pictures[-1]

    return draw


def test_runs_with_other_batches_end_together_against_steps(tmp_path, drawn):
    for batch in (1000, 2000):
        steps = np.arange(batch, 30_001, batch)
        write_run(tmp_path / str(batch), steps / 10, steps, batch=batch)

    def ends(*flags):
        return [line.get_xdata()[-1] for line in drawn(tmp_path, *flags).axes[0].lines]

    assert ends() == ends("--x", "steps") == [30_000, 30_000]
    assert ends("--x", "iteration") == [29, 14]
    assert ends("--x", "time") == [15, 7.5]


def test_a_group_shares_a_grid_and_no_run_goes_past_its_end(tmp_path, drawn):
    write_run(tmp_path / "0", [0, 20], [10, 30])
    write_run(tmp_path / "1", [100, 100, 100], [20, 40, 50])
    (line,) = drawn(tmp_path).axes[0].lines
    assert line.get_xydata().tolist() == [[10, 0], [20, 55], [30, 60], [40, 100], [50, 100]]


def test_the_bands(tmp_path, drawn):
    write_group(tmp_path / "runs", [*range(11), 1000])

    def line_and_edges(*flags):
        (axes,) = drawn(tmp_path / "runs", *flags).axes
        heights = axes.collections[0].get_paths()[0].vertices[:, 1]
        return axes.lines[0].get_ydata()[0], heights.min(), heights.max()

    assert line_and_edges("--band", "range") == pytest.approx((1055 / 12, 0, 1000))
    line, low, high = line_and_edges()
    assert 1 < low < line == 5.5 < high < 10


def test_panels_titles_and_labels(two_environments, drawn, capsys):
    picture = drawn(two_environments, "--title", "$a_$", "--label", "_old", "--label", "new")
    assert [axes.get_title().split()[0] for axes in picture.axes] == ["Large-v0", "Small-v0"]
    assert [[line.get_ydata()[0] for line in axes.lines] for axes in picture.axes] == [
        [1000, 4000],
        [1, 4],
    ]
    assert picture.get_suptitle() == "$a_$"
    assert [text.get_text() for text in picture.legends[0].texts] == [
        "_old (6 runs)",
        "new (6 runs)",
    ]
    seeds = [two_environments / "aSmall-v0" / seed for seed in "01"]
    assert len(drawn(*seeds, "--label", "x", "--label", "y").axes[0].lines) == 2
    assert main(["plot", str(two_environments), "--label", "x", "-o", "p.png"]) == 2
    assert "['algo=a', 'algo=b']" in capsys.readouterr().err


def test_labels_that_could_name_two_things_are_refused(tmp_path, capsys):
    for folder, algo in np.ndindex(2, 2):
        write_run(tmp_path / str(folder) / str(algo), [1], algo=algo)
    folders = [str(tmp_path / name) for name in "01"]
    command = ["plot", *folders, "--label", "x", "--label", "y", "-o", str(tmp_path / "p.png")]
    assert main(command) == 2
    assert "could name each RUN" in capsys.readouterr().err
    assert main([*command, "--group-by", "algo"]) == 0


@pytest.mark.parametrize("ending", ["png", "pdf", "svg"])
def test_japanese_names_give_one_warning_unless_the_viewer_picks_the_font(ending, tmp_path, capsys):
    write_run(tmp_path / "学習率の実験", [1, 2])
    assert main(["plot", str(tmp_path), "-o", str(tmp_path / f"p.{ending}")]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert ["the font lacks" in line for line in lines] == ([] if ending == "svg" else [True])
