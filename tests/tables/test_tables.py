"""Tables as people save them, through `read_log`, `fit` and `predict`."""

import io
import time

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_state, r_squared, regression, regressor
from scipy import stats

import baselines_fit as bf
from baselines_fit.cli.main import main

CLEAN = "Iteration,Air temp,y\n0,1.5,-0.25\n1,1234.5,3e-05\n2,,7.125\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "semicolons and decimal commas": SEMICOLONS,
    "thousands": SEMICOLONS.replace("1234", "1.234"),
    "spaced thousands": SEMICOLONS.replace("1234", "1\xa0234"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": '"' + SEMICOLONS.replace(";", '","').replace("\n", '"\n"')[:-1],
    "declared separator": "sep=;\n" + SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "question marks": CLEAN.replace(",,", ",?,"),
    "bars": CLEAN.replace(",", "|"),
    "title wider than the table": "Run 3, seed 4, by Ann, on Monday\n" + CLEAN,
    "title with a number": "Seed,4,\n" + CLEAN,
    "title above a numpy header": "Run 3\n# " + CLEAN,
    "comment with an open quote": CLEAN.replace("\n1,", '\n# 5,"inches\n1,'),
    "windows title": ("Messung für März\n" + CLEAN).encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n  \n"),
    "titles": "Run 3, exported 2024,\nNotes,,\n,,\n" + CLEAN,
    "title and semicolons": "Run 3, seed 4\n" + SEMICOLONS,
    "comments": "# a note, with, commas, in it\n" + CLEAN + "# the end\n",
    "numpy header": "# " + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "no last line feed": CLEAN[:-1],
    "repeated header": CLEAN.replace("\n2", "\nIteration,Air temp,y\n2"),
    "row numbers": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "other spellings": CLEAN.replace("-0", "−0").replace(",,", ",#N/A,").replace("e-", "E-"),
}


