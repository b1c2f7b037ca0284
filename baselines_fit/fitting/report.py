"""What a fit returns."""

import math
from dataclasses import dataclass
from pathlib import Path

from ..checks import Array


@dataclass(frozen=True, eq=False)
class Failure:
    """A batch that was rolled back, or the rows that were dropped.

    ``rows`` are indices into this rank's arrays, or into its paths laid end to end. ``reason``
    says what was wrong and where. ``file`` is the record that repeats it, if one was written.
    """

    rows: Array
    reason: str
    file: Path | None


@dataclass(frozen=True)
class FitReport:
    """What one call of ``fit`` did.

    Attributes:
        loss_before: The loss of the normalised targets, as a mean over the batches that trained.
            It is NaN if none did, and so are the next three.
        loss_after: The same, after each batch's step.
        mean_kl: The mean KL of the batches' own steps. It is NaN without a trust region.
        total_kl: The KL between the model before and after the whole call, likewise.
        rows: The rows in the batches that trained, across the group.
        batches: The batches that trained, including stalled ones.
        stalled: The batches that found no step inside the trust region.
        evaluations: The gradients and Fisher products that were computed.
        seconds: The time of the call.
        failures: A `Failure` for each batch that was rolled back, and one for any dropped rows.
    """

    loss_before: float
    loss_after: float
    mean_kl: float
    total_kl: float
    rows: int
    batches: int
    stalled: int
    evaluations: int
    seconds: float
    failures: list[Failure]


def untrained(seconds: float) -> FitReport:
    """Return the report of a call that only kept its rows for later."""
    return FitReport(math.nan, math.nan, math.nan, math.nan, 0, 0, 0, 0, seconds, [])
