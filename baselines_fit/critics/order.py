"""Finds the rows that only reset, by the declared mode, and refuses arrays that contradict it.

The checks compare a step's next observation with the following row's observation, exactly. They
may refuse data, and never alter it. Arrays here begin with the axes (envs, steps).
"""

from typing import NamedTuple

import numpy as np

from ..baselines.episodes import Episodes, Pieces
from ..checks import Array
from ..envs.autoreset import reset_rows


class Rows(NamedTuple):
    """A call's flat observations and its flags."""

    observations: Array
    next_observations: Array
    terminated: Array
    truncated: Array
    valid: Array


class LastRow(NamedTuple):
    """Each environment's last row, which the next call's first row follows."""

    next_observations: Array
    moved: Array  # Whether its next observation differs from its own.
    terminated: Array
    ended: Array
    valid: Array
    any_moved: Array = np.zeros((), bool)  # Whether that has been so of any step yet.
    is_mode_shown: Array = np.zeros((), bool)  # Whether the first ends have been checked.


def no_last_row(envs: int, width: int) -> LastRow:
    return LastRow(np.zeros((envs, width)), *np.zeros((4, envs), bool))


class Carry(NamedTuple):
    """What one call of a critic leaves for the reading of the next."""

    last_row: LastRow
    episodes: Episodes = Episodes()

    def past(self, rolled_back: "Carry") -> "Carry":
        """After a batch that was rolled back, the next must still know of the resets to come."""
        return rolled_back if rolled_back.last_row.ended.any() else self


class Order(NamedTuple):
    valid: Array
    ends: Array  # Whether the following row is not this step's successor, as far as there is one.
    pieces: Pieces
    last_row: LastRow


def read_order(rows: Rows, last: LastRow, mode: str | None, has_valid: bool) -> Order:
    observations, following, terminated, truncated, valid = rows
    if len(last.valid) != len(valid):
        last = no_last_row(len(valid), observations.shape[2])
    ended = valid & (terminated | truncated)
    moved = (following != observations).any(axis=2)

    # From here on, each entry is about the row before, and about how this one follows it.
    def earlier(carried: Array, own: Array) -> Array:
        return np.column_stack([carried, own[:, :-1]])

    follows = np.column_stack(
        [
            _are_equal(last.next_observations, observations[:, 0]),
            _are_equal(following[:, :-1], observations[:, 1:]),
        ]
    )
    after_end = earlier(last.ended, ended)
    after_move = earlier(last.moved, moved)
    after_step = earlier(last.valid, valid) & valid & ~after_end
    # A caller may reset between calls. But rows that were all overwritten differ only there.
    any_moved = np.asarray(last.any_moved | (moved & valid).any())
    after_step[:, 0] &= ~any_moved
    led, broke = after_step & follows & after_move, after_step & ~follows
    _require_order(led, broke, ended, any_moved)

    is_mode_shown = last.is_mode_shown
    if not has_valid:
        if not is_mode_shown:
            after_truncation = after_end & ~earlier(last.terminated, terminated)
            is_mode_shown = _shows_mode(mode, follows, after_end, after_truncation, after_move)
        resets = reset_rows(mode or ("Disabled" if is_mode_shown else None), after_end)
        resets[:, 0] &= follows[:, 0] | ~last.moved  # The caller has reset the others.
        if (resets & ended & after_move & ~follows).any():
            raise _not_next_step()
        valid = ~resets

    ends = ended.copy()
    ends[:, :-1] |= ~follows[:, 1:]
    last_row = LastRow(
        _finite(following[:, -1]),
        moved=moved[:, -1].copy(),
        terminated=terminated[:, -1].copy(),
        ended=(ended & valid)[:, -1],
        valid=valid[:, -1].copy(),
        any_moved=any_moved,
        is_mode_shown=np.asarray(is_mode_shown),
    )
    return Order(valid, ends, _pieces(after_end, last_row.ended), last_row)


def _require_order(led: Array, broke: Array, ended: Array, any_moved: Array) -> None:
    """Most steps without a flag must lead to the following row, unless nothing changes."""
    breaks = np.count_nonzero(broke)
    if breaks > np.count_nonzero(led):
        if not any_moved:
            raise ValueError(
                "each observation equals its next observation, and yet they change: the "
                "environment may write them all into one array, as under copy=False; copy each "
                "observation before the next step. If you reset between calls, mark each call's "
                "last step as truncated"
            )
        raise ValueError(
            "most steps without a flag do not lead to the following row: next_observations[t] "
            "must be observations[t + 1]. The arrays may have been transposed, flattened, reshaped "
            "or overwritten; give them the axes (steps, envs), with time first. Mark steps that "
            "are in no order as truncated"
        )
    late = np.count_nonzero(broke & ended)
    if late > max(breaks / 2, np.count_nonzero(ended) / 2, 1):
        raise ValueError(
            "terminated and truncated are one step late, as CleanRL's dones are: they follow the "
            "steps that do not lead to the following row. A flag must be on the step that ended "
            "the episode"
        )


def _shows_mode(
    mode: str | None, follows: Array, after_end: Array, after_truncation: Array, after_move: Array
) -> Array:
    """Check a call's ends against the mode, and say whether they have settled it.

    One end that does not lead to the following row shows that resets lie between the rows. Under a
    declared mode a step's own observation may stand in for its next one, and then shows nothing.
    """
    if mode is None:
        return np.asarray((after_end & ~follows).any())
    if mode == "SameStep":
        shown = follows[after_truncation & after_move]
        if len(shown) and shown.all():
            raise ValueError(
                "the next observation of a truncated step is the one after the reset; give "
                'info["final_obs"] there, or the step\'s own observation. If that is the true '
                'final observation, pass autoreset_mode="Disabled", which takes all rows as given'
            )
    else:
        shown = follows[:, 1:][(after_end & after_move)[:, 1:]]
        if mode == "NextStep" and len(shown) and not shown.any():
            raise _not_next_step()
    return np.array(len(shown) > 0)


def _not_next_step() -> ValueError:
    return ValueError(
        'the autoreset mode is "NextStep", but the row after an end does not begin where that end '
        "led; if that row only resets, give the end its true next observation, and if it is a real "
        'step, pass autoreset_mode="Disabled"'
    )


def _pieces(after_end: Array, has_ended: Array) -> Pieces:
    envs, steps = after_end.shape
    starts = np.flatnonzero(after_end | (np.arange(steps) == 0))
    stops = np.append(starts[1:], envs * steps)
    is_cut = (stops % steps == 0) & ~has_ended[starts // steps]
    return Pieces(stops - starts, ~after_end.ravel()[starts], is_cut)


def _are_equal(first: Array, second: Array) -> Array:
    """Compare rows in the narrower of their precisions. An episode may end in a NaN."""
    if first.dtype.kind == second.dtype.kind == "f":
        narrow = min(first.dtype, second.dtype)
        first, second = first.astype(narrow, copy=False), second.astype(narrow, copy=False)
    equal = (first == second).all(axis=-1)
    if not equal.all():
        equal[~equal] = (_finite(first[~equal]) == _finite(second[~equal])).all(axis=-1)
    return equal


def _finite(observations: Array) -> Array:
    return np.where(np.isfinite(observations), observations, observations.dtype.type(0))
