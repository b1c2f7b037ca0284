import csv
import json
import pickle
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from helpers import python

import baselines_fit as bf
from baselines_fit.cli.main import main


def rows_in(folder):
    with (folder / "progress.csv").open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def write(folder, *rows):
    with bf.TabularLogger(folder) as log:
        for row in rows:
            for key, value in row.items():
                log.record_tabular(key, value)
            log.dump_tabular()


def test_late_and_missing_keys_stay_under_their_headers(tmp_path):
    rows = [{"a": i, "b": -i} for i in range(1, 7)]
    rows[3] = {"late": 0.5, **rows[3]}
    del rows[5]["a"]
    write(tmp_path, *rows)
    assert rows_in(tmp_path) == [
        {k: str(row.get(k, "")) for k in ("a", "b", "late")} for row in rows
    ]


WRITER = """
import sys, baselines_fit as bf
log = bf.TabularLogger(sys.argv[1])
for i in range(10**9):
    log.record_tabular("i", i)
    log.record_tabular(f"key{i // 20}", "a,\\n" * 5)
    log.dump_tabular()
    print(i, flush=True)
"""


def test_rows_survive_a_kill_and_the_directory_has_one_writer(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        time.sleep(0.2)
        with pytest.raises(ValueError, match="another process"):
            bf.TabularLogger(tmp_path)
        writer.kill()
        confirmed = len(writer.stdout.read().split())
    write(tmp_path, {"i": -1})
    numbers = [int(row["i"]) for row in rows_in(tmp_path)]
    assert numbers == [*range(len(numbers) - 1), -1]
    assert len(numbers) > confirmed + 1


@pytest.mark.parametrize("torn", [b"3,0.12", b'3,"two\nlin'])
def test_a_torn_row_is_removed_before_the_log_goes_on(tmp_path, torn):
    write(tmp_path, {"a": 1, "b": 2})
    with (tmp_path / "progress.csv").open("ab") as stream:
        stream.write(torn)
    write(tmp_path, {"b": 4})
    assert rows_in(tmp_path) == [{"a": "1", "b": "2"}, {"a": "", "b": "4"}]


def test_the_row_numbers_of_a_log_that_pandas_saved_get_no_name(tmp_path):
    (tmp_path / "progress.csv").write_text(",a\n0,1\n")
    write(tmp_path, {"a": 2}, {"a": 3, "b": 4})
    assert list(bf.read_log(tmp_path)) == ["a", "b"]


@pytest.fixture
def resume(tmp_path):
    """Run three epochs, and return a function that goes on to five."""
    (tmp_path / "table.csv").write_text("x,y\n1,2\n3,5\n4,4\n")
    command = ["fit", str(tmp_path / "table.csv"), "--target", "y", "--out", str(tmp_path / "run")]
    assert main([*command, "--epochs", "3"]) == 0
    return lambda: main([*command, "--epochs", "5", "--resume"])


def commas(text):
    return "," * text.split()[0].count(",")


HARMLESS_EDITS = {
    "no last newline": lambda text: text[:-1],
    "windows line endings": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "spaces after the commas": lambda text: text.replace(",", ", "),
    "spaces around them": lambda text: text.replace(",", " , "),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "an empty row": lambda text: text.replace("\n1,", "\n" + commas(text) + "\n1,"),
    "the header twice": lambda text: text.replace("\n1,", f"\n{text.split()[0]}\n1,"),
    "old mac line endings": lambda text: text.replace("\n", "\r"),
    "a whole row that no checkpoint has": lambda text: text + text.splitlines()[-1],
}


@pytest.mark.parametrize("edit", HARMLESS_EDITS)
def test_a_resume_keeps_every_row_of_an_edited_log(edit, resume, tmp_path, capsys):
    log = tmp_path / "run/progress.csv"
    before = log.read_text()
    edited = HARMLESS_EDITS[edit](before)
    log.write_bytes(edited if isinstance(edited, bytes) else edited.encode())
    assert resume() == 0
    assert log.read_text().startswith(before)
    assert bf.read_log(log)["Iteration"].tolist() == [0, 1, 2, 3, 4]
    assert "has only" not in capsys.readouterr().err


HARMFUL_EDITS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "a title": lambda text: "My run\n" + text,
    "a title from a spreadsheet": lambda text: f"My run{commas(text)}\n{text}",
    "a row of units": lambda text: text.replace("\n0,", f"\nu{commas(text)}\n0,"),
    "two headers": lambda text: commas(text).replace(",", "a,") + "a\n" + text,
    "sorted rows": lambda text: "\n".join([*text.split()[:1], *text.split()[:0:-1], ""]),
    "a quote before a cell": lambda text: text.replace("\n1,", '\n1,"'),
    "a quote after a cell": lambda text: text.replace("\n1,", '\n1",'),
    "a quote in the last row": lambda text: text.replace("\n2,", '\n2,"'),
    "a quote in the header": lambda text: '"' + text,
    "a quote and no last newline": lambda text: text.replace("\n0,", '\n0,"')[:-1],
    "two quotes": lambda text: text.replace("\n0,", '\n0,"').replace("\n1,", '\n1",'),
}


