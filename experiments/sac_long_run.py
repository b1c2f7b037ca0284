"""One long run of SAC, with its checkpoints: return, time for a step and memory, in each tenth."""

import common

common.use_one_core()

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import baselines_fit as bf


def resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--task", default="Walker2d-v5")
    parser.add_argument("--steps", type=int, default=1_250_000, help="the memory holds 1,000,000")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = options.out / f"sac-long-{options.task}-{options.seed}"
    flags = ["--total-steps", options.steps, "--seed", options.seed, "--out", folder]
    command = [
        sys.executable,
        "-m",
        "baselines_fit",
        "train",
        options.task,
        "--algo",
        "sac",
        *flags,
    ]

    log_file, samples = folder / "progress.csv", []
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if log_file.exists():
                rows = log_file.read_bytes().count(b"\n") - 1
                samples.append((rows, time.perf_counter(), resident_megabytes(process.pid)))
            time.sleep(2)
    done, clock, megabytes = np.transpose(samples)

    log, table = bf.read_log(folder), []
    for part in np.array_split(np.arange(len(log)), 10):
        own = log.iloc[part]
        first, last = np.flatnonzero((part[0] <= done) & (done <= part[-1]))[[0, -1]]
        steps = (done[last] - done[first]) * options.steps / len(log)
        table.append(
            (
                f"{own['TotalSteps'].iloc[-1]:,}",
                f"{own['AverageReturn'].mean():.0f}",
                f"{1000 * (clock[last] - clock[first]) / steps:.2f}",
                f"{megabytes[first : last + 1].max():.0f}",
            )
        )
    print(f"{common.cpu_name()}\n")
    common.print_table(("Steps", "Return", "ms a step", "Resident MB"), table)
    greedy = bf.evaluate(bf.load(folder), options.task, seed=options.seed).returns
    print(f"The greedy return is {common.with_error(greedy.tolist())}")


if __name__ == "__main__":
    main()
