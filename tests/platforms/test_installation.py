"""Imports, and the package as pip installs it."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, python


def test_heavy_libraries_wait_for_their_first_use():
    loaded = python("import sys, baselines_fit; print(*sys.modules)").split()
    heavy = {"numba", "pytensor", "pandas", "matplotlib", "gymnasium", "mpi4py", "scipy", "torch"}
    assert not heavy & set(loaded)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_outside_the_checkout(tmp_path, source):
    def run(*command, **options):
        subprocess.run(
            list(map(str, command)), check=True, capture_output=True, cwd=tmp_path, **options
        )

    clone = tmp_path / "clone"
    shutil.copytree(
        ROOT / "baselines_fit",
        clone / "baselines_fit",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, clone)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation")
    if source == "wheel":
        run(*pip, "wheel", *offline, clone)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.org")
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *step)
        package = f"git+{clone.as_uri()}"
    site = tmp_path / "site"
    run(*pip, "install", *offline, "--target", site, package)
    modules = [
        {f.relative_to(top) for f in top.glob("baselines_fit/**/*.py")} for top in (site, ROOT)
    ]
    assert modules[0] == modules[1]
    example = ROOT / "examples" / "cartpole.npz"
    run(
        site / "bin/baselines-fit",
        "fit",
        example,
        "--out",
        "run",
        "--baseline",
        "linear",
        env={"PYTHONPATH": site},
    )
    assert (tmp_path / "run" / "model.npz").exists()
    assert list(site.rglob("*.nbc")), "the installed copy did not run"