def saved(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(form, tmp_path):
    pd.testing.assert_frame_equal(
        bf.read_log(saved(tmp_path, FORMS[form])), pd.read_csv(io.StringIO(CLEAN))
    )


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_gives_the_same_names_and_text(encoding, tmp_path):
    file = saved(tmp_path, "°C\tµs\t€\r\n1\t2\t„Zürich“\r\n".encode(encoding))
    assert bf.read_log(file).to_dict("list") == {"°C": [1], "µs": [2], "€": ["„Zürich“"]}


@pytest.mark.parametrize(
    "content",
    [b"\xef\xbb\xbfx,note\n1,caf\xe9\n", "x,note\n1,、\n".encode("shift-jis")],
    ids=["appended to in Windows-1252", "Shift JIS"],
)
def test_text_in_another_encoding_spoils_no_other_column(content, tmp_path):
    assert bf.read_log(saved(tmp_path, content))["x"].tolist() == [1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;y\n1,234;2\n", "line 2: 1,234 could be 1234 or 1.234"),
        ("x,y\n1,2\n\n1,5,2\n", "line 4: 3 cells, but the header on line 1 has 2"),
        ("x,y\n1,2\n12 kg,2\n", "line 3: '12 kg' in column 'x' is not a number; --ignore"),
        ('x,y\n1,2\n"3,4\n5,6\n', "line 3: a quotation"),
        ("1,2\n3,4\n", "line 1: a header"),
        ("20.5,False,1,ab12\n21.5,True,2,cd34\n", "line 1: a header"),
        ("20.5,False,1,ab12\n", "line 1: a header"),
        ("M,0.455,15\nM,0.35,7\nF,0.53,9\n", "line 1: a header"),
        ("Ann,Leeds,UK,,3\nBo,Lund,SE,1,4\nCy,Bonn,DE,2,5\n", "line 1: a header"),
        ("Ann,1990,2005\nBo,1985,2001\n", "line 1: a header"),
        ("x,y\n1,5,2\n2,5,3\n", "line 2: 3 cells"),
        ("x,y\n1,2\n#1002\n", "line 3: 1 cells"),
        ("x,town,y\n1,Leeds,2\n", "'Leeds' in column 'town' is not a number; --ignore"),
        ("x;y\n1;650\n2;900\n3;1.250\n", "line 4: 1.250 could be 1250 or 1.25, so it is ambiguous"),
        ("x\ty\n1\t650\n2\t1.250\n", "with --decimal comma or --decimal point"),
        ("x;y\n0,5;1.250\n", "line 2: 1.250 could be 1250 or 1.25"),
        (CLEAN.encode("utf-16")[:-1], "UTF-16 that is cut off"),
        ("日,y\n1,2\n".encode("utf-16-be"), "no byte-order mark; save it as CSV in UTF-8"),
        ("x,x,y\n1,2,3\n", "'x' stands twice"),
        ("x,,y\n1,2.5,3\n", "column 2 has values, but no name"),
        ("x,z\n1,2\n", r"no column 'y'; it has ['x', 'z']"),
        ("x,y\n,2\n", "the column 'x' is empty"),
        ("x,y\n", "0 complete rows"),
        ("y\n1\n2\n", "no column left"),
        ("", "is empty"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary data"),
    ],
)
def test_what_cannot_be_read_is_named(content, message, tmp_path, capsys):
    assert (
        main(
            ["fit", str(saved(tmp_path, content)), "--target", "y", "--out", str(tmp_path / "run")]
        )
        == 2
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('x,y,layers\n1.234,2.125,"64,64"\n', {"x": [1.234], "y": [2.125], "layers": [64.64]}),
        ("x\ty\n1.234\t0,5\n", {"x": [1.234], "y": [0.5]}),
        ("x;y\n1.234;0,5\n0.5;1.234\n", {"x": [1.234, 0.5], "y": [0.5, 1234]}),
        (
            'order,customer,items\n#1002,"Smith, Ann",1\n#A7,"Li, Bo",2\n',
            {"order": ["#1002", "#A7"], "customer": ["Smith, Ann", "Li, Bo"], "items": [1, 2]},
        ),
        (
            "Yields\ncountry,2019,2020,y\nPeru,1.5,2,3\nChad,4,5,6\n",
            {"country": ["Peru", "Chad"], "2019": [1.5, 4], "2020": [2, 5], "y": [3, 6]},
        ),
        ("country,2019,2020\nPeru,1,2\n", {"country": ["Peru"], "2019": [1], "2020": [2]}),
        ('"","x","y"\n"Fiat 128",1,2\n"Volvo",3,4\n', {"x": [1, 3], "y": [2, 4]}),
        ('"x" "y"\n"1" 1 2\n"2" 3 4\n', {"x": [1, 3], "y": [2, 4]}),
        ("x\ty\nFiat\t1\t2\nVolvo\t3\t4\n", {"x": [1, 3], "y": [2, 4]}),
        (",x,y\n2024-01-01,1,2\n2024-01-02,3,4\n", {"x": [1, 3], "y": [2, 4]}),
        ("  x   y\n  1 2.5\n 10   3\n", {"x": [1, 10], "y": [2.5, 3]}),
        ("x\n1,5\n2,5\n", {"x": [1.5, 2.5]}),
        ("note\nslow\nfast\n", {"note": ["slow", "fast"]}),
        ("|grad|\n1\n2\n", {"|grad|": [1, 2]}),
        ("±;€\n1;2\n", {"±": [1], "€": [2]}),
    ],
)
def test_small_tables_give_these_columns(content, expected, tmp_path):
    assert bf.read_log(saved(tmp_path, content)).to_dict("list") == expected


def test_an_ambiguous_number_in_a_log_is_named_and_kept_as_text(tmp_path):
    with pytest.warns(UserWarning, match="line 3: in 'y', 1.250 could be 1250 or 1.25"):
        frame = bf.read_log(saved(tmp_path, "x;y\n1;900\n2;1.250\n"))
    assert frame["y"].tolist() == [900, "1.250"]


@pytest.mark.parametrize(("mark", "rent"), [("comma", 1250), ("point", 1.25)])
def test_a_flag_settles_an_ambiguous_number(mark, rent, tmp_path, capsys):
    file = saved(tmp_path, "Zimmer;Miete\n1;650\n2;900\n3;1.250\n")
    run = tmp_path / "run"
    flags = ["--target", "Miete", "--epochs", "1", "--decimal", mark]
    assert main(["fit", str(file), "--out", str(run), *flags]) == 0
    assert bf.load(run / "model.npz").normalization.y_mean == pytest.approx((1550 + rent) / 3)
    assert main(["predict", str(run), str(file)]) == 2
    capsys.readouterr()
    assert main(["predict", str(run), str(file), "--decimal", mark]) == 0
    last = pd.read_csv(io.StringIO(capsys.readouterr().out)).iloc[-1]
    density = stats.norm(last["Miete_mean"], last["Miete_std"]).logpdf(rent)
    assert last["log_likelihood"] == pytest.approx(density)


