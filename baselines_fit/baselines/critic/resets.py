"""Reads from a trainer's arrays where its environments were reset.

If the row after an episode's end begins where that end led, no reset lies between the two. It then
lies inside a row, and there are three ways for that to come about.

- In the row after the flag, which pays nothing. This is Gymnasium's default: the row is no step.
- In the flag's row, because the caller gave the reset observation as the next one.
- In the row before the flag; or in the flag's, which pays nothing. The flags are one step late.

A reset shows as a jump in the observations, and the environment may have declared its way.
"""

from typing import NamedTuple

import numpy as np

from ...checks import Array
from .order import Timeline

_JUMP = 10.0  # In mean squares of an ordinary step's change.
_MOST_PER_INPUT = 1e3  # An input that seldom changes must not outweigh all the others.
_COMPARABLE = 0.25
_SELDOM = 0.1
_ALIKE = 0.2  # The next observations' share of the variance. After ordinary steps it is a half.
_LEAST_ALIKE = 4  # Fewer rows may look alike by chance.
_LEAST_ENDS = 2  # One odd end is no reason to stop a run.


class LastEnds(NamedTuple):
    """The environments whose episodes ended with a batch's last step, and where they ended."""

    envs: Array
    observations: Array


class _Evidence(NamedTuple):
    """What the rows before, at and after the flags have in common."""

    jump_before: bool
    jump_at: bool
    jump_after: bool
    unpaid_at: bool
    unpaid_after: bool
    seldom_unpaid: bool  # Whether ordinary steps nearly always have a reward.
    time_limits: bool  # Whether all the ends are truncations.


def last_ends(timeline: Timeline) -> LastEnds | None:
    last_steps = slice(timeline.shape[0] - 1, None, timeline.shape[0])
    envs = timeline.ended[last_steps]
    reached = timeline.next_observations[last_steps][envs]
    return LastEnds(envs, _comparable(reached)) if envs.any() else None


def with_resets_found(
    timeline: Timeline, earlier: LastEnds | None, mode: str | None
) -> tuple[Array, Array]:
    """Return the rows that only reset, and the next observations from before any reset.

    ``earlier`` is of the batch before, and ``mode`` is the autoreset mode if that is known.
    Flags that are late raise an error.
    """
    _require_flags_on_their_steps(timeline)
    after = _rows_that_go_on_from_an_end(timeline, earlier)
    # A caller may mark each batch's last step as truncated, and then the next batch's first pays.
    is_first = after % timeline.shape[0] == 0
    is_paid = np.asarray(timeline.rewards[after].any(axis=1))
    if (mode == "NextStep" or not is_first.all()) and not is_paid[~is_first].any():
        after = after[~is_paid]
    following = timeline.next_observations
    if len(after) == 0:
        return after, following
    at = np.flatnonzero(timeline.ended)
    found = _evidence(timeline, at, after)

    if _flags_are_late(found, mode, len(at)):
        raise _late_flags()
    if mode in (None, "NextStep") and not timeline.ended[after].any():
        if _resets_after(found, mode):
            return after, following
        if found.unpaid_after and not found.jump_at and not _forget_their_states(timeline, at):
            # Nothing tells these rows from first steps. After a time limit, one that is kept
            # wrongly spoils the values; after a termination, it is worse to lose a first step.
            in_doubt = after[~timeline.terminated[after - 1] & (after % timeline.shape[0] > 0)]
            return in_doubt, following
    if found.jump_at or mode in ("SameStep", "Disabled") or _forget_their_states(timeline, at):
        # The final observation is lost, and the one before it is the nearest that there is.
        following = following.astype(np.result_type(following, timeline.observations))
        following[at] = timeline.observations[at]
    return after[:0], following


def _resets_after(found: _Evidence, mode: str | None) -> bool:
    """A wrapper outside the vector environment may pay the rows that only reset."""
    if mode == "NextStep":
        return found.unpaid_after or found.jump_after or not found.jump_at
    alone_unpaid = found.unpaid_after and found.seldom_unpaid
    if found.jump_at:
        return found.jump_after and alone_unpaid
    return found.jump_after or alone_unpaid


def _flags_are_late(found: _Evidence, mode: str | None, ends: int) -> bool:
    if ends < _LEAST_ENDS:
        return False
    if found.jump_before and not found.jump_after:
        # An episode may well terminate right after it has entered an unusual state.
        is_explained = found.jump_at and not found.time_limits
        may_be_chance = mode == "NextStep" or found.seldom_unpaid or ends < _LEAST_ALIKE
        return not (is_explained or (found.unpaid_after and may_be_chance))
    flags_on_resets = found.unpaid_at and found.seldom_unpaid and not found.unpaid_after
    return flags_on_resets and mode in (None, "NextStep")


