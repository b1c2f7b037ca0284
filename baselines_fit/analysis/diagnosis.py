"""What went wrong in a run, in plain words."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..runs.resuming import unfinished_part
from ..storage.files import MAX_BYTES
from ..tables.reader import listed_numbers, name_key
from ..tables.text import read_text
from .advice import advice_after, advice_on_baseline
from .learning import learning_of
from .reader import json_lines
from .run_log import RunLog
from .signs import SIGNS, stretches

_KINDS_BY_VERDICT = {
    "never rose": "no_learning",
    "never scored": "no_learning",
    "fell": "return_fell",
}
_FIT_LOSS = re.compile("(LossBefore|LossAfter|dLoss)$")
_NOTHING_EXPLAINED = 0.05  # Explained variance within this of 0 is that of a constant.
_FEWEST_FITS = 10


class Finding(NamedTuple):
    """One problem of a run: where the log shows it, what to do, and any failure records."""

    kind: str
    key: str
    iterations: list[float]
    message: str
    advice: str
    files: list[str]


def diagnose(run: RunLog) -> list[Finding]:
    """Return the problems that a run's log shows."""
    of_figures = _learning, _rollbacks, _lost_returns, _lost_losses, _variance, _signs
    checks = (_breaks, *of_figures) if run.series else (_breaks,)
    with np.errstate(all="ignore"):
        return [finding for check in checks for finding in check(run)]


def _found(
    run: RunLog, kind: str, key: str, rows: Array, text: str, advice: str, files: Sequence[str] = ()
) -> Iterator[Finding]:
    """Yield a finding if any row is marked. ``text`` has {at} where the iterations go."""
    if rows.any():
        noun, places = run.count
        iterations = places[rows].tolist()
        if len(iterations) > 1:
            noun += "s"
        message = text.replace("{at}", f"{noun} {listed_numbers(iterations)}", 1)
        yield Finding(kind, key, iterations, f"{key}: {message}", advice, list(files))


def _figure(run: RunLog, key: str, ending: str, other: str) -> Array:
    """Return a figure of the model that logs ``key``, which has that ending, or else NaN."""
    found = run.column(name_key(key).removesuffix(name_key(ending)) + other)
    return np.full(len(run.frame), np.nan) if found is None else found


def _breaks(run: RunLog) -> Iterator[Finding]:
    """Find a run that stopped early, or that went back to an earlier point."""
    if run.ours and (part := unfinished_part(run.file.parent, run.settings, len(run.frame))):
        advice = "Unless it is still running, --resume goes on with it."
        yield Finding("unfinished", "Iteration", [], f"The run is unfinished: {part}.", advice, [])
    if run.restarts:
        key, before, after = run.restarts[0]
        message = f"{key}: the log goes back from {before:.10g} to {after:.10g}"
        if len(run.restarts) > 1:
            message += f", and again in {len(run.restarts) - 1} more places"
        message += ", as it does when a run is restored. Only the later rows count."
        advice = "If these are separate runs, give each its own folder. read_log gives all rows."
        yield Finding("restarted", key, [each.after for each in run.restarts], message, advice, [])


def _learning(run: RunLog) -> Iterator[Finding]:
    learning = learning_of(run)
    if learning is not None and (kind := _KINDS_BY_VERDICT.get(learning.verdict)):
        yield Finding(kind, learning.key, [], learning.message, advice_after(learning, run), [])


def _rollbacks(run: RunLog) -> Iterator[Finding]:
    file = run.file.with_name("failures.jsonl")
    records = json_lines(file, read_text(file, MAX_BYTES)) if file.is_file() else []
    for key, counts in run.ending_in("RolledBack").items():
        # A key with no prefix may be any model's.
        model = name_key(key).removesuffix("rolledback")
        own = [each for each in records if model in ("", name_key(str(each.get("model"))))]
        files = [str(file.with_name(str(record["file"]))) for record in own if record.get("file")]
        text = "batches were rolled back, or rows dropped, in {at}."
        if own:
            text += f" The first reason: {own[0].get('reason')}."
        advice = (
            "Look for the source of the NaN or infinity; if the data was finite, "
            "lower the learning rate."
        )
        if files:
            advice += " baselines-fit replay FILE repeats a failure."
        else:
            advice += " An error_file keeps the rows."
        yield from _found(run, "rolled_back", key, counts > 0, text, advice, files)


def _lost_returns(run: RunLog) -> Iterator[Finding]:
    """NaN also means that no episode ended, and episodes grow longer as a policy learns."""
    if key := run.training_return_key:
        rows = _since_last_finite(run.series[key])
        if rows.sum() >= max(len(rows) / 2, 20) and _has_ceased(run, key, 5):
            advice = "Look for a NaN among the rewards, or for episodes that no longer end."
            text = "there is no finite return in {at}."
            yield from _found(run, "no_returns", key, rows, text, advice)


