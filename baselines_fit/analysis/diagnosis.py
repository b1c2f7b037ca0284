"""What went wrong in a run, in plain words."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..storage.files import MAX_BYTES
from ..tables.reader import listed_numbers, name_key
from ..tables.text import read_text
from .keys import EVENT_STEP
from .reader import json_lines
from .run_log import RunLog
from .runaway import excess

_COLLAPSED_LOSS = -5.0  # This loss means a std of 0.2% of the targets'.
_COLLAPSED_LOSS_ON_CONSTANTS = -1.0  # On constant targets, a smaller fall already shows it.
_HALF_EXPLAINED_LOSS = 1.07  # With a learned std, a fit that explains half has this loss.
_JUMP_FACTOR = 10.0
_LARGE_TOTAL_KL = 10.0
_RECENT_ROWS = 5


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
    if len(run.frame) == 0:
        return []
    checks = (
        _restarts,
        _rollbacks,
        _lost_losses,
        _runaway_values,
        _stalls,
        _held_back,
        _undefined_variance,
        _negative_variance,
        _collapse,
        _jumps,
        _total_kl,
    )
    with np.errstate(all="ignore"):
        return [finding for check in checks for finding in check(run)]


def ending_in(run: RunLog, suffix: str) -> list[tuple[str, Array]]:
    """Return the key and the values of each model's series of one kind, whatever its prefix."""
    return [(key, run.series[key]) for key in run.keys_ending_in(suffix)]


def stretches(flags: Array, length: int) -> Array:
    """Keep only those flags that are part of at least ``length`` in a row."""
    kept = np.zeros_like(flags)
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    starts = edges[0::2]
    stops = edges[1::2]
    is_long = stops - starts >= length
    for start, stop in zip(starts[is_long], stops[is_long], strict=True):
        kept[start:stop] = True
    return kept


def _sibling(run: RunLog, key: str, suffix: str, other: str) -> Array | None:
    """Return the same model's series whose key ends in ``other`` instead of ``suffix``."""
    prefix = name_key(key).removesuffix(name_key(suffix))
    return run.series.get(run.key(prefix + other) or "")


def _first_ending_in(run: RunLog, suffix: str) -> Array | None:
    found = ending_in(run, suffix)
    return found[0][1] if found else None


def _after_first_row(run: RunLog) -> Array:
    """Mark every row but the first, whose predictions come from before any fit."""
    return np.arange(len(run.frame)) > 0


def _found(
    run: RunLog, kind: str, key: str, rows: Array, text: str, advice: str, files: Sequence[str] = ()
) -> Iterator[Finding]:
    """Yield a finding if any row is marked. ``text`` has {at} where the iterations go."""
    if rows.any():
        # The rows of an event file mean nothing to its reader, but their steps do.
        places = run.series[EVENT_STEP] if run.from_events else run.iterations
        iterations = places[rows].tolist()
        noun = "step" if run.from_events else "iteration"
        if len(iterations) > 1:
            noun += "s"
        message = text.replace("{at}", f"{noun} {listed_numbers(iterations)}", 1)
        yield Finding(kind, key, iterations, f"{key}: {message}", advice, list(files))


def _restarts(run: RunLog) -> Iterator[Finding]:
    if not run.restarts:
        return
    key, before, after = run.restarts[0]
    message = f"{key}: the log goes back from {before:.10g} to {after:.10g}"
    if len(run.restarts) > 1:
        message += f", and again in {len(run.restarts) - 1} more places"
    message += ", as it does when a run is restored. Only the later rows count."
    advice = "If these are separate runs, give each its own folder. read_log gives all the rows."
    yield Finding("restarted", key, [each.after for each in run.restarts], message, advice, [])


def _rollbacks(run: RunLog) -> Iterator[Finding]:
    file = run.file.with_name("failures.jsonl")
    records = json_lines(file, read_text(file, MAX_BYTES)) if file.is_file() else []
    for key, counts in ending_in(run, "RolledBack"):
        own = [record for record in records if _is_key_of_model(key, record.get("model"))]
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