def _forget_their_states(timeline: Timeline, rows: Array) -> bool:
    """Whether these rows lead from many places to nearly one, as resets do in most tasks."""
    rows = timeline.sample_of(rows[~timeline.terminated[rows]])
    if len(rows) < _LEAST_ALIKE:
        return False
    before = timeline.observations[rows].var(axis=0, dtype=np.float64)
    after = timeline.next_observations[rows].var(axis=0, dtype=np.float64)
    varies = before + after > 0
    return bool(varies.any() and np.mean(after[varies] / (before + after)[varies]) < _ALIKE)


def _require_flags_on_their_steps(timeline: Timeline) -> None:
    """Raise if the flags come right after the breaks, or only on rows that the caller left out."""
    after_breaks = np.count_nonzero(timeline.ended[1:] & timeline.breaks[:-1])
    most = max(np.count_nonzero(timeline.ended), np.count_nonzero(timeline.breaks)) / 2
    if after_breaks >= _LEAST_ENDS and after_breaks > most:
        raise _late_flags()

    terminal = np.flatnonzero(timeline.terminated)
    terminal = terminal[terminal % timeline.shape[0] > 0]
    on_resets = not (timeline.valid[terminal].any() or timeline.rewards[terminal].any())
    after_steps = (timeline.valid & ~timeline.ended)[terminal - 1].all()
    if len(terminal) >= _LEAST_ENDS and on_resets and after_steps:
        raise _late_flags()


def _late_flags() -> ValueError:
    return ValueError(
        "terminated and truncated seem to be one step late, as CleanRL's dones are: a flag must be "
        "on the step that ended the episode, and next_observations must hold what that step led to "
        "before any reset. If the flags are right, give the step's own observation as its next one"
    )


def _rows_that_go_on_from_an_end(timeline: Timeline, earlier: LastEnds | None) -> Array:
    """The rows after the ends, if most of them begin with their end's next observation."""
    rows = np.flatnonzero(timeline.ended & timeline.has_successor) + 1
    reached = timeline.next_observations[rows - 1]
    first_rows = np.arange(0, len(timeline.valid), timeline.shape[0])
    if earlier is not None and len(earlier.envs) == len(first_rows):
        valid = timeline.valid[first_rows[earlier.envs]]
        carried = first_rows[earlier.envs][valid]
        rows = np.concatenate([rows, carried])
        reached = np.concatenate([reached, earlier.observations[valid]])
    if len(rows) == 0:
        return rows
    goes_on = timeline.are_same(_comparable(reached), _comparable(timeline.observations[rows]))
    return rows[goes_on] if 2 * goes_on.sum() > len(rows) else rows[:0]


def _comparable(observations: Array) -> Array:
    """An episode may end in a NaN, which neither equals itself nor can be stored."""
    return np.nan_to_num(observations, posinf=0, neginf=0)


def _evidence(timeline: Timeline, at: Array, after: Array) -> _Evidence:
    before = at[at % timeline.shape[0] > 0] - 1
    before = before[timeline.valid[before] & ~timeline.ended[before]]
    ordinary = timeline.valid.copy()
    ordinary[np.concatenate([before, at, after])] = False
    if timeline.shape[0] > 1:  # A batch's first row may come after an end that is not in it.
        ordinary[:: timeline.shape[0]] = False
    sample = timeline.sample_of(np.flatnonzero(ordinary))
    jump_before, jump_at, jump_after = _jumps(timeline, sample, [before, at, after])
    unpaid = np.count_nonzero(~timeline.rewards[sample].any(axis=1))
    return _Evidence(
        jump_before,
        jump_at,
        jump_after,
        unpaid_at=not timeline.rewards[at].any(),
        unpaid_after=not timeline.rewards[after].any(),
        seldom_unpaid=bool(unpaid < _SELDOM * len(sample)),
        time_limits=not timeline.terminated[at].any(),
    )


def _jumps(timeline: Timeline, ordinary: Array, candidates: list[Array]) -> list[bool]:
    """Whether the observations change far more in each set of rows than in ordinary ones."""
    if len(ordinary) < 2:
        return [False] * len(candidates)

    def squared_changes(rows: Array) -> Array:
        following = timeline.next_observations[rows]
        change = np.subtract(following, timeline.observations[rows], dtype=np.float64)
        return np.nan_to_num(np.square(change), posinf=0)

    usual = squared_changes(ordinary[::2]).mean(axis=0)

    def sizes_of(rows: Array) -> Array:
        # The ratio is NaN for an input that changes in neither.
        ratios = np.minimum(squared_changes(timeline.sample_of(rows)) / usual, _MOST_PER_INPUT)
        return np.nansum(ratios, axis=1) / max(1, np.count_nonzero(usual))

    # Where ordinary steps often move an input for the first time, that is no sign of a reset.
    others = np.sort(sizes_of(ordinary[1::2]))
    least = max(_JUMP, 2 * others[int(0.95 * len(others))])
    sizes = [float(np.median(sizes_of(rows))) if len(rows) else 0.0 for rows in candidates]
    return [each > max(least, _COMPARABLE * max(sizes)) for each in sizes]
