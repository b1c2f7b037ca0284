"""Returns on suites of tasks, for one version of the library or for several on the same seeds.

A side is a commit or a folder with the package, and then any settings of `train`:

    python experiments/benchmark.py .
    python experiments/benchmark.py main . --short
    python experiments/benchmark.py . ". gae_lambda=0.95" --suites ppo discrete

Later sides are compared with the first. Finished runs are kept, and are known by their code.
A baseline may also be one of `critics.py`.
"""

import argparse
import ast
import hashlib
import io
import json
import math
import os
import pkgutil
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, variance
from typing import Any, NamedTuple

import common
import numpy as np
from scipy import stats
from tasks import SHORT, SUITES, Task

PACKAGE = "baselines_fit"
GREEDY_STEPS = 5000
GREEDY_EPISODES = (10, 200)  # Within these bounds, there are as many as take those steps.
MEASURES = {"greedy": "the last policy's greedy return", "training": "the mean return in training"}


class Side(NamedTuple):
    label: str
    code: Path  # This is a copy, so that the source may change while the runs go on.
    settings: dict[str, Any]


class Run(NamedTuple):
    side: Side
    suite: str
    task: Task
    seed: int

    @property
    def file(self) -> Path:
        settings = json.dumps(self.side.settings, sort_keys=True).encode()
        name = f"{self.task.algo}-{self.task.name}-{self.task.steps}-{self.seed}.json"
        return self.side.code / "results" / hashlib.sha256(settings).hexdigest()[:12] / name

    def result(self, measure: str) -> Any:
        return json.loads(self.file.read_text())[measure]