@pytest.mark.parametrize("edit", HARMFUL_EDITS)
def test_a_resume_refuses_a_log_that_it_would_garble(edit, resume, tmp_path, capsys):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    log = tmp_path / "run/progress.csv"
    log.write_text(HARMFUL_EDITS[edit](log.read_text()))
    before = contents()
    capsys.readouterr()
    assert resume() == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "progress.csv is not a log that can be continued" in line
    assert contents() == before


@pytest.mark.usefixtures("resume")
@pytest.mark.parametrize(
    "edit",
    [
        "spaces after the commas",
        "UTF-16",
        "UTF-16 without a mark",
        "a title",
        "a title from a spreadsheet",
        "semicolons",
    ],
)
def test_an_edited_log_reads_the_same(edit, tmp_path):
    log = tmp_path / "run/progress.csv"
    before = bf.read_log(log)
    edited = (HARMLESS_EDITS | HARMFUL_EDITS)[edit](log.read_text())
    log.write_bytes(edited if isinstance(edited, bytes) else edited.encode())
    pd.testing.assert_frame_equal(bf.read_log(log.parent), before)


@pytest.mark.parametrize(
    "text", ["a\0b", "a" * 200_000, "1,\n" * 70_000, 'json:"a"'], ids=lambda text: repr(text[:6])
)
def test_any_text_is_continued_and_read_back(text, tmp_path):
    write(tmp_path, {"i": 0, "note": text}, {"i": 1, "late": 1})
    write(tmp_path, {"i": 2, "note": text})
    log = bf.read_log(tmp_path)
    assert log["i"].tolist() == [0, 1, 2]
    assert log["note"].dropna().tolist() == [text, text]


def test_a_nul_that_an_earlier_release_logged(tmp_path):
    write(tmp_path, {"i": 0, "note": "a"})
    with (tmp_path / "progress.csv").open("ab") as stream:
        stream.write(b"1,a\0b\n")
    assert bf.read_log(tmp_path)["note"].tolist() == ["a", r"a\x00b"]


def test_a_growing_log_may_end_within_a_character(tmp_path):
    write(tmp_path, {"µs": 1, "note": "é"}, {"µs": 2, "note": "é"})
    log = tmp_path / "progress.csv"
    log.write_bytes(log.read_bytes()[:-2])
    with pytest.warns(UserWarning, match="left out line 3"):
        assert bf.read_log(tmp_path).to_dict("list") == {"µs": [1], "note": ["é"]}