@pytest.mark.parametrize("layers", ["64,64", "128,128"])
def test_an_ignored_column_changes_nothing(layers, tmp_path):
    file = saved(tmp_path, f'x,y,layers\n1.234,2.125,"{layers}"\n')
    flags = ["--target", "y", "--ignore", "layers", "--epochs", "1"]
    assert main(["fit", str(file), "--out", str(tmp_path / "run"), *flags]) == 0
    constants = bf.load(tmp_path / "run/model.npz").normalization
    assert constants.x_mean == pytest.approx(1.234)
    assert constants.y_mean == pytest.approx(2.125)


def test_a_decimal_comma_far_down_a_long_file(tmp_path):
    frame = bf.read_log(saved(tmp_path, "x;y\n" + "1;2\n" * 300_000 + "1,5;2\n"))
    assert frame.sum().tolist() == [300_001.5, 600_002]


def test_text_among_a_logs_numbers_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"line 3: 'y' has text such as '\(0.5\)'"):
        assert bf.read_log(saved(tmp_path, "x,y\n1,2\n3,(0.5)\n"))["y"].tolist() == [2, "(0.5)"]


def test_a_table_of_mostly_text_with_row_numbers(tmp_path):
    frame = pd.DataFrame({"a": ["p", "q", "r"], "b": "s", "y": 1.5})
    pd.testing.assert_frame_equal(bf.read_log(saved(tmp_path, frame.to_csv())), frame)


@pytest.fixture
def table():
    xs, ys = regression(400, 2, 2)
    return pd.DataFrame(
        {"Air temp": xs[:, 0], "note": "a, b", "wind": xs[:, 1], "=y": ys[:, 0], "z": ys[:, 1]}
    )


def fit(file, out, *flags):
    assert (
        main(
            [
                "fit",
                str(file),
                "--out",
                str(out),
                "--target",
                "=y",
                "--target",
                "Z",
                "--ignore",
                "note",
                *flags,
            ]
        )
        == 0
    )
    return bf.read_log(out)


def test_fit_and_predict_match_columns_by_name(table, tmp_path, capsys):
    table.loc[5, "wind"] = np.nan
    fit(saved(tmp_path, table.to_csv()), tmp_path / "run", "--epochs", "40", "--anneal", "0.95")
    assert "left out line 7" in capsys.readouterr().err
    other = (
        table.iloc[:, ::-1].rename(columns={"Air temp": " AIR_TEMP"}).to_csv(sep=";", decimal=",")
    )
    assert main(["predict", str(tmp_path / "run"), str(saved(tmp_path, other))]) == 0
    output = capsys.readouterr()
    assert "no prediction for line 7" in output.err
    found = pd.read_csv(io.StringIO(output.out)).dropna()
    assert list(found) == ["'=y_mean", "'=y_std", "z_mean", "z_std", "log_likelihood"]
    ys, means, stds = (
        table.loc[found.index, ["=y", "z"]].values,
        found.values[:, [0, 2]],
        found.values[:, [1, 3]],
    )
    assert r_squared(means, ys) > 0.95
    np.testing.assert_allclose(
        found["log_likelihood"], stats.norm(means, stds).logpdf(ys).sum(axis=1)
    )

    inputs = saved(tmp_path, table[["wind", "Air temp"]].to_csv())
    assert (
        main(
            [
                "predict",
                str(tmp_path / "run/model.npz"),
                str(inputs),
                "-o",
                str(tmp_path / "out.csv"),
            ]
        )
        == 0
    )
    assert pd.read_csv(tmp_path / "out.csv").shape == (400, 4)
    before = inputs.read_bytes()
    assert main(["predict", str(tmp_path / "run"), str(inputs), "-o", str(inputs)]) == 2
    assert inputs.read_bytes() == before


