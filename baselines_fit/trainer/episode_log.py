"""Logs the episodes that ended in an iteration: their returns, and what their infos said."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ..checks import Array
from ..envs.scoring import Episode, number_in
from ..errors import warn
from ..logs.episodes import record_episodes
from ..parallel.group import gather_json, together
from ..runs.run import Run

_SUCCESS = "is_success"
_SUCCESS_RATE = "SuccessRate"


def sum_key(key: str) -> str:
    return f"{key}_sum"


class EpisodeLog:
    def __init__(self, run: Run, log_info: Sequence[str], notes: dict[str, Array]) -> None:
        self._run = run
        self._asked = log_info
        self._unheard = set(log_info)  # No episode has had these, or lacked them.
        self._notes = notes

    def record(self, episodes: Sequence[Episode]) -> None:
        log, group = self._run.logger, self._run.group
        record_episodes(log, [(each.total, each.length) for each in episodes], group)
        own = together(group, lambda: list(map(self._figures_of, episodes)))
        figures = [each for of_rank in gather_json(group, own) for each in of_rank]
        if not figures:
            return
        self._record_with_zeros(_SUCCESS_RATE, _SUCCESS, figures)
        for key in self._asked:
            if values := [each[key] for each in figures if key in each]:
                log.record_tabular(key, sum(values) / len(values))
            is_heard = self._record_with_zeros(sum_key(key), f"heard.{key}", figures)
            if key in self._unheard and not is_heard and group.rank == 0:
                warn(f"log_info has {key!r}, which the first episodes lack")
            self._unheard.discard(key)

    def _record_with_zeros(self, key: str, note: str, figures: list[dict[str, float]]) -> bool:
        """Some environments mention a success or a cost only when there is one."""
        if note in self._notes or any(key in each for each in figures):
            self._notes[note] = np.array(True)
            total = sum(each.get(key, 0) for each in figures)
            self._run.logger.record_tabular(key, total / len(figures))
        return note in self._notes

    def _figures_of(self, episode: Episode) -> dict[str, float]:
        figures = {key: number_in(episode.info, key) for key in self._asked}
        figures |= {sum_key(key): total for key, total in episode.sums.items()}
        with suppress(ValueError):  # Nobody asked for it.
            figures[_SUCCESS_RATE] = number_in(episode.info, _SUCCESS)
        return {key: value for key, value in figures.items() if value is not None}