def _is_key_of_model(key: str, model: object) -> bool:
    # A key with no prefix may be any model's.
    return name_key(key) in (name_key(f"{model}RolledBack"), "rolledback")


def _lost_losses(run: RunLog) -> Iterator[Finding]:
    """Find losses that stay NaN, as they do in the logs of tools that do not roll back."""
    for key, losses in ending_in(run, "LossAfter"):
        if _sibling(run, key, "LossAfter", "RolledBack") is not None:
            continue
        rows = np.isinf(losses)
        if np.isnan(losses[-1]):
            rows |= stretches(np.isnan(losses), 3)
        text = "the loss is not finite in {at}."
        advice = "Look for a NaN in the rewards or observations at the first of them."
        yield from _found(run, "not_finite", key, rows, text, advice)


def _runaway_values(run: RunLog) -> Iterator[Finding]:
    discount = run.settings.get("discount")
    if not (isinstance(discount, int | float) and 0 <= discount < 1):
        discount = None
    for key, _ in ending_in(run, "TargetMaxAbs"):
        found = excess(partial(_sibling, run, key, "TargetMaxAbs"), run.series.get, discount)
        if found is None or (found.estimated and run.settings.get("command") == "fit"):
            continue
        rows = found.rows & _after_first_row(run)
        worst = np.where(rows, found.sizes / found.allowed, 0).argmax()
        limit = "the first batch and the episodes suggest" if found.estimated else "the limit is"
        text = (
            "the values exceed what the rewards allow in {at}: they reach "
            f"{found.sizes[worst]:.3g} in size, where {limit} {found.allowed[worst]:.3g}."
        )
        advice = (
            "Bootstrapping feeds such values back into their own targets, so explained variance "
            "can look fine. Look for an outlier among the rewards, and use the Critic."
        )
        yield from _found(run, "runaway_values", key, rows, text, advice)


def _stalls(run: RunLog) -> Iterator[Finding]:
    for key, counts in ending_in(run, "Stalled"):
        # Now and then a policy's line search finds no better step; only a series is a fault.
        rows = stretches(counts > 0, 3 if key.startswith("policy") else 1)
        text = "the fit stalled in {at}: it found no step inside the trust region."
        yield from _found(run, "stalled", key, rows, text, "Raise step_size, or max_penalty_itr.")


