"""PPO with the Critic on two workers, with NaN and huge rewards, unbroken and through 100 kills.

The two runs must end with the same bits and the same log, and the workers' memory must stay flat.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import common
import gymnasium as gym
import numpy as np

import baselines_fit as bf

STEPS = 512
MOST_GROWTH = 1.02


class Faulty(gym.Wrapper):
    """Pendulum, in which one episode in ten has a fault. Its seed fixes which, and at what step."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))

    def reset(self, **arguments: Any) -> Any:
        result = self.env.reset(**arguments)
        self.steps_to_fault = int(self.np_random.integers(1, 2000))
        self.fault = self.np_random.choice(["NaN observation", "NaN reward", "huge reward"])
        return result

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        self.steps_to_fault -= 1
        if self.steps_to_fault == 0 and self.fault == "NaN observation":
            observation = observation * np.nan
        elif self.steps_to_fault == 0:
            reward = np.nan if self.fault == "NaN reward" else 1e30
        return observation, reward, *rest


def train(out: Path, iterations: int) -> None:
    warnings.simplefilter("ignore")  # Each fault gets a warning.
    settings = {"algo": "ppo", "steps": STEPS, "envs": 2, "workers": 2, "seed": 0}
    bf.train(Faulty, out, iterations=iterations, resume=True, checkpoint_every=1, **settings)


def start(out: Path, iterations: int) -> subprocess.Popen:
    command = [sys.executable, __file__, "--train", str(out), "--iterations", str(iterations)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def rows_in(out: Path) -> int:
    log = out / "progress.csv"
    return max(0, log.read_bytes().count(b"\n") - 1) if log.exists() else 0


def wait_for_rows(process: subprocess.Popen, out: Path, rows: int) -> None:
    while rows_in(out) < rows:
        if process.poll() is not None:
            sys.exit(f"The run ended early: {process.communicate()[1]}")
        time.sleep(0.005)


def workers_of(process: subprocess.Popen) -> list[int]:
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return [int(pid) for pid in children.read_text().split()]


def megabytes(process: subprocess.Popen) -> float:
    """Return the resident memory of the largest worker."""
    pages = [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in workers_of(process)]
    return max(pages) * os.sysconf("SC_PAGE_SIZE") / 1e6


def unbroken(out: Path, iterations: int) -> list[float]:
    """Run to the end, and return the memory after a fifth of the run and near its end."""
    memory = []
    with start(out, iterations) as process:
        for share in (0.2, 0.95):
            wait_for_rows(process, out, int(share * iterations))
            memory.append(megabytes(process))
    return memory


def broken(out: Path, iterations: int, kills: int) -> None:
    """Kill the parent or a worker, each time at a random moment after the run has moved on."""
    rng = random.Random(0)
    for _ in range(kills):
        with start(out, iterations) as process:
            wait_for_rows(process, out, rows_in(out) + 1)
            time.sleep(rng.uniform(0, 0.1))
            with contextlib.suppress(ProcessLookupError):
                os.kill(rng.choice([process.pid, *workers_of(process)]), signal.SIGKILL)
            process.communicate()
    print(f"{kills} kills took the run to iteration {rows_in(out)} of {iterations}.")
    with start(out, iterations) as process:
        wait_for_rows(process, out, iterations)


def differences(first: Path, second: Path) -> list[str]:
    logs = [bf.read_log(out).filter(regex="^(?!.*Time)") for out in (first, second)]
    found = [] if logs[0].equals(logs[1]) else ["the log"]
    for name in ("policy.npz", "model.npz"):
        ours, theirs = (bf.load(out / name).state_dict() for out in (first, second))
        found += [f"{name}: {key}" for key in ours if ours[key].tobytes() != theirs[key].tobytes()]
    return found


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--iterations", type=int, default=1000)
    parser.add_argument("--train", type=Path, help="be the run that is killed, in this directory")
    options = parser.parse_args()
    if options.train:
        train(options.train, options.iterations)
        return

    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "whole")
        killed = Path(folder, "killed")
        early, late = unbroken(whole, options.iterations)
        broken(killed, options.iterations, options.kills)
        found = differences(whole, killed)
        failures = [
            len((out / "failures.jsonl").read_text().splitlines()) for out in (whole, killed)
        ]
    print(f"The unbroken run recorded {failures[0]} failures, and the killed one {failures[1]}.")
    print(f"A worker had {early:.1f} MB after a fifth of the run, and {late:.1f} MB near its end.")
    if late > MOST_GROWTH * early:
        found.append("the memory")
    sys.exit(f"These differ: {', '.join(found)}" if found else None)


if __name__ == "__main__":
    main()
