"""Where the `QCritic`'s sweeps come from: its own memory, and any demonstrations and hindsight."""

from dataclasses import dataclass

import numpy as np

from ..checks import Array
from ..data.batch import Batch, joined
from .hindsight import Hindsight
from .replay_buffer import SEGMENT_STEPS, ReplayBuffer

_RELABELLED_SHARE = 0.8  # This follows Andrychowicz et al. (2017).


@dataclass(frozen=True)
class Replay:
    demonstrations: ReplayBuffer | None = None
    demonstrated_share: float = 0.0
    hindsight: Hindsight | None = None

    def sweep(self, buffer: ReplayBuffer, rows: int, new: int, rng: np.random.Generator) -> Batch:
        """Draw so many rows in segments, and add the buffer's ``new`` last steps."""
        parts = []
        for source, plain, relabelled in self._shares(buffer, rows):
            if self.hindsight is not None and relabelled:
                numbers, goals = self.hindsight.draw(source, relabelled, rng)
                parts.append(self.hindsight.relabelled(_steps(source, numbers, 0), goals))
            own_new = new if source is buffer else 0
            parts.append(_steps(source, source.segments(plain, rng), own_new))
        return joined(parts)

    def observations(self, buffer: ReplayBuffer, rows: int, rng: np.random.Generator) -> Array:
        """Draw flat observations in the same shares, in no order."""
        parts = []
        for source, plain, relabelled in self._shares(buffer, rows):
            if self.hindsight is not None and relabelled:
                numbers, goals = self.hindsight.draw(source, relabelled, rng)
                parts.append(self.hindsight.aimed(source.steps(numbers)["observations"], goals))
            parts.append(source.steps(source.draw(plain, rng))["observations"])
        return rng.permutation(np.concatenate(parts))

    def _shares(self, buffer: ReplayBuffer, rows: int) -> list[tuple[ReplayBuffer, int, int]]:
        """Return each source, with its rows as they are and its relabelled rows."""
        counts = [(buffer, rows)]
        if self.demonstrations is not None:
            shown = int(self.demonstrated_share * rows)
            counts = [(self.demonstrations, shown), (buffer, rows - shown)]
        share = _RELABELLED_SHARE if self.hindsight and self.hindsight.goals.is_trusted else 0
        return [(source, n - int(share * n), int(share * n)) for source, n in counts]


def _steps(buffer: ReplayBuffer, drawn: Array, new: int) -> Batch:
    """Return the ``drawn`` segments and the ``new`` last steps, each with its ``number``."""
    numbers = np.append(drawn, np.arange(buffer.count - new, buffer.count))
    if len(numbers) == 0:
        return buffer.template
    steps = buffer.steps(numbers)
    columns = {name: steps[name] for name in steps.columns if name != "back"}
    columns["ends"][: len(drawn)][::-SEGMENT_STEPS] = True
    columns["ends"][:-1] |= (numbers - steps["back"])[1:] != numbers[:-1]  # Another env's.
    return Batch(columns | {"new": np.arange(len(numbers)) >= len(drawn), "number": numbers})