def side_of(label: str, out: Path) -> Side:
    source, *pairs = shlex.split(label)
    settings = {name: _value(text) for name, text in (pair.split("=", 1) for pair in pairs)}
    with tempfile.TemporaryDirectory() as folder:
        package = Path(source, PACKAGE)
        if not package.is_dir():
            archive = subprocess.check_output(["git", "archive", source, PACKAGE])
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
            package = Path(folder, PACKAGE)
        digest = hashlib.sha256()
        for file in sorted(package.rglob("*.py")):
            digest.update(str(file.relative_to(package)).encode() + file.read_bytes())
        code = out.resolve() / "benchmark" / digest.hexdigest()[:12]
        if not code.exists():
            shutil.copytree(package, code / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    return Side(label, code, settings)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def launch(run: Run) -> None:
    """Give a run a process of its own, which imports its side's code and has one thread."""
    if run.file.exists():
        return
    job = json.dumps([run.suite, run.task.name, run.task.steps, run.seed, run.side.settings])
    command = [sys.executable, "-c", "import benchmark, sys; benchmark.measure(*sys.argv[1:])"]
    path = os.pathsep.join(map(str, [run.side.code, Path(__file__).resolve().parent]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    run.file.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([*command, job, run.file], env=environment, cwd=run.side.code, check=True)
    where = f"{run.side.label}: {run.task.algo} on {run.task.name}, seed {run.seed}"
    print(f"{where}: {run.result('greedy'):.4g}", file=sys.stderr)


def measure(job: str, file: str) -> None:
    """Train and evaluate once, in the process that `launch` started."""
    import curves

    import baselines_fit as bf

    suite, name, steps, seed, settings = json.loads(job)
    task = next(task for task in SUITES[suite] if task.name == name)._replace(steps=steps)
    env = task.make or task.name
    if ":" in settings.get("baseline", ""):
        settings["baseline"] = pkgutil.resolve_name(settings["baseline"])(task.steps)
    started = time.process_time()
    policy, _, log = bf.train(env, algo=task.algo, total_steps=task.steps, seed=seed, **settings)
    seconds = time.process_time() - started

    lengths = bf.evaluate(policy, env, episodes=2, seed=seed).lengths
    episodes = int(np.clip(GREEDY_STEPS / lengths.mean(), *GREEDY_EPISODES))
    curve = curves.curve_of(log, seconds)
    result = {
        "greedy": fmean(bf.evaluate(policy, env, episodes=episodes, seed=seed + 1).returns),
        "training": curves.mean_return(curve),
        "seconds": seconds,
        "curve": curve,
    }
    unfinished = Path(file).with_suffix(".part")
    unfinished.write_text(json.dumps(result))
    unfinished.replace(file)


def variance_shares(scores: Sequence[Sequence[float]]) -> np.ndarray:
    """Each task's part of the variance of the mean over tasks. Only the seeds vary."""
    return np.array([variance(own) / len(own) for own in scores]) / len(scores) ** 2


def mean_over_tasks(scores: Sequence[Sequence[float]]) -> str:
    """The mean ± its standard error, and its 95% interval, from each task's scores by seed.

    The degrees of freedom are Satterthwaite's.
    """
    mean, seeds = fmean(map(fmean, scores)), len(scores[0])
    if seeds == 1:
        return f"{mean:.3f}"
    shares = variance_shares(scores)
    error = math.sqrt(shares.sum())
    freedom = (seeds - 1) * error**4 / np.square(shares).sum() if error else 1
    reach = stats.t.ppf(0.975, freedom) * error
    return f"{mean:.3f} ± {error:.3f} ({mean - reach:.3f} to {mean + reach:.3f})"


def report(
    suite: str, tasks: list[Task], sides: list[Side], seeds: Sequence[int], measure: str
) -> None:
    def results(side: Side, task: Task, key: str = measure) -> list[float]:
        return [Run(side, suite, task, seed).result(key) for seed in seeds]

    def cell(side: Side, task: Task) -> str:
        returns = results(side, task)
        digits = max(0, 3 - len(str(int(task.good - task.poor))))
        mean = common.with_error(returns, digits) if len(seeds) > 1 else f"{returns[0]:.{digits}f}"
        return f"{mean}, {fmean(results(side, task, 'seconds')):.0f} s"

    def scores(side: Side) -> np.ndarray:
        return np.array([list(map(task.score, results(side, task))) for task in tasks])

    rows = [(task.name, f"{task.steps:,}", *(cell(s, task) for s in sides)) for task in tasks]
    rows.append(("Mean score", "", *(mean_over_tasks(scores(side).tolist()) for side in sides)))
    if gains := [(scores(side) - scores(sides[0])).tolist() for side in sides[1:]]:
        rows.append(("Less the first", "", "", *map(mean_over_tasks, gains)))
    common.print_table((suite, "Steps", *(side.label for side in sides)), rows)


def chosen_tasks(options: argparse.Namespace) -> dict[str, list[Task]]:
    def is_chosen(suite: str, task: Task) -> bool:
        is_named = options.tasks is None or task.name in options.tasks
        return is_named and (task.name in SHORT[suite] or not options.short)

    def of_suite(suite: str) -> list[Task]:
        tasks = (task for task in SUITES[suite] if is_chosen(suite, task))
        return [task._replace(steps=options.steps or task.steps) for task in tasks]

    chosen = {suite: of_suite(suite) for suite in options.suites}
    return {suite: tasks for suite, tasks in chosen.items() if tasks}


def main() -> None:
    parser = common.parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    names = sorted({task.name for tasks in SUITES.values() for task in tasks})
    parser.add_argument("sides", nargs="+")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--tasks", nargs="+", choices=names, metavar="TASK", help="only these")
    parser.add_argument("--short", action="store_true", help="only a few tasks of each suite")
    parser.add_argument("--steps", type=int, help="in place of each task's own")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--measure", choices=MEASURES, default="greedy")
    parser.add_argument("--jobs", type=int, default=len(common.ALL_CORES), help="runs at once")
    options = parser.parse_args()

    sides = [side_of(label, options.out) for label in options.sides]
    suites = chosen_tasks(options)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    runs = [
        Run(side, suite, task, seed)
        for seed in seeds
        for suite, tasks in suites.items()
        for task in tasks
        for side in sides
    ]
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(launch, {run.file: run for run in runs}.values()))

    print(f"{common.cpu_name()}; {MEASURES[options.measure]} ± its standard error,")
    print(f"on seeds {seeds[0]} to {seeds[-1]}, and a run's seconds on one core\n")
    for suite, tasks in suites.items():
        report(suite, tasks, sides, seeds, options.measure)


if __name__ == "__main__":
    main()