def test_early_stopping_and_annealing_resume_exactly(table, tmp_path):
    file, flags = (
        saved(tmp_path, table[:40].to_csv()),
        ["--patience", "5", "--anneal", "0.999", "--learning-rate", "0.02"],
    )
    whole = fit(file, tmp_path / "whole", *flags, "--epochs", "1000")
    assert len(whole) == whole["ValidationLoss"].argmin() + 6 < 1000
    fit(file, tmp_path / "parts", *flags, "--epochs", str(len(whole) - 2))
    parts = fit(file, tmp_path / "parts", "--resume", "--epochs", "1000")
    pd.testing.assert_frame_equal(
        *(log.drop(columns="FitTime") for log in (whole, parts)), check_exact=True
    )
    assert_same_state(*(bf.load(tmp_path / run / "model.npz") for run in ("whole", "parts")))


def test_predict_with_models_from_python(tmp_path, capsys):
    model, baseline = regressor(2), bf.LinearFeatureBaseline(1)
    baseline.set_param_values([1, 0, 100, 0, 0, 0])
    bf.write_rollouts(tmp_path / "r.npz", [[{"observations": [[5], [7]], "rewards": [0, 0]}]])
    for each, file, expected in [
        (model, saved(tmp_path, "a,b\n1,2\n"), f"{model.predict([[1, 2]]).item()},1.0"),
        (baseline, tmp_path / "r.npz", "0,0,1,8.0"),
    ]:
        bf.save(each, tmp_path / "m.npz")
        assert main(["predict", str(tmp_path / "m.npz"), str(file)]) == 0
        assert capsys.readouterr().out.splitlines()[-1] == expected


@pytest.mark.parametrize(
    ("inputs", "content", "predicted"),
    [
        (2, "a,b\n1,2\n,\n\n3,4\n,\n", [True, False, True, False]),
        (1, 'Title\na\n1\n\n""\n3\n\n', [True, False, False, True]),
    ],
)
def test_predict_gives_a_row_for_a_row_of_empty_cells(inputs, content, predicted, tmp_path, capsys):
    bf.save(regressor(inputs), tmp_path / "m.npz")
    assert main(["predict", str(tmp_path / "m.npz"), str(saved(tmp_path, content))]) == 0
    output = capsys.readouterr()
    assert pd.read_csv(io.StringIO(output.out))["output0_mean"].notna().tolist() == predicted
    assert "no prediction for line" in output.err


def test_predict_takes_time_linear_in_the_columns(tmp_path):
    def seconds(columns):
        frame = pd.DataFrame(np.ones((20, columns + 1))).add_prefix("x")
        run = tmp_path / f"run{columns}"
        file = saved(tmp_path, frame.to_csv())
        assert main(["fit", str(file), "--out", str(run), "--target", "x0", "--epochs", "1"]) == 0
        file = saved(tmp_path, frame.rename(columns=str.upper).to_csv())
        start = time.process_time()
        assert main(["predict", str(run), str(file)]) == 0
        return time.process_time() - start

    # Ten times the columns would take a hundred times as long if each were compared with each.
    assert seconds(2000) < 30 * seconds(200)


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_deeply_nested_json_gets_one_message(opening, tmp_path, capsys):
    file = saved(tmp_path, "x,y\n1,2\n3,4\n")
    run = tmp_path / "run"
    fitting = ["fit", str(file), "--out", str(run), "--target", "y", "--epochs", "1"]
    assert main(fitting) == 0
    nested = opening * 100_000 + "1" + ("]" if opening == "[" else "}") * 100_000
    (run / "variant.json").write_text(nested)
    with np.load(run / "model.npz") as archive:
        arrays = {**archive, "columns": nested}
    np.savez(run / "model.npz", **arrays)
    for command, status, message in [
        ([*fitting, "--resume"], 2, "variant.json does not hold a run's settings"),
        (["predict", str(run), str(file)], 2, "its columns' names cannot be read"),
        (["show", str(run)], 0, "its settings are left out"),
    ]:
        capsys.readouterr()
        assert main(command) == status
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--target"),
        (["--epochs", "3"], "needs --target"),
        (["--target", "y", "--baseline", "zero"], "--baseline is for rollouts"),
    ],
)
def test_flags_of_the_other_kind_of_fit(flags, message, tmp_path, capsys):
    assert main(["fit", str(saved(tmp_path, CLEAN)), "--out", str(tmp_path / "run"), *flags]) == 2
    assert message in capsys.readouterr().err
