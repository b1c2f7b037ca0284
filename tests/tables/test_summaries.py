"""The rows that a spreadsheet adds below a table."""

from pathlib import Path

import numpy as np
import pytest

from baselines_fit.cli.main import main
from baselines_fit.tables.reader import parse_table

DATA = np.random.default_rng(0).normal(5, 2, (40, 2))


def row(label, numbers):
    return ",".join([label, *(f"{number:.2f}" for number in numbers)])


ROWS = [row(f"site {number}", numbers) for number, numbers in enumerate(DATA)]
TOTAL, MEAN = row("Total", DATA.sum(0)), row("Average", DATA.mean(0))


def parsed(rows, **arguments):
    return parse_table(Path("t.csv"), "\n".join(["name,x,y", *rows, ""]), **arguments)


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, TOTAL],
        [TOTAL, *ROWS],
        [row("Gesamt", [DATA[:, 0].mean(), DATA[:, 1].sum()]), *ROWS],
        [*ROWS, row("Gesamt", DATA.sum(0).round()), "Quelle: x,,"],
        [*ROWS, row("Summe", DATA.sum(0)), row("Mittelwert", DATA.mean(0))],
        [*ROWS, MEAN],
        [*ROWS, ",,", MEAN, TOTAL],
        [*ROWS, "Grand Total:,100,200"],
        [*ROWS, row("合計", DATA.sum(0))],
        [*ROWS, row("", DATA.sum(0))],
        [*ROWS, row("Summe", DATA.sum(0)), MEAN],
        [*ROWS, f",Total,{DATA[:, 1].sum()}"],
        [*ROWS[:9], row("East Total", DATA[:9].sum(0)), *ROWS[9:], TOTAL],
    ],
)
def test_they_are_left_out_with_a_warning(rows):
    with pytest.warns(UserWarning, match="left out line .* sums up"):
        table = parsed(rows)
    np.testing.assert_array_equal(table.matrix(["x", "y"]), DATA.round(2))


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, "Max,3,4"],
        ["Total,3,4", *ROWS],
        [*ROWS, "total,1,2", "total,3,4"],
        [*ROWS, "Total,3,4"],
        [f"{'Average' if n % 3 else 'good'},{n % 2},{n // 2 % 2}" for n in range(60)],
        [f"a,{2**n},{3 * 2**n}" for n in range(20)],
        ["a,1,2", "b,-1,-2"] * 9 + ["c,0,0"],
        [*ROWS, "storm,900,4"],
        ["a,0,0"] * 9,
        ["a,1,1"] * 9,
    ],
)
def test_data_that_only_looks_like_them_stays(rows):
    assert len(parsed(rows).lines) == len(rows)


def test_fit_and_predict_do_as_without_the_total(tmp_path, capsys):
    predictions = []
    for name, rows in (("plain", ROWS), ("summed", [*ROWS, TOTAL])):
        (file := tmp_path / f"{name}.csv").write_text("\n".join([",x,y", *rows]))
        run = str(tmp_path / name)
        assert main(["fit", str(file), "--target", "y", "--epochs", "2", "--out", run]) == 0
        assert ("line 42" in capsys.readouterr().err) == (name == "summed")
        assert main(["predict", run, str(file)]) == 0
        predictions.append(capsys.readouterr().out)
    assert predictions[1] == predictions[0] + ",,\n"