def _lost_losses(run: RunLog) -> Iterator[Finding]:
    """Find the losses of a trainer that does not roll back a NaN."""

    def is_guarded(key: str) -> bool:
        return bool(_FIT_LOSS.search(key)) and _FIT_LOSS.sub("RolledBack", key) in run.series

    losses = [key for key in run.series if "loss" in key.lower() and not is_guarded(key)]
    lost = {key: _not_finite(run, key) for key in losses}
    if all(_has_ceased(run, key, 2) for key in losses):
        lost = {key: lost[key] | _since_last_finite(run.series[key]) for key in losses}
    # One NaN soon reaches every loss, so the first stands for them all.
    if keys := sorted((key for key in lost if lost[key].any()), key=lambda k: lost[k].argmax()):
        text = "the loss is not finite in {at}."
        if keys[1:]:
            text += f" Nor is {', '.join(keys[1:5])}{', and more' * (len(keys) > 5)}."
        advice = "Look for a NaN in the rewards or observations there, or lower the learning rate."
        yield from _found(run, "not_finite", keys[0], lost[keys[0]], text, advice)


def _not_finite(run: RunLog, key: str) -> Array:
    """Some trainers write NaN before their first update, or for a row that had none."""
    values, is_nan = run.series[key], run.says_nan(key)
    logged = is_nan | ~np.isnan(values)
    lasting = is_nan & _since_last_finite(values)
    lasting[logged] |= stretches(is_nan[logged], 3) & (np.isfinite(values[logged]).cumsum() > 0)
    return lasting | np.isinf(values)


def _since_last_finite(values: Array) -> Array:
    return ~np.logical_or.accumulate(np.isfinite(values[::-1]))[::-1]


def _has_ceased(run: RunLog, key: str, gaps: int) -> bool:
    """Say whether a table's column ends in a silence of so many times its longest one before.

    Some writers leave a cell empty for NaN. Events say NaN, and have rows for other tags between.
    """
    known = np.flatnonzero(np.isfinite(run.series[key]))
    if run.from_events or len(known) == 0:
        return False
    return len(run.frame) - 1 - known[-1] > gaps * np.diff(known, prepend=-1).max()


def _variance(run: RunLog) -> Iterator[Finding]:
    """A `QCritic` is scored on a few steps in a row, whose returns are no sample of a run's."""
    if (key := run.variance_key) and not run.ending_in("ClippedReward"):
        spread = next(iter(run.ending_in("TargetStd").values()), np.full(len(run.frame), np.nan))
        yield from _equal_returns(run, key, spread)
        yield from _poor_baseline(run, key, spread)


def _equal_returns(run: RunLog, key: str, spread: Array) -> Iterator[Finding]:
    learning = learning_of(run)
    if learning is None or learning.verdict != "learned":  # Sparse rewards begin all equal.
        rows = _not_finite(run, key) if np.isnan(spread).all() else spread == 0
        text = "explained variance is undefined in {at}: all returns were equal."
        advice = "The rewards may be sparse or constant; check them, or collect more steps."
        yield from _found(run, "undefined_variance", key, rows, text, advice)


def _poor_baseline(run: RunLog, key: str, spread: Array) -> Iterator[Finding]:
    """Find a baseline that does worse than a constant, or no better."""
    explained = np.append(np.nan, run.series[key][1:])  # The first is from before any fit.
    # Once a task is solved its returns hardly vary, and small errors then look large.
    scored = ~np.isnan(explained) & ~(spread <= 0.25 * np.fmax.accumulate(spread))
    is_one_batch = "ValidationR2" in run.series
    negative = _kept_model_if_poor(run) if is_one_batch else _often_negative(explained, scored)
    advice = advice_on_baseline(run)
    if negative.any():
        text = "explained variance is negative in {at}: the baseline did worse than a constant."
        yield from _found(run, "negative_variance", key, negative, text, advice)
    elif scored.sum() >= _FEWEST_FITS and np.quantile(explained[scored], 0.9) < _NOTHING_EXPLAINED:
        text = "explained variance stays near 0 in {at}: the baseline explains nothing."
        yield from _found(run, "nothing_explained", key, scored, text, advice)


def _often_negative(explained: Array, scored: Array) -> Array:
    negative = scored & (explained < -_NOTHING_EXPLAINED)
    logged = ~np.isnan(explained)  # Other figures may have rows of their own between these.
    if negative.sum() <= max(2, logged.sum() / 3):
        negative[logged] = stretches(negative[logged], 3)
    return negative


def _kept_model_if_poor(run: RunLog) -> Array:
    """A single batch is fitted many times, and only the best model counts. Mark its row if poor."""
    errors = np.sqrt(run.series.get("ValidationLoss", np.full(len(run.frame), np.nan)))
    sizes = next(iter(run.ending_in("TargetMaxAbs").values()), 0)
    # Where the returns hardly vary, even an error of no consequence is worse than a constant's.
    is_poor = (run.series["ValidationR2"] < -_NOTHING_EXPLAINED) & (errors > 0.05 * sizes)
    return is_poor & (errors == np.fmin.reduce(errors))


def _signs(run: RunLog) -> Iterator[Finding]:
    for sign in SIGNS:
        for key in run.ending_in(sign.key):
            rows = sign.rows(partial(_figure, run, key, sign.key))
            yield from _found(run, sign.kind, key, rows, sign.text, sign.advice)
