"""The part of `show` that says how well each group of runs learned, and which is ahead."""

import math
from collections.abc import Mapping
from typing import Any

from ..analysis.scores import SCORES
from ..analysis.trainers import ENVIRONMENT_SETTINGS, EVALUATED_RETURN
from .terminal import number, print_table, print_wrapped

_SPANS = {"mean": "Over the run", "last_tenth": "Over the last tenth"}
_VERDICTS = {
    "beyond the noise": "The difference is beyond the noise.",
    "within the noise": "The difference is within the noise.",
    "too few seeds": "There are too few seeds to tell; four in each group are enough to try.",
    "lengths unknown": "There is no verdict, since only one of the two logs its steps.",
}
_LISTED_RUNS = 5


def print_scores(report: Mapping[str, Any]) -> None:
    groups = [group for group in report["groups"] if group["return"]]
    if not groups:
        return
    pooled = [group for group in report["across_environments"] if group["return"]]
    groups.sort(key=_rank)
    groups += sorted((group for group in pooled if group["return"]["scaled"]), key=_rank)
    print()
    print_wrapped(
        "The return, as the interquartile mean of the runs, with its 95% interval, best first:"
    )
    header = ["Group", "Seeds", "Length", *(_SPANS[score] for score in SCORES)]
    print_table(header, map(_row, groups), text_columns=1)
    _print_notes(report, any(group["return"]["scaled"] for group in groups))

    comparisons = report["comparisons"]
    untold = [each for each in comparisons if each["verdict"] == "too few seeds"]
    if len(untold) > len(SCORES):  # A sweep would repeat this for every pair of its groups.
        comparisons = [each for each in comparisons if each not in untold]
        pairs = len(untold) // len(SCORES)
        print_wrapped(f"{pairs} pairs of groups have no verdict. {_VERDICTS['too few seeds']}")
    names_environments = len({tuple(each["environments"]) for each in comparisons}) > 1
    for each in comparisons:
        where = f" in {', '.join(map(str, each['environments']))}" if names_environments else ""
        print_wrapped(
            f"{_SPANS[each['score']]}{where}, a run of [{each['first']}] beats one of "
            f"[{each['second']}] with probability {each['probability']:.2f}."
        )
        print(f"  {_VERDICTS[each['verdict']]}")
        if each["cuts"]:
            spans = " and ".join(dict.fromkeys(map(_span, each["cuts"])))
            print(f"  The groups differ in length, so only their first {spans} count here.")
    if len(comparisons) > len(SCORES):
        print_wrapped(
            "Of comparisons between groups that are alike, one in twenty passes by chance."
        )


def _rank(group: Mapping[str, Any]) -> tuple[str, float]:
    """Returns can be ranked only within an environment."""
    environment = [group["settings"].get(name) for name in ENVIRONMENT_SETTINGS]
    return str(environment), -group["return"][SCORES[0]]["iqm"]


def _row(group: Mapping[str, Any]) -> list[Any]:
    scores = group["return"]
    label = f"{group['label']} (scaled)" if scores["scaled"] else group["label"]
    length = "" if scores["scaled"] else _span(scores)
    return [label, scores["seeds"], length, *(_cell(**scores[score]) for score in SCORES)]


def _span(entry: Mapping[str, Any]) -> str:
    return f"{entry['length']:,.0f} {entry['unit']}"


def _cell(iqm: float, low: float, high: float) -> str:
    if math.isnan(low):
        return number(iqm)
    return f"{number(iqm)} ({number(low)} to {number(high)})"


def _print_notes(report: Mapping[str, Any], scaled: bool) -> None:
    if scaled:
        print_wrapped(
            "In a scaled row, each environment's worst run counts as 0 and its best as 1."
        )
    scored = [group["return"] for group in report["groups"] if group["return"]]
    if any(scores["seeds"] < scores["runs"] for scores in scored):
        print_wrapped("Runs that share a seed, or are copies, count once, with their mean.")
    used = {run["return_key"] for run in report["runs"]} - {None}
    if EVALUATED_RETURN in used and len(used) > 1:
        print_wrapped(
            f"Only some runs have {EVALUATED_RETURN}, which may flatter them: it is of the most "
            "likely actions, and the returns of training are of drawn ones."
        )
    names = report["not_scored"]
    if names:
        listed = ", ".join(names[:_LISTED_RUNS])
        if len(names) > _LISTED_RUNS:
            listed += f" and {len(names) - _LISTED_RUNS} more"
        print_wrapped(f"These ended early and are not scored, which may flatter a group: {listed}.")
