"""The part of `show` that says how well each group of runs learned, and which is ahead."""

import math
from collections.abc import Mapping
from typing import Any

from ..analysis.scores import SCORES
from .terminal import number, print_table, print_wrapped

_SPANS = {"mean": "Over the run", "last_tenth": "Over the last tenth"}
_VERDICTS = {
    "beyond the noise": "The difference is beyond the noise.",
    "within the noise": "The difference is within the noise.",
    "too few seeds": "There are too few seeds to tell; four in each group are enough to try.",
}
_LISTED_RUNS = 5


def print_scores(report: Mapping[str, Any]) -> None:
    groups = [group for group in report["groups"] if group["return"]]
    if not groups:
        return
    pooled = [group for group in report["across_environments"] if group["return"]]
    groups += [group for group in pooled if group["return"]["scaled"]]
    print()
    print_wrapped("The return, as the interquartile mean of the runs, with its 95% interval:")
    header = ["Group", "Runs", *(_SPANS[score] for score in SCORES)]
    print_table(header, map(_row, groups), text_columns=1)
    _print_notes(report, any(group["return"]["scaled"] for group in groups))

    comparisons = report["comparisons"]
    for each in comparisons:
        print_wrapped(
            f"{_SPANS[each['score']]}, a run of [{each['first']}] beats one of [{each['second']}] "
            f"with probability {each['probability']:.2f}."
        )
        print(f"  {_VERDICTS[each['verdict']]}")
    if len(comparisons) > len(SCORES):
        print_wrapped(
            "Of comparisons between groups that are alike, one in twenty passes by chance."
        )


def _row(group: Mapping[str, Any]) -> list[Any]:
    scores = group["return"]
    label = f"{group['label']} (scaled)" if scores["scaled"] else group["label"]
    return [label, scores["runs"], *(_cell(**scores[score]) for score in SCORES)]


def _cell(iqm: float, low: float, high: float) -> str:
    if math.isnan(low):
        return number(iqm)
    return f"{number(iqm)} ({number(low)} to {number(high)})"


def _print_notes(report: Mapping[str, Any], scaled: bool) -> None:
    if scaled:
        print_wrapped(
            "In a scaled row, each environment's worst run counts as 0 and its best as 1."
        )
    for horizon in report["horizons"]:
        runs = "The runs" if horizon["environment"] is None else f"Runs of {horizon['environment']}"
        span = f"{horizon['length']:,.0f} {horizon['unit']}"
        print_wrapped(f"{runs} differ in length, so all are scored on their first {span}.")
    names = report["not_scored"]
    if names:
        listed = ", ".join(names[:_LISTED_RUNS])
        if len(names) > _LISTED_RUNS:
            listed += f" and {len(names) - _LISTED_RUNS} more"
        print_wrapped(f"These ended early and are not scored, which may flatter a group: {listed}.")
