"""Start-up times and peak memory, each measured in a new process. It needs Linux."""

import os
import subprocess
import sys
import tempfile
from statistics import median

import common

TIMED = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
FIRST_FIT = (
    "import numpy as np, baselines_fit as bf; x = np.random.randn(300, 4); "
    "model = bf.GaussianMLPRegressor(4, 1); model.fit(x, x[:, 0]); model.predict(x)"
)
FIRST_CONV_FIT = (
    "import numpy as np, baselines_fit as bf; x = np.zeros((64, 24, 24, 1), np.uint8); "
    "model = bf.GaussianConvBaseline(x.shape[1:]); path = {'observations': x}; "
    "model.fit([{**path, 'returns': np.arange(64.0)}]); model.predict(path)"
)
PEAK = """
import re, numpy as np, baselines_fit as bf
def status(key): return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def peak(function):
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    function()
    return (status("VmHWM") - before) * 1024 / 1e6
xs = np.random.default_rng(0).standard_normal(({rows}, 17))
ys = np.sin(xs[:, 0])
if {mapped}:
    np.save("{folder}/xs.npy", xs), np.save("{folder}/ys.npy", ys)
    xs, ys = (np.load(f"{folder}/{{name}}.npy", mmap_mode="r") for name in ("xs", "ys"))
model = bf.GaussianMLPRegressor(17, 1, {arguments})
model.fit(xs[:100], ys[:100]), model.predict(xs[:100])
print(peak(lambda: model.fit(xs, ys)), peak(lambda: model.predict(xs)) - len(xs) * 8 / 1e6)
"""
SHORT = "optimizer=bf.PenaltyLbfgsOptimizer(2, max_penalty_itr=1)"
BUFFERED = "optimizer=bf.AdamOptimizer(max_epochs=1, shuffle_buffer=10_000)"


def run(code: str, **environment: str) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    return [float(word) for word in output.split()]


def main() -> None:
    print(common.cpu_name(), "\n")
    with tempfile.TemporaryDirectory() as folder:
        starts = [
            ("`import baselines_fit`", "import baselines_fit", 5),
            ("`import scipy.optimize`", "import scipy.optimize", 5),
            ("Import, first fit and predict, empty cache", FIRST_FIT, 1),
            ("The same in a later process", FIRST_FIT, 5),
            ("A convolution's, with an empty cache", FIRST_CONV_FIT, 1),
        ]
        rows = []
        for name, code, repeats in starts:
            cache = os.path.join(folder, "images" if code is FIRST_CONV_FIT else "rows")
            times = [run(TIMED.format(code), NUMBA_CACHE_DIR=cache)[0] for _ in range(repeats)]
            rows.append((name, f"{median(times):.2f} s"))
        common.print_table(("Start", "Time"), rows)
        fits = [
            ("Fused, trust region", 2_000_000, False, SHORT),
            ("Fused, Adam", 2_000_000, False, "optimizer=bf.AdamOptimizer(max_epochs=1)"),
            ("PyTensor, trust region", 2_000_000, False, SHORT + ", engine='pytensor'"),
            ("Memory-mapped, `shuffle_buffer`", 2_000_000, True, BUFFERED),
            ("Memory-mapped, `shuffle_buffer`", 8_000_000, True, BUFFERED),
        ]
        rows = []
        for name, count, mapped, arguments in fits:
            fit, predict = run(
                PEAK.format(rows=count, mapped=mapped, folder=folder, arguments=arguments)
            )
            beyond = "" if mapped else f"{max(predict, 0):.0f} MB"
            rows.append(
                (name, f"{count:,}", f"{count * 18 * 4 / 1e6:.0f} MB", f"{fit:.0f} MB", beyond)
            )
    common.print_table(
        ("Fit", "Rows of 17", "A float32 copy", "Peak of `fit`", "`predict`, beyond its result"),
        rows,
    )


if __name__ == "__main__":
    main()
