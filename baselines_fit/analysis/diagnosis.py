"""What went wrong in a run, in plain words."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..storage.files import MAX_BYTES
from ..tables.reader import listed_numbers, name_key
from ..tables.text import read_text
from .reader import RunLog, json_lines
from .runaway import excess

VARIANCE_KEYS = ("ExplainedVariance", "vf_ExplainedVariance", "train/explained_variance")
_COLLAPSED_LOSS = -5.0  # A std of 0.2% of the targets'.
_HALF_EXPLAINED_LOSS = 1.07  # With a learned std, the loss of a fit that explains half.
_JUMP = 10.0
_LARGE_TOTAL_KL = 10.0
_RECENT_ROWS = 5


class Finding(NamedTuple):
    kind: str
    key: str
    iterations: list[float]
    message: str
    advice: str
    files: list[str]


def diagnose(run: RunLog) -> list[Finding]:
    with np.errstate(all="ignore"):
        checks = (
            _rollbacks,
            _lost_losses,
            _runaway_values,
            _stalls,
            _held_back,
            _variance,
            _collapse,
            _jumps,
            _total_kl,
        )
        return [finding for check in checks for finding in check(run)] if len(run.frame) else []


def ending_in(run: RunLog, suffix: str) -> Iterator[tuple[str, Array]]:
    """Each model's series of one kind, whatever its prefix."""
    return (
        (key, values)
        for key, values in run.series.items()
        if name_key(key).endswith(name_key(suffix))
    )


def stretches(flags: Array, length: int) -> Array:
    """The flags that are part of at least ``length`` in a row."""
    if len(flags) < length:
        return np.zeros_like(flags)
    starts, stops = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T
    change, long = np.zeros(len(flags) + 1, np.int64), stops - starts >= length
    change[starts[long]], change[stops[long]] = 1, -1
    return np.cumsum(change[:-1]) > 0


def _sibling(run: RunLog, key: str, suffix: str, other: str) -> Array | None:
    return run.series.get(run.key(name_key(key).removesuffix(name_key(suffix)) + other) or "")


def _found(
    run: RunLog, kind: str, key: str, rows: Array, text: str, advice: str
) -> Iterator[Finding]:
    """``text`` has {at} where the iterations go."""
    if rows.any():
        iterations = run.iterations[rows].tolist()
        at = f"iteration{'s' * (len(iterations) > 1)} {listed_numbers(iterations)}"
        yield Finding(kind, key, iterations, f"{key}: {text.replace('{at}', at, 1)}", advice, [])


def _rollbacks(run: RunLog) -> Iterator[Finding]:
    file = run.file.with_name("failures.jsonl")
    records = json_lines(file, read_text(file, MAX_BYTES)) if file.is_file() else []
    for key, counts in ending_in(run, "RolledBack"):
        own = [
            r
            for r in records
            if name_key(key) in (name_key(f"{r.get('model')}RolledBack"), "rolledback")
        ]
        files = [str(file.with_name(str(r["file"]))) for r in own if r.get("file")]
        text = "batches were rolled back, or rows dropped, in {at}."
        text += f" The first reason: {own[0].get('reason')}." if own else ""
        advice = (
            "Look for the source of the NaN or infinity; if the data was finite, "
            "lower the learning rate."
        )
        advice += (
            " baselines-fit replay FILE repeats a failure."
            if files
            else " An error_file keeps the rows."
        )
        yield from (
            f._replace(files=files)
            for f in _found(run, "rolled_back", key, counts > 0, text, advice)
        )


def _lost_losses(run: RunLog) -> Iterator[Finding]:
    """Other tools do not roll back; their loss stays NaN."""
    for key, losses in ending_in(run, "LossAfter"):
        if _sibling(run, key, "LossAfter", "RolledBack") is None:
            lost = np.isinf(losses) | stretches(np.isnan(losses), 3) & np.isnan(losses[-1])
            advice = "Look for a NaN in the rewards or observations at the first of them."
            yield from _found(
                run, "not_finite", key, lost, "the loss is not finite in {at}.", advice
            )