def _held_back(run: RunLog) -> Iterator[Finding]:
    """Find a model that gains in each fit, yet ends with under half of its rows' variance."""
    for key, kl in ending_in(run, "MeanKL"):
        before = _sibling(run, key, "MeanKL", "LossBefore")
        after = _sibling(run, key, "MeanKL", "LossAfter")
        if before is None or after is None:
            continue
        still_gains = before - after > np.minimum(4 * kl, 0.02)
        rows = (kl > 0) & (after > _HALF_EXPLAINED_LOSS) & still_gains
        second_half = rows[len(rows) // 2 :]
        if second_half.mean() > 0.8 and rows.sum() >= 10:
            text = (
                "the trust region holds the fit back in {at}: the loss still falls, but stays high."
            )
            advice = "Raise step_size, pass use_trust_region=False, or use ValueBaseline."
            yield from _found(run, "held_back", key, rows, text, advice)


def _undefined_variance(run: RunLog) -> Iterator[Finding]:
    key = run.variance_key
    if key is None:
        return
    rows = np.isnan(run.series[key])
    target_std = _first_ending_in(run, "TargetStd")
    if target_std is not None:
        rows &= target_std == 0
    else:
        # Other tools do not log the spread. They also write NaN for a row that had no fit.
        rows &= _after_first_row(run)
        losses = _first_ending_in(run, "Loss")
        if losses is not None:
            rows &= ~np.isnan(losses)
        elif run.from_events:
            return
    text = (
        "explained variance is undefined in {at}: all returns were equal, "
        "so there was none to explain."
    )
    advice = (
        "The rewards may be sparse or constant; check them, or collect more steps per iteration."
    )
    yield from _found(run, "undefined_variance", key, rows, text, advice)


def _negative_variance(run: RunLog) -> Iterator[Finding]:
    key = run.variance_key
    if key is None:
        return
    negative = _after_first_row(run) & (run.series[key] < -0.05)
    target_std = _first_ending_in(run, "TargetStd")
    if target_std is not None:
        # Once a task is solved its returns hardly vary, and small errors then look large.
        negative &= target_std > 0.25 * np.fmax.accumulate(target_std)
    # Other figures may have rows of their own between these.
    logged = ~np.isnan(run.series[key])
    rows = negative.copy()
    if "ValidationR2" in run.series:
        rows = _kept_model_if_poor(run)
    elif negative.sum() <= max(2, logged.sum() / 3):
        rows[logged] = stretches(negative[logged], 3)
    text = "explained variance is negative in {at}: the baseline predicted worse than a constant."
    advice = (
        "Collect more steps per iteration. For the returns of whole episodes use ValueBaseline, "
        "which has the step number; for bootstrapped ones use the Critic."
    )
    yield from _found(run, "negative_variance", key, rows, text, advice)


def _kept_model_if_poor(run: RunLog) -> Array:
    """A single batch is fitted many times, and only the best model counts. Mark its row if poor."""
    errors = np.sqrt(run.series.get("ValidationLoss", np.full(len(run.frame), np.nan)))
    sizes = _first_ending_in(run, "TargetMaxAbs")
    # Where the returns hardly vary, even an error of no consequence is worse than a constant's.
    matters = errors > (0 if sizes is None else 0.05 * sizes)
    return (errors == np.fmin.reduce(errors)) & (run.series["ValidationR2"] < -0.05) & matters


def _collapse(run: RunLog) -> Iterator[Finding]:
    for key, losses in ending_in(run, "LossAfter"):
        rows = losses < _COLLAPSED_LOSS
        target_std = _sibling(run, key, "LossAfter", "TargetStd")
        if target_std is not None:
            rows |= (target_std == 0) & (losses < _COLLAPSED_LOSS_ON_CONSTANTS)
        text = "the std has collapsed in {at}, as it does when the targets are constant."
        advice = "It is raised again once they vary; learn_std=False avoids it."
        yield from _found(run, "collapsed_std", key, rows, text, advice)


def _jumps(run: RunLog) -> Iterator[Finding]:
    for key, sizes in ending_in(run, "TargetMaxAbs") or ending_in(run, "TargetStd"):
        yield from _jump_in(run, key, sizes, what="returns", source="rewards")
    for key, sizes in ending_in(run, "InputMaxAbs"):
        yield from _jump_in(run, key, sizes, what="inputs", source="observations")


def _jump_in(run: RunLog, key: str, sizes: Array, what: str, source: str) -> Iterator[Finding]:
    """Find the sizes that lie far above or below all of the few before them."""
    sizes = np.where(sizes > 0, sizes, np.nan)
    padded = np.concatenate([np.full(_RECENT_ROWS, np.nan), sizes[:-1]])
    recent = np.lib.stride_tricks.sliding_window_view(padded, _RECENT_ROWS)
    rise = sizes / np.fmax.reduce(recent, axis=1)
    fall = np.fmin.reduce(recent, axis=1) / sizes
    factor = np.fmax(rise, fall)
    largest = np.fmax.reduce(factor)
    text = f"the scale of the {what} jumps in {{at}}, by a factor of up to {largest:.3g}."
    advice = f"Check the {source} there for an outlier or a change of units, and clip them."
    yield from _found(run, f"{what}_jump", key, factor > _JUMP_FACTOR, text, advice)


def _total_kl(run: RunLog) -> Iterator[Finding]:
    for key, kl in ending_in(run, "TotalKL"):
        # The first fit sets the constants, so it always moves far.
        rows = (kl > _LARGE_TOTAL_KL) & _after_first_row(run)
        text = (
            "predictions moved far beyond the trust region in {at}, "
            "as new constants or many batches allow."
        )
        advice = (
            "Look for a jump in the returns; "
            "preserve_outputs=True or a larger batchsize limits the move."
        )
        yield from _found(run, "large_total_kl", key, rows, text, advice)
