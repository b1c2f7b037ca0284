"""Two workers beside one, what they exchange, and the cost of each kind of statistics."""

import common

common.use_one_core()


import os
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import speed

import baselines_fit as bf


def timed_fits(group: Any, job: str, fits: int) -> float:
    """The median seconds per evaluation of L-BFGS, or per fit of ValueBaseline."""
    os.sched_setaffinity(0, [common.ALL_CORES[-1 - group.rank]])
    xs, ys = (
        a[group.rank :: group.size].copy()
        for a in speed.data(400_000 if job == "lbfgs" else 50_000)
    )
    path = {"observations": xs, "returns": ys[:, 0], "steps": np.arange(len(xs)) % 1000}
    times = []
    for _ in range(fits + 1):
        group.allreduce(0)
        if job == "lbfgs":
            report = speed.regressor((32, 32), "relu", group=group).fit(xs, ys)
            times.append(report.seconds / report.evaluations)
        else:
            times.append(bf.ValueBaseline(17, seed=0, group=group).fit([path]).seconds)
    return float(np.median(times[1:]))


def on_workers(workers: int, job: str, fits: int) -> Callable[[], float]:
    return lambda: max(bf.run_workers(timed_fits, workers, job, fits, start_method="fork"))


class Counting:
    """A group that counts the rounds and the bytes of one rank."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size, self.totals = group, group.rank, group.size, np.zeros(2)

    def allreduce(self, array: Any) -> np.ndarray:
        self.totals += 1, np.asarray(array).nbytes
        return self.group.allreduce(array)

    def broadcast(self, array: Any) -> np.ndarray:
        self.totals += 1, np.asarray(array).nbytes
        return self.group.broadcast(array)


def traffic(group: Any) -> list[tuple[Any, ...]]:
    """From the difference between a short fit and a longer one."""
    cases = {
        "L-BFGS evaluation, 17-32-32-1": ((32, 32), bf.LbfgsOptimizer),
        "Adam step, 17-64-64-1": ((64, 64), lambda epochs: bf.AdamOptimizer(1e-3, epochs)),
    }
    rows = []
    for name, (hidden, optimizer) in cases.items():
        counts = []
        for length in (2, 10):
            model = speed.regressor(
                hidden, "tanh", group=(counting := Counting(group)), optimizer=optimizer(length)
            )
            counts.append([model.fit(*speed.data(1024)).evaluations, *counting.totals])
        evaluations, rounds, size = np.subtract(counts[1], counts[0])
        fixed = counts[0][1] - counts[0][0] * rounds / evaluations
        rows.append(
            (name, f"{rounds / evaluations:.0f}", f"{size / evaluations:,.0f}", f"{fixed:.0f}")
        )
    return rows


def microseconds(function: Callable[[], Any]) -> str:
    return f"{min(timeit.repeat(function, number=200, repeat=7)) / 200 * 1e6:.1f} µs"


def synced(group: Any) -> str:
    os.sched_setaffinity(0, [common.ALL_CORES[-1 - group.rank]])
    stats = bf.RunningMeanStd(shape=376)
    return microseconds(lambda: stats.sync(group))


def statistics() -> list[tuple[str, str, str]]:
    rows = np.random.default_rng(0).normal(size=(1000, 376))
    running, shared = bf.RunningMeanStd(shape=376), bf.SharedStats(376)
    normalizer, static = bf.Normalizer(376), bf.StaticNormalizer(376)
    static.offline_stats.feed(rows[0])
    cases = {
        "`RunningMeanStd`, one row": (lambda: running.update(rows[:1]), lambda: running.mean),
        "`RunningMeanStd`, 1,000 rows": (lambda: running.update(rows), lambda: running.mean),
        "`SharedStats`": (lambda: shared.feed(rows[0]), lambda: shared.m),
        "`Normalizer`": (lambda: normalizer(rows[0]), lambda: normalizer.stats.m),
        "`StaticNormalizer`": (lambda: static(rows[0]), lambda: static.offline_stats.m),
    }
    found = [(name, *map(microseconds, calls)) for name, calls in cases.items()]
    return [
        *found,
        (
            "`RunningMeanStd.sync`, two workers",
            bf.run_workers(synced, 2, start_method="fork")[0],
            "",
        ),
    ]


def main() -> None:
    options = common.parser(__doc__).parse_args()
    print(common.cpu_name(), "\n")
    os.sched_setaffinity(0, common.ALL_CORES)  # The unrelated runs choose their own cores.
    lbfgs = speed.beside_unrelated_runs(on_workers(2, "lbfgs", 1))
    print(f"Two workers, L-BFGS on 400,000 × 17 rows: {speed.speed_up(lbfgs)}")
    value = common.race({f"{n}": on_workers(n, "value", 3) for n in (1, 2)}, 5)
    print(
        f"ValueBaseline on 50,000 rows: {value['1']:.3f} s with one worker, "
        f"{value['2']:.3f} s with two\n"
    )
    header = ("Per", "Rounds", "Bytes from each rank", "Other rounds in a fit")
    common.print_table(header, bf.run_workers(traffic, 2, start_method="fork")[0])
    common.print_table(("376 columns", "Update", "Read"), statistics())
    speed_ups = {
        "L-BFGS, two workers": lbfgs["one"] / lbfgs["together"],
        "L-BFGS, two unrelated runs": lbfgs["one"] / lbfgs["unrelated"],
        "ValueBaseline, two workers": value["1"] / value["2"],
    }
    common.save_figure(
        common.bar_chart(speed_ups, "speed-up over one core"), options.out, "scaling"
    )


if __name__ == "__main__":
    main()
