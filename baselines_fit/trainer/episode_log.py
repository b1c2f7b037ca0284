"""Logs the episodes that ended in an iteration: their returns, and what their last steps said."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..envs.scoring import Episode
from ..errors import warn
from ..logs.episodes import record_episodes
from ..parallel.group import gather_json, together
from ..runs.run import Run

_SUCCESS = "is_success"


class EpisodeLog:
    def __init__(self, run: Run, log_info: Sequence[str], notes: dict[str, Array]) -> None:
        self._run = run
        self._asked = log_info
        self._keys = list(dict.fromkeys([_SUCCESS, *log_info]))
        self._unheard = set(log_info)  # No episode has had these, or lacked them.
        self._notes = notes

    def record(self, episodes: Sequence[Episode]) -> None:
        log, group = self._run.logger, self._run.group
        record_episodes(log, [(each.total, each.length) for each in episodes], group)
        own = together(group, lambda: [self._numbers_in(each.info) for each in episodes])
        infos = [info for of_rank in gather_json(group, own) for info in of_rank]
        if not infos:
            return
        # Some environments mention success only when there is one.
        if _SUCCESS in self._notes or any(_SUCCESS in info for info in infos):
            self._notes[_SUCCESS] = np.array(True)
            log.record_tabular("SuccessRate", fmean(info.get(_SUCCESS, 0) for info in infos))
        for key in self._asked:
            values = [info[key] for info in infos if key in info]
            if key in self._unheard and not values and group.rank == 0:
                warn(f"log_info has {key!r}, which the first episodes' last steps lack")
            self._unheard.discard(key)
            if values:
                log.record_tabular(key, sum(values) / len(values))

    def _numbers_in(self, given: Mapping[str, Any]) -> dict[str, float]:
        numbers = {}
        for key in self._keys:
            if given.get(key) is None:
                continue
            try:
                numbers[key] = float(checks.numeric(key, given[key]).item())
            except (TypeError, ValueError):
                if key in self._asked:
                    raise ValueError(
                        f"log_info needs one number as info[{key!r}], got {given[key]!r}"
                    ) from None
        return numbers
