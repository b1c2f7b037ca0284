"""How soon input past each limit is refused, with the address space capped at 1 GB."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import common
import gymnasium as gym
import numpy as np

SPACES = {
    "states": {"observation_space": lambda: gym.spaces.Discrete(10**6)},
    "image": {"observation_space": lambda: gym.spaces.Box(0, 255, (4096, 4096, 3), np.uint8)},
    "actions": {"action_space": lambda: gym.spaces.Discrete(10**9)},
}


def spaced(kind):
    env = gym.make("CartPole-v1").unwrapped
    for name, make in SPACES[kind].items():
        setattr(env, name, make())
    return env


gym.register("Spaced-v0", spaced, disable_env_checker=True)


def commands(folder):
    out = ["--out", folder / "run"]
    with zipfile.ZipFile(folder / "huge.npz", "w") as archive, archive.open("x.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**10,)}
        np.lib.format.write_array_header_1_0(member, header)
    with (folder / "huge.csv").open("wb") as stream:
        stream.truncate(9 * 2**30)
    (folder / "keys.json").write_text("".join(f'{{"{key}": 1}}\n' for key in range(50_000)))
    (folder / "wide.json").write_text(json.dumps(dict.fromkeys(range(200), 1)) + "\n")
    cartpole = ["train", "CartPole-v1", *out]
    thousands = ",".join(map(str, range(1, 41)))
    for kind in SPACES:
        yield f"A space of {kind}", ["train", "limits:Spaced-v0", *out, "--env-arg", f"kind={kind}"]
    for flags in (
        "--envs 1e7",
        "--workers 1e5",
        "--epochs 1e9",
        "--steps 1e8",
        "--hidden-sizes 100000,100000",
        "--seeds 0-99999999",
    ):
        yield flags, [*cartpole, *flags.split()]
    sac = ["--algo", "sac", "--total-steps", "1e10", "--memory", "1e10"]
    yield "--memory 1e10", ["train", "Pendulum-v1", *out, *sac]
    sweep = ["--sweep", f"epochs={thousands}", "--sweep", f"envs={thousands}"]
    yield "1,600 combinations", [*cartpole, *sweep]
    yield "An archive of 80 GB", ["fit", folder / "huge.npz", *out]
    yield "A table of 9 GiB", ["fit", folder / "huge.csv", "--target", "y", *out]
    yield "A log of 50,000 keys", ["show", folder / "keys.json"]
    keys = [f"--key={key}" for key in range(200)]
    yield "200 panels", ["plot", folder / "wide.json", *keys, "-o", folder / "p.png"]


def refusal(arguments):
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "baselines_fit", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parent)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9)),
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - started
    return done.returncode, f"{seconds:.2f}", done.stderr.strip().removeprefix("baselines-fit: ")


def main():
    print(f"{common.cpu_name()}\n")
    with tempfile.TemporaryDirectory() as folder:
        rows = [(name, *refusal(arguments)) for name, arguments in commands(Path(folder))]
    common.print_table(["Input", "Status", "Seconds", "Message"], rows)


if __name__ == "__main__":
    main()
