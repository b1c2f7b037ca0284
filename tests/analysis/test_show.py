"""Reading logs, and what `show`, `plot` and `replay` make of them."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import DATA, ROOT, episodes, regression, regressor, unbounded
from hypothesis import given
from hypothesis import strategies as st
from logs.test_logger import write

import baselines_fit as bf
from baselines_fit.cli.main import main

LOGS = DATA / "logs"


def shown(capsys, *arguments):
    capsys.readouterr()
    assert main(["show", *map(str, arguments)]) == 0
    text = capsys.readouterr().out
    return json.loads(text, parse_constant=pytest.fail) if "--json" in arguments else text


def test_other_tools_logs(tmp_path):
    def same(found, expected):
        pd.testing.assert_frame_equal(found, expected, check_like=True, rtol=1e-6)

    rllab = pd.read_csv(LOGS / "rllab/progress.csv")
    same(bf.read_log(LOGS / "rllab"), rllab)
    same(bf.read_log(LOGS / "sb3"), pd.read_csv(LOGS / "sb3/progress.csv"))
    same(bf.read_log(LOGS / "sb3/progress.json"), pd.read_csv(LOGS / "sb3/progress.csv"))
    same(bf.read_log(LOGS / "sb3/monitor.csv"), pd.read_csv(LOGS / "sb3/monitor.csv", skiprows=1))
    for seed in (0, 1):
        (folder := tmp_path / "ppo" / f"s{seed}").mkdir(parents=True)
        rllab.to_csv(folder / "progress.txt", sep="\t", index=False)
        (folder / "config.json").write_text(
            json.dumps({"seed": seed, "ac_kwargs": {"sizes": [64]}})
        )
    runs = [
        rllab.assign(**{"run": f"ppo/s{s}", "seed": s, "ac_kwargs.sizes": "[64]"}) for s in (0, 1)
    ]
    same(bf.read_log(tmp_path), pd.concat(runs, ignore_index=True))


def test_rows_longer_than_the_header_are_left_out():
    with pytest.warns(UserWarning, match="lines 5, 9, 13"):
        assert bf.read_log(LOGS / "rllab_late_column")["Iteration"].tolist() == [
            0,
            1,
            2,
            4,
            5,
            6,
            8,
            9,
            10,
        ]


@pytest.mark.parametrize("name", ["rllab/progress.csv", "sb3/progress.json"])
@pytest.mark.parametrize("lost", [12, 60])
def test_a_torn_last_row(name, lost, tmp_path):
    (tmp_path / "log").write_bytes((LOGS / name).read_bytes()[:-lost])
    with pytest.warns(UserWarning, match="left out line"):
        assert len(bf.read_log(tmp_path / "log")) == len(bf.read_log(LOGS / name)) - 1


TEXT = st.one_of(
    st.sampled_from(
        ["=1+1", "[red]x", "nan", "NA", "1,5", "007", "True", "'", "#", " a", "a\r\nb", '"']
    ),
    st.text("ab1,;\t\"'=\n é"),
)


@given(st.lists(st.one_of(TEXT, st.floats(), st.none()), min_size=1, max_size=4), TEXT)
def test_values_and_keys_come_back_as_they_were(tmp_path_factory, values, key):
    folder = tmp_path_factory.mktemp("log")
    write(folder, *({"Iteration": i, key: value} for i, value in enumerate(values)))
    np.testing.assert_equal(
        bf.read_log(folder)[key].tolist(), [np.nan if v is None else v for v in values]
    )


def test_users_text_stays_text(tmp_path, capsys):
    write(run := tmp_path / "a$b^", {"[red]x": 1, "$^_$": 2, "note": "=1+1\x1b[2J"}, {"[red]x": 3})
    text = shown(capsys, run)
    assert "\x1b" not in text
    assert all(part in text for part in ("a$b^", "[red]x", "=1+1\\x1b[2J"))
    assert main(["plot", str(run), "-o", str(tmp_path / "p.svg")]) == 0
    assert {"a$b^", "[red]x", "$^_$"} <= set(
        re.findall(r">([^<]+)</text>", (tmp_path / "p.svg").read_text())
    )
    keys = shown(capsys, run, "--json")["runs"][0]["keys"]
    assert keys["[red]x"] == {"first": 1, "last": 3, "min": 1, "max": 3}


def findings(capsys, folder, baseline, batches):
    with bf.TabularLogger(folder) as log:
        model = baseline(logger=log, seed=0)
        for paths in batches:
            model.fit(paths)
            log.dump_tabular()
    return {f["kind"]: f for f in shown(capsys, folder, "--json")["runs"][0]["findings"]}


def mlp(**arguments):
    return lambda **more: bf.GaussianMLPBaseline(3, regressor_args=arguments, **more)


def changed(key, change, at, count=12):
    return [
        [{**p, key: change(p[key], i)} if i in at else p for p in episodes(30, seed=i)]
        for i in range(count)
    ]


def value(**arguments):
    return bf.ValueBaseline(3, **arguments)


@pytest.mark.filterwarnings("ignore::baselines_fit.NonFiniteWarning")
@pytest.mark.parametrize(
    ("kind", "baseline", "batches", "iterations"),
    [
        ("rolled_back", value, ("returns", lambda y, i: y * np.nan, [4, 9]), [4, 9]),
        ("stalled", mlp(step_size=1e-30), ("returns", None, [], 2), [0, 1]),
        ("held_back", mlp(step_size=1e-4), ("returns", None, []), list(range(12))),
        (
            "negative_variance",
            value,
            ("returns", lambda y, i: y * (-1) ** i, range(5, 10)),
            [5, 6, 7, 8, 9, 10],
        ),
        ("undefined_variance", value, ("returns", lambda y, i: 0 * y, [3]), [3]),
        (
            "collapsed_std",
            mlp(use_trust_region=False),
            ("returns", lambda y, i: 0 * y, range(12)),
            [11],
        ),
        ("returns_jump", value, ("returns", lambda y, i: 1000 * y, range(6, 12)), [6]),
        ("inputs_jump", value, ("observations", lambda x, i: 1000 * x, [7]), [7]),
        ("large_total_kl", mlp(), ("returns", lambda y, i: y + 500, range(6, 12)), [6]),
    ],
)
def test_faults_are_found_in_real_fits(kind, baseline, batches, iterations, tmp_path, capsys):
    finding = findings(capsys, tmp_path, baseline, changed(*batches))[kind]
    assert finding["iterations"][-len(iterations) if kind == "collapsed_std" else 0 :] == iterations
    assert finding["files"] == [str(file) for file in sorted(tmp_path.glob("*.npz"))]
    text = shown(capsys, tmp_path)
    assert all(part in text for part in (finding["message"], finding["advice"], *finding["files"]))


def test_healthy_runs_get_no_warning(tmp_path, capsys):
    assert main(["fit", str(ROOT / "examples/cartpole.npz"), "--out", str(tmp_path / "fit")]) == 0
    assert findings(capsys, tmp_path / "mlp", mlp(), changed("returns", None, [], 30)) == {}
    for run in (tmp_path / "fit", LOGS / "rllab", LOGS / "sb3"):
        assert shown(capsys, run).endswith("Nothing looks amiss.\n")


@pytest.fixture
def runs(tmp_path):
    rng = np.random.default_rng(0)
    for rate, seed in np.ndindex(2, 4):
        time, astray = np.arange(50), (rate, seed) == (1, 2)
        columns = {
            "Iteration": time,
            "AverageReturn": (1 + rate) * 10 * time * np.where(astray & (time > 30), 0.1, 1)
            + rng.normal(0, 5, 50),
            "vf_LossAfter": 1 + astray * np.maximum(time - 19, 0) + rng.normal(0, 0.05, 50),
            "vf_RolledBack": (time == 10) * (seed == 0),
            "vf_FitTime": np.full(50, 1 + 99 * (seed == 1)),
        }
        write(folder := tmp_path / f"{rate}-{seed}", *pd.DataFrame(columns).to_dict("records"))
        (folder / "variant.json").write_text(
            json.dumps({"rate": rate, "seed": seed, "exp_name": folder.name, "env": "E"})
        )
    return tmp_path


def test_a_comparison_names_the_seed_that_went_astray(runs, capsys):
    groups = shown(capsys, runs, "--json")["groups"]
    assert [(group["settings"], len(group["runs"])) for group in groups] == [
        ({"rate": 0}, 4),
        ({"rate": 1}, 4),
    ]
    assert [group["astray"] for group in groups] == [
        [],
        [{"run": "1-2", "seed": 2, "key": "vf_LossAfter", "iteration": 20}],
    ]
    assert "1-2 (seed 2) went astray" in shown(capsys, *sorted(runs.iterdir()))
    assert len(shown(capsys, runs, "--json", "--group-by", "Seed")["groups"]) == 4


def test_plots(runs, capsys):
    for ending, start in [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")]:
        file = runs / f"p.{ending}"
        assert main(["plot", str(runs), "-o", str(file)]) == 0
        assert file.read_bytes().startswith(start)
    plain = file.read_text()
    assert all(part in plain for part in ("rate=1 (4 runs)", "rolled back", "PolyCollection"))
    assert main(["plot", str(runs), "--smooth", "9", "-o", str(file)]) == 0
    assert re.findall(r"\nL .*", file.read_text()) != re.findall(r"\nL .*", plain)
    for flags, message in [
        (["--key", "x"], "AverageReturn"),
        (["--group-by", "x"], "rate"),
        (["-o", "p.gif"], "svg"),
    ]:
        assert main(["plot", str(runs), "-o", str(file), *flags]) == 2
        assert message in capsys.readouterr().err


XS, YS = regression()


def spoiled(array, number):
    return np.where(np.arange(300)[:, None] == 17, number, array)


@pytest.mark.parametrize(
    ("make", "arguments", "data", "message"),
    [
        (
            regressor,
            {"batchsize": 50},
            (spoiled(XS, np.inf), YS),
            "came with the data: xs has inf at row 17, column 0",
        ),
        (regressor, {}, (XS, spoiled(YS, 1e200)), "the constant y_std; ys has 1e+200 at row 17"),
        (
            regressor,
            {"normalize_inputs": False},
            (spoiled(XS, 1e100), YS),
            "the normalised inputs, in evaluation 1",
        ),
        (
            unbounded,
            {"optimizer": bf.AdamOptimizer(1e30)},
            (XS, YS),
            "the output of layer 2, at Adam step 2",
        ),
        (
            unbounded,
            {"optimizer": bf.AdamOptimizer(1e3, 1, 32), "learn_std": False},
            (XS, YS),
            "the loss rose too far",
        ),
    ],
)
def test_replay(make, arguments, data, message, tmp_path, capsys):
    with pytest.warns(bf.NonFiniteWarning):
        (failure,) = make(error_file=tmp_path / "e.jsonl", **arguments).fit(*data).failures
    assert main(["replay", str(failure.file)]) == 0
    text = capsys.readouterr().out
    assert message in text
    # A replay gives the recorded reason, and then the same again unless it can say more.
    assert text.count(failure.reason) == (1 if "constant" in message else 2)


def test_replay_refuses_a_plain_model(tmp_path, capsys):
    bf.save(regressor(), tmp_path / "m.npz")
    assert main(["replay", str(tmp_path / "m.npz")]) == 2
    assert "not a failure record" in capsys.readouterr().err
