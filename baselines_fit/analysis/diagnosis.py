"""What went wrong in a run, in plain words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..storage.files import MAX_BYTES
from ..tables.reader import listed_numbers, name_key
from ..tables.text import read_text
from .learning import learning_of
from .reader import json_lines
from .run_log import RunLog
from .runaway import excess, recent_greatest

_COLLAPSED_LOSS = -5.0  # This loss means a std of 0.2% of the targets'.
_COLLAPSED_LOSS_ON_CONSTANTS = -1.0  # On constant targets, a smaller fall already shows it.
_HALF_EXPLAINED_LOSS = 1.07  # With a learned std, a fit that explains half has this loss.
_JUMP_FACTOR = 10.0
_LARGE_TOTAL_KL = 10.0
_RECENT_ROWS = 20  # Episodes that begin together give sizes a cycle, which may be this long.
_LASTING_ROWS = 5
_ADVICE_BY_VERDICT = {
    "never rose": (
        "no_learning",
        "Train for longer, and check that the actions reach the environment, that the observations "
        "show its state, and the rewards' sign.",
    ),
    "never scored": (
        "no_learning",
        "The policy may never find the reward. Give it any action masks, or try SAC.",
    ),
    "fell": (
        "return_fell",
        "Lower learning_rate, and keep the best policy with evaluate_every.",
    ),
}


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
        _learning,
        _lost_returns,
        _restarts,
        _rollbacks,
        _lost_losses,
        _runaway_values,
        _stalls,
        _held_back,
        _variance,
        _collapse,
        _collapsed_entropy,
        _jumps,
        _clipped_rewards,
        _total_kl,
    )
    with np.errstate(all="ignore"):
        return [finding for check in checks for finding in check(run)]


def stretches(flags: Array, length: int) -> Array:
    """Keep only those flags that are part of at least ``length`` in a row."""
    kept = np.zeros_like(flags)
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    spans = edges.reshape(-1, 2)
    for start, stop in spans[spans[:, 1] - spans[:, 0] >= length]:
        kept[start:stop] = True
    return kept


def _first_ending_in(run: RunLog, suffix: str) -> Array | None:
    return next(iter(run.ending_in(suffix).values()), None)


def _has_action_values(run: RunLog) -> bool:
    """A `QCritic` is scored on a few steps in a row, whose returns are no sample of a run's."""
    return bool(run.ending_in("ClippedReward"))


def _after_first_row(run: RunLog) -> Array:
    """Mark every row but the first, whose predictions come from before any fit."""
    return np.arange(len(run.frame)) > 0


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


def _learning(run: RunLog) -> Iterator[Finding]:
    learning = learning_of(run)
    if learning is not None and learning.verdict in _ADVICE_BY_VERDICT:
        kind, advice = _ADVICE_BY_VERDICT[learning.verdict]
        yield Finding(kind, learning.key, [], learning.message, advice, [])


def _lost_returns(run: RunLog) -> Iterator[Finding]:
    """Find returns that cease, for far longer than episodes have ever taken."""
    key = run.training_return_key
    if key is None or run.from_events:
        return
    if len(known := np.flatnonzero(np.isfinite(run.series[key]))):
        last, longest_gap = known[-1], np.diff(known, prepend=-1).max()
        if len(run.frame) - last > max(last, 5 * longest_gap, _RECENT_ROWS):
            text = "there is no finite return in {at}."
            advice = "Look for a NaN among the rewards, or for episodes that no longer end."
            yield from _found(
                run, "no_returns", key, np.arange(len(run.frame)) > last, text, advice
            )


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


def _lost_losses(run: RunLog) -> Iterator[Finding]:
    """Find losses that stay NaN, as they do in the logs of tools that do not roll back."""
    for key, losses in run.ending_in("LossAfter").items():
        if run.sibling(key, "LossAfter", "RolledBack") is not None:
            continue
        rows = np.isinf(losses)
        if np.isnan(losses[-1]):
            rows |= stretches(np.isnan(losses), 3)
        text = "the loss is not finite in {at}."
        advice = "Look for a NaN in the rewards or observations at the first of them."
        yield from _found(run, "not_finite", key, rows, text, advice)


def _runaway_values(run: RunLog) -> Iterator[Finding]:
    for key in run.ending_in("TargetMaxAbs"):
        found = excess(run, key)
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
            "can look fine. "
        )
        if _has_action_values(run):
            advice += "Lower learning_rate or replay_ratio, or raise trace_lambda."
        else:
            advice += "Look for an outlier among the rewards, and use the Critic."
        yield from _found(run, "runaway_values", key, rows, text, advice)


def _stalls(run: RunLog) -> Iterator[Finding]:
    for key, counts in run.ending_in("Stalled").items():
        # Now and then a policy's line search finds no better step; only a series is a fault.
        rows = stretches(counts > 0, 3 if key.startswith("policy") else 1)
        text = "the fit stalled in {at}: it found no step inside the trust region."
        yield from _found(run, "stalled", key, rows, text, "Raise step_size, or max_penalty_itr.")


