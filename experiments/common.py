"""What the experiments share: one core, interleaved timing, and their tables and plots."""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

ALL_CORES = sorted(os.sched_getaffinity(0))
_CPU = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
HELD_TO_AVX2 = "--avx2" in sys.argv

# These must be set before NumPy, Numba or a peer is imported.
if HELD_TO_AVX2:
    os.environ |= {
        "NUMBA_CPU_NAME": "znver3" if "AuthenticAMD" in _CPU else "skylake",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+f16c,+popcnt,+sse4.2",
        "OPENBLAS_CORETYPE": "Haswell",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
    }
elif " avx512f " in _CPU:
    # Were OpenBLAS to take AVX2 here, the matrix rate would flatter us.
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"


def use_one_core() -> None:
    """Call before NumPy or a peer is imported, so that each sizes its thread pools to one."""
    os.sched_setaffinity(0, ALL_CORES[-1:])
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    if HELD_TO_AVX2:
        # XLA's library YNNPACK ignores the limit. Without it, XLA multiplies as fast as OpenBLAS.
        held = "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type= "
        os.environ["XLA_FLAGS"] = held + os.environ["XLA_FLAGS"]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--out", type=Path, default=Path("runs/experiments"), help="for plots and results"
    )
    result.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    return result


def cpu_name() -> str:
    lines = _CPU.splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = fields.get("flags", "").split()
    unit = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else platform.machine()
    unit = "held to AVX2" if HELD_TO_AVX2 else unit
    return f"{fields.get('model name', platform.processor())} ({unit}, {len(ALL_CORES)} cores)"


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(contestants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each one's median time. They take turns, after a round that warms up and compiles."""
    times = [{name: run() for name, run in contestants.items()} for _ in range(rounds + 1)]
    return {name: median(turn[name] for turn in times[1:]) for name in contestants}


@cache
def _matrices() -> Any:
    import numpy as np

    return np.random.default_rng(0).random((3, 1024, 1024), np.float32)


def seconds_per_flop() -> float:
    """Of NumPy on large float32 matrices. It is quick enough to take a turn in a `race`."""
    import numpy as np

    a, b, out = _matrices()
    return seconds(lambda: np.matmul(a, b, out)) / (2 * len(a) ** 3)


def matmul_rate() -> float:
    return 1 / race({"": seconds_per_flop}, 15)[""]


def training_flop(sizes: Sequence[int]) -> int:
    """Of one row's products, forwards and backwards. The inputs need no derivative."""
    weights = [m * n for m, n in pairwise(sizes)]
    return 6 * sum(weights) - 2 * weights[0]


def remembered(folder: Path, name: str, run: Callable[[], Any]) -> Any:
    """A long run's JSON result, kept in the folder so that an experiment can be continued."""
    file = folder / "results" / f"{name}.json"
    if not file.exists():
        result = json.dumps(run())
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(result)
    return json.loads(file.read_text())


def with_error(values: Sequence[float], digits: int = 0) -> str:
    """The mean ± its standard error."""
    return f"{fmean(values):.{digits}f} ± {stdev(values) / len(values) ** 0.5:.{digits}f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()
    sys.stdout.flush()


def save_figure(figure: Any, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{name}.png", dpi=110)
    print(f"The plot is {folder / name}.png")


def bar_chart(values: Mapping[str, float], label: str, log: bool = False) -> Any:
    from matplotlib.figure import Figure

    figure = Figure((9, 1.2 + 0.32 * len(values)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(values), list(values.values()), log=log), fmt=" %.3g")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel=label, title=cpu_name())
    return figure