def _runaway_values(run: RunLog) -> Iterator[Finding]:
    discount = run.settings.get("discount")
    if not (isinstance(discount, int | float) and 0 <= discount < 1):
        discount = None
    for key, _ in ending_in(run, "TargetMaxAbs"):
        found = excess(partial(_sibling, run, key, "TargetMaxAbs"), run.series.get, discount)
        if found is None or (found.estimated and run.settings.get("command") == "fit"):
            continue
        # The first row shows a network that has not been fitted.
        rows = found.rows & (np.arange(len(found.rows)) > 0)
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
    for key, kl in ending_in(run, "MeanKL"):
        before, after = (_sibling(run, key, "MeanKL", name) for name in ("LossBefore", "LossAfter"))
        if before is not None and after is not None:
            # Each fit still gains, yet ends with under half of even its own rows explained.
            rows = (
                (kl > 0)
                & (after > _HALF_EXPLAINED_LOSS)
                & (before - after > np.minimum(4 * kl, 0.02))
            )
            if rows[len(rows) // 2 :].mean() > 0.8 and rows.sum() >= 10:
                text = (
                    "the trust region holds the fit back in {at}: the loss still falls, "
                    "but stays high."
                )
                advice = "Raise step_size, pass use_trust_region=False, or use ValueBaseline."
                yield from _found(run, "held_back", key, rows, text, advice)


def _variance(run: RunLog) -> Iterator[Finding]:
    if (key := run.key(*VARIANCE_KEYS)) is None:
        return
    values, later = run.series[key], np.arange(len(run.frame)) > 0  # Row 0 precedes any fit.
    spread = next((series for _, series in ending_in(run, "TargetStd")), None)
    fitted = next((series for _, series in ending_in(run, "Loss")), None)
    equal = (
        spread == 0
        if spread is not None
        else later & (True if fitted is None else ~np.isnan(fitted))
    )
    text = (
        "explained variance is undefined in {at}: all returns were equal, "
        "so there was none to explain."
    )
    advice = (
        "The rewards may be sparse or constant; check them, or collect more steps per iteration."
    )
    yield from _found(run, "undefined_variance", key, np.isnan(values) & equal, text, advice)
    worse = later & (values < -0.05)
    if spread is not None:
        # Once a task is solved its returns hardly vary, and small errors then look large.
        worse &= spread > 0.25 * np.fmax.accumulate(spread)
    rows = stretches(worse, 3) | (worse if worse.sum() > max(2, len(worse) / 3) else False)
    text = "explained variance is negative in {at}: the baseline predicted worse than a constant."
    advice = (
        "Collect more steps per iteration. For the returns of whole episodes use ValueBaseline, "
        "which has the step number; for bootstrapped ones use the Critic."
    )
    yield from _found(run, "negative_variance", key, rows, text, advice)


def _collapse(run: RunLog) -> Iterator[Finding]:
    for key, losses in ending_in(run, "LossAfter"):
        text = "the std has collapsed in {at}, as it does when the targets are constant."
        advice = "It is raised again once they vary; learn_std=False avoids it."
        spread = _sibling(run, key, "LossAfter", "TargetStd")
        rows = losses < (
            _COLLAPSED_LOSS if spread is None else np.where(spread == 0, -1, _COLLAPSED_LOSS)
        )
        yield from _found(run, "collapsed_std", key, rows, text, advice)


def _jumps(run: RunLog) -> Iterator[Finding]:
    targets = list(ending_in(run, "TargetMaxAbs")) or list(ending_in(run, "TargetStd"))
    for what, source, found in (
        ("returns", "rewards", targets),
        ("inputs", "observations", ending_in(run, "InputMaxAbs")),
    ):
        for key, sizes in found:
            padded = np.concatenate(
                [np.full(_RECENT_ROWS, np.nan), np.where(sizes > 0, sizes, np.nan)]
            )
            recent = np.lib.stride_tricks.sliding_window_view(padded[:-1], _RECENT_ROWS)
            now = padded[_RECENT_ROWS:]
            factor = np.fmax(now / np.fmax.reduce(recent, 1), np.fmin.reduce(recent, 1) / now)
            text = (
                f"the scale of the {what} jumps in {{at}}, "
                f"by a factor of up to {np.fmax.reduce(factor):.3g}."
            )
            advice = f"Check the {source} there for an outlier or a change of units, and clip them."
            yield from _found(run, f"{what}_jump", key, factor > _JUMP, text, advice)


def _total_kl(run: RunLog) -> Iterator[Finding]:
    for key, kl in ending_in(run, "TotalKL"):
        # The first fit sets the constants, so it always moves far.
        rows = (kl > _LARGE_TOTAL_KL) & (np.arange(len(kl)) > 0)
        text = (
            "predictions moved far beyond the trust region in {at}, "
            "as new constants or many batches allow."
        )
        advice = (
            "Look for a jump in the returns; "
            "preserve_outputs=True or a larger batchsize limits the move."
        )
        yield from _found(run, "large_total_kl", key, rows, text, advice)
