"""What a fit returns."""

from dataclasses import dataclass
from pathlib import Path

from ..checks import Array


@dataclass(frozen=True, eq=False)
class Failure:
    """A batch that was rolled back, or the rows that were dropped."""

    rows: Array  # Indices into this rank's arrays, or into its paths laid end to end.
    reason: str
    file: Path | None  # The record that repeats it, if one was written.


@dataclass(frozen=True)
class FitReport:
    """Losses and ``mean_kl`` are means over the batches that trained, and NaN if none did."""

    loss_before: float
    loss_after: float
    mean_kl: float
    total_kl: float
    rows: int  # In the batches that trained, across the group.
    batches: int  # That trained, stalled ones included.
    stalled: int
    evaluations: int
    seconds: float
    failures: list[Failure]


def log_entries(report: FitReport, trust_region: bool) -> dict[str, float]:
    kl = {"MeanKL": report.mean_kl, "TotalKL": report.total_kl} if trust_region else {}
    return {
        "LossBefore": report.loss_before,
        "LossAfter": report.loss_after,
        "dLoss": report.loss_before - report.loss_after,
        **kl,
        "RolledBack": len(report.failures),
        "Stalled": report.stalled,
        "FitTime": report.seconds,
    }