def _held_back(run: RunLog) -> Iterator[Finding]:
    """Find a model that gains in each fit, yet ends with under half of its rows' variance."""
    for key, kl in run.ending_in("MeanKL").items():
        before = run.sibling(key, "MeanKL", "LossBefore")
        after = run.sibling(key, "MeanKL", "LossAfter")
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


def _variance(run: RunLog) -> Iterator[Finding]:
    if run.variance_key is not None and not _has_action_values(run):
        target_std = _first_ending_in(run, "TargetStd")
        learning = learning_of(run)
        if learning is None or learning.verdict != "learned":  # Sparse rewards begin all equal.
            yield from _undefined_variance(run, run.variance_key, target_std)
        yield from _negative_variance(run, run.variance_key, target_std)


def _undefined_variance(run: RunLog, key: str, target_std: Array | None) -> Iterator[Finding]:
    rows = np.isnan(run.series[key])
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


def _negative_variance(run: RunLog, key: str, target_std: Array | None) -> Iterator[Finding]:
    negative = _after_first_row(run) & (run.series[key] < -0.05)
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
    for key, losses in run.ending_in("LossAfter").items():
        rows = losses < _COLLAPSED_LOSS
        target_std = run.sibling(key, "LossAfter", "TargetStd")
        if target_std is not None:
            rows |= (target_std == 0) & (losses < _COLLAPSED_LOSS_ON_CONSTANTS)
        text = "the std has collapsed in {at}, as it does when the targets are constant."
        advice = "It is raised again once they vary; learn_std=False avoids it."
        yield from _found(run, "collapsed_std", key, rows, text, advice)


def _collapsed_entropy(run: RunLog) -> Iterator[Finding]:
    for key, target in run.ending_in("TargetEntropy").items():
        own_key = key[: -len("TargetEntropy")] + "Entropy"
        if (entropy := run.series.get(own_key)) is None:
            continue
        # The target's size grows with the number of actions, as a shortfall of any weight does.
        rows = stretches(target - entropy > np.abs(target), 3)
        text = "the entropy is far below its target in {at}, so the policy hardly explores."
        advice = "Its actions may be stuck at their bounds. Lower learning_rate."
        yield from _found(run, "collapsed_entropy", own_key, rows, text, advice)


def _clipped_rewards(run: RunLog) -> Iterator[Finding]:
    """Find a reward that is still clipped at the end. A rare prize counts once it recurs."""
    for key, sizes in run.ending_in("ClippedReward").items():
        last = sizes[~np.isnan(sizes)][-1:]
        if last.any():
            rows = np.arange(len(sizes)) == (sizes == last).argmax()
            text = f"a reward of size {last[0]:.3g} is clipped, as it came only in {{at}}."
            advice = "Check the rewards there for an outlier."
            yield from _found(run, "clipped_reward", key, rows, text, advice)


def _jumps(run: RunLog) -> Iterator[Finding]:
    if not _has_action_values(run):
        for key, sizes in (run.ending_in("TargetMaxAbs") or run.ending_in("TargetStd")).items():
            factors = _jump_factors(sizes)
            # Targets also grow as the values that they end in do, which is no fault of the data.
            if (bounds := run.sibling(key, "TargetMaxAbs", "ValueBound")) is not None:
                factors = np.where(_jump_factors(bounds) < _JUMP_FACTOR, 1, factors)
            yield from _jump_in(run, key, factors, what="returns", source="rewards")
    for key, sizes in run.ending_in("InputMaxAbs").items():
        yield from _jump_in(run, key, _jump_factors(sizes), what="inputs", source="observations")


def _jump_factors(sizes: Array) -> Array:
    """Return how far each size lies above all recent ones, or for good below the last few."""
    sizes = np.where(sizes > 0, sizes, np.nan)
    earlier = np.append(np.nan, sizes[:-1])
    rise = sizes / recent_greatest(earlier, _RECENT_ROWS)
    later = recent_greatest(sizes[::-1], _RECENT_ROWS)[::-1]
    later[-_LASTING_ROWS + 1 :] = np.nan  # It is too soon to tell whether these last.
    return np.fmax(rise, -recent_greatest(-earlier, _LASTING_ROWS) / later)


def _jump_in(run: RunLog, key: str, factors: Array, what: str, source: str) -> Iterator[Finding]:
    largest = np.fmax.reduce(factors)
    text = f"the scale of the {what} jumps in {{at}}, by a factor of up to {largest:.3g}."
    advice = f"Check the {source} there for an outlier or a change of units, and clip them."
    yield from _found(run, f"{what}_jump", key, factors > _JUMP_FACTOR, text, advice)


def _total_kl(run: RunLog) -> Iterator[Finding]:
    for key, kl in run.ending_in("TotalKL").items():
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
