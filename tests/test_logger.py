import csv
import json
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import python

import baselines_fit as bf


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


def test_the_default_logger_prints():
    code = "from baselines_fit import logger as g\n"
    code += "g.record_tabular('[red]x\\x1b', 1); g.dump_tabular()"
    assert python(code) == "[red]x\\x1b  1"
