"""The examples in the README and the manual run as they stand."""

import re
import subprocess
import sys

import pytest
from groups import NEEDS_MPI, mpiexec
from helpers import ROOT

import baselines_fit as bf

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}", marks=[NEEDS_MPI] * ("mpiexec" in code))
    for page in PAGES
    for number, code in enumerate(examples(page))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(code)
    command = [sys.executable, "example.py"]
    done = (
        mpiexec(2, "example.py")
        if "mpiexec" in code
        else subprocess.run(command, capture_output=True, text=True)
    )
    assert done.returncode == 0, done.stderr
    assert ("Warning" in done.stderr) == ("# Warns" in code), done.stderr
    if "runs/mine" in code:
        assert len(code.splitlines()) < 20
        assert bf.read_log("runs/mine")["vf_ExplainedVariance"].iloc[-1] > 0.2


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in bf.__all__ if name not in text] == []