def test_text_is_no_formula_and_numbers_are_exact(tmp_path):
    write(
        tmp_path,
        {"=key": "=1+1", "b": "-2", "c": -0.1, "d": np.float32(0.1), "e": np.ones((1, 1), int)},
    )
    assert rows_in(tmp_path) == [{"'=key": "'=1+1", "b": "'-2", "c": "-0.1", "d": "0.1", "e": "1"}]


def test_prefixes_statistics_text_and_settings(tmp_path):
    with bf.TabularLogger(tmp_path) as log:
        log.add_tabular_output(tmp_path / "copy.csv")
        with log.tabular_prefix("a/"), log.tabular_prefix("b/"):
            log.record_tabular_misc_stat("R", [1, 1, 4, 4])
        log.record_tabular_misc_stat("None", [])
        log.log("bell\a")
        log.log_variant({"sizes": np.array([1, 2]), "folder": tmp_path})
        with pytest.raises(ValueError, match="one number"):
            log.record_tabular("array", [1, 2])
    (row,) = rows_in(tmp_path)
    assert [row[f"a/b/R{k}"] for k in ("Average", "Std", "Median", "Min", "Max")] == [
        "2.5",
        "1.5",
        "2.5",
        "1.0",
        "4.0",
    ]
    assert row["NoneMax"] == "nan"
    assert (tmp_path / "copy.csv").read_bytes() == (tmp_path / "progress.csv").read_bytes()
    assert (tmp_path / "debug.log").read_text().endswith("| bell\\x07\n")
    assert json.loads((tmp_path / "variant.json").read_text()) == {
        "sizes": [1, 2],
        "folder": str(tmp_path),
    }
    with pytest.raises(ValueError, match="closed"):
        log.dump_tabular()


def test_a_pickle_keeps_the_open_row_and_the_prefix(tmp_path):
    with bf.TabularLogger(tmp_path) as log, log.tabular_prefix("p/"):
        log.record_tabular("a", 1)
        pickled = pickle.dumps(log)
    with pickle.loads(pickled) as copy:
        copy.record_tabular("b", 2)
    assert rows_in(tmp_path) == [{"p/a": "1", "p/b": ""}, {"p/a": "1", "p/b": "2"}]


def test_a_logger_that_an_earlier_release_pickled():
    log = bf.TabularLogger.__new__(bf.TabularLogger)
    log.__setstate__({"directory": None, "_row": {"a": 1}, "_prefix": "p/", "_rows_written": 3})
    log.record_tabular("b", 2)
    assert (log.current_row, log.rows_written) == ({"a": 1, "p/b": 2}, 3)


def test_a_restore_says_when_the_log_has_lost_rows(tmp_path):
    write(tmp_path, {"a": 1}, {"a": 2})
    with bf.TabularLogger(tmp_path) as log:
        with pytest.warns(UserWarning, match="has only 2 of its 5 rows"):
            log.load_state_dict({"rows": np.array(5)})
        assert log.rows_written == 2


def test_the_default_logger_prints():
    code = "from baselines_fit import logger as g\n"
    code += "g.record_tabular('[red]x\\x1b', 1); g.dump_tabular()"
    assert python(code) == "[red]x\\x1b  1"


def test_a_log_with_a_new_key_in_every_row_is_whole_at_any_time(tmp_path):
    def check(folder, rows):
        log = bf.read_log(folder)
        assert list(log) == [f"key,{number}" for number in range(rows)]
        np.testing.assert_array_equal(log.fillna(0), np.eye(rows))

    with bf.TabularLogger(tmp_path / "run") as log:
        for number in range(300):
            log.record_tabular(f"key,{number}", 1)
            log.dump_tabular()
        check(killed := shutil.copytree(tmp_path / "run", tmp_path / "killed"), 300)
    assert pd.read_csv(tmp_path / "run" / "progress.csv").shape == (300, 300)
    write(killed, {"key,300": 1})
    check(killed, 301)
    assert pd.read_csv(killed / "progress.csv").shape == (301, 301)
