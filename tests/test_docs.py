"""The examples in the README and the manual run, their links resolve, and no key is left out."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from groups import NEEDS_MPI, mpiexec
from helpers import ROOT, episodes, regression, regressor, unbounded

import baselines_fit as bf
from baselines_fit.algorithms import ALGORITHMS
from baselines_fit.algorithms.learner import settings_class
from baselines_fit.cli.main import main
from baselines_fit.critics import BASELINES
from baselines_fit.runs.settings import declared

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST_PAGE = ROOT / "docs" / "getting-started.md"
FROM_LOGS = ROOT / "docs" / "from-logs.md"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
INLINE_CODE = re.compile(r"`([^`]+)`")


def code_blocks(page):
    """The language and the code of each of the page's fenced blocks."""
    return CODE_BLOCK.findall(page.read_text(encoding="utf-8"))


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def independent_examples():
    """The Python examples of all pages but those whose examples build on each other."""
    for page in PAGES:
        if page in (FIRST_PAGE, FROM_LOGS):
            continue
        examples = [code for language, code in code_blocks(page) if language == "python"]
        for number, code in enumerate(examples):
            marks = [NEEDS_MPI] if "mpiexec" in code else []
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=marks)


def run_example(code):
    """Run the code in the current directory, and return what it printed."""
    Path("example.py").write_text(code, encoding="utf-8")
    if "mpiexec" in code:
        done = mpiexec(2, "example.py")
    else:
        done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("Warning" in done.stderr) == ("# Warns" in code), done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("code", list(independent_examples()))
def test_an_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example(code)
    if "runs/mine" in code:
        assert len(code.splitlines()) < 20
        assert bf.read_log("runs/mine")["vf_ExplainedVariance"].iloc[-1] > 0.2


def run_commands(script):
    """Run the script's baselines-fit commands. Installing is left out."""
    for line in script.splitlines():
        program, *arguments = shlex.split(line)
        if program != "baselines-fit":
            continue
        assert main(arguments) == 0, line


def test_the_first_page_works_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = ""
    for language, code in code_blocks(FIRST_PAGE):
        if language == "sh":
            run_commands(code)
        else:
            printed += run_example(code)

    assert float(re.search(r"The return is (\d+)", printed)[1]) > 400
    assert Path("runs/first.png").exists()
    log = bf.read_log("runs/first")
    assert log["Iteration"].tolist() == list(range(30))
    table = "\n".join(line for line in prose(FIRST_PAGE).splitlines() if line.startswith("|"))
    explained_keys = set(INLINE_CODE.findall(table))
    assert explained_keys
    assert explained_keys <= set(log.columns)


@pytest.mark.slow
def test_a_rules_logs_lead_to_a_better_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "".join(code for language, code in code_blocks(FROM_LOGS) if language == "python")
    rule, estimate, policy = (float(line.split()[-1]) for line in run_example(code).splitlines())
    assert rule < estimate < 0
    assert policy > rule + 30
    assert Path("policy.onnx").exists()


@pytest.mark.slow
def test_the_example_of_several_agents_learns(tmp_path):
    pytest.importorskip("mpe2")
    example = ROOT / "examples" / "pettingzoo_ppo.py"
    subprocess.run([sys.executable, example, "--iterations", "20", "--out", tmp_path], check=True)
    returns = bf.read_log(tmp_path)["AverageReturn"]
    assert returns[-5:].mean() > returns[:3].mean() + 2


@pytest.mark.slow
def test_the_study_goes_from_a_question_to_a_verdict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for language, code in code_blocks(ROOT / "docs" / "comparing.md"):
        if language == "sh":
            run_commands(code)
    verdict = (
        r"Over the run, a run of \[baseline=critic\] beats [^.]*\.\d+\. The difference is beyond"
    )
    assert re.search(verdict, " ".join(capsys.readouterr().out.split()))
    assert Path("runs/study.png").exists()
    assert len(list(Path("runs/sweep").glob("*/seed-*/policy.npz"))) == 16


@pytest.mark.slow
def test_the_page_of_commands_runs_in_a_shell_from_top_to_bottom(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = code_blocks(ROOT / "docs" / "commands.md")
    scripts = [code for language, code in blocks if language == "sh"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-ec", "".join(scripts)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    made = {"pendulum.mp4", "policy.onnx", "predictions.csv", "values.csv", "baselines.png"}
    assert made <= set(os.listdir(tmp_path / "runs"))


def test_the_commands_on_environments_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, code in code_blocks(ROOT / "docs" / "environments.md"):
        if language == "sh":
            run_commands(code)
    assert Path("runs/stacked/policy.npz").exists()


def test_the_trainers_page_has_each_algorithms_defaults():
    rows = [line.split("|")[1:-1] for line in prose(ROOT / "docs" / "trainer.md").splitlines()]
    rows = [row for row in rows if len(row) == 2 + len(ALGORITHMS)]
    cells = {row[0].strip(" `"): [cell.strip() for cell in row[2:]] for row in rows}
    for column, algo in enumerate(ALGORITHMS):
        documented = {name: own[column] for name, own in list(cells.items())[2:] if own[column]}
        settings = declared(settings_class(algo)).values()
        assert documented == {each.name: str(each.default) for each in settings if each.help}


def test_every_public_name_is_documented():
    """A name counts if it stands whole in inline code or a signature. An example is not enough."""
    code = []
    for page in PAGES:
        code += INLINE_CODE.findall(prose(page))
        code += [block for language, block in code_blocks(page) if language == "text"]
    # A name before "=" is a keyword argument, and one after "-" is a flag.
    documented = set(re.findall(r"(?<![\w-])\w+(?![\w=])", " ".join(code)))
    assert [name for name in bf.__all__ if name not in documented] == []


def documented_keys(*headings, prefix=""):
    """The keys in the first column of the tables under these headings of the page of keys."""
    parts = prose(ROOT / "docs" / "logs.md").split("\n## ")
    sections = dict(part.split("\n", 1) for part in parts)
    text = "\n".join(sections[heading] for heading in headings)
    cells = re.findall(r"^\|([^|]*)\|", text, re.MULTILINE)
    return {prefix + key for key in INLINE_CODE.findall(" ".join(cells))}


def baseline_keys():
    return documented_keys("Every model", "Baselines", prefix="vf_")


def logged_keys(directory):
    return set(bf.read_log(directory).columns)


def test_a_regressors_keys_are_documented(tmp_path):
    with bf.TabularLogger(tmp_path) as log:
        regressor(logger=log).fit(*regression())
    assert logged_keys(tmp_path) == documented_keys("Every model")


def test_the_baselines_keys_are_documented(tmp_path):
    with bf.TabularLogger(tmp_path) as log:
        for name, kind in BASELINES.items():
            shape = (8, 8, 1) if name == "conv" else (64,)
            baseline = kind(shape, logger=log)
            paths = episodes(count=2, width=64)
            for path in paths:
                path.update(terminated=False, final_observation=path["observations"][-1])
            bf.add_advantages(paths, baseline)
            baseline.fit(paths)
            log.dump_tabular()
    assert logged_keys(tmp_path) == baseline_keys()


def test_the_keys_of_a_critics_second_head_are_documented(tmp_path):
    observations, rewards = regression(outputs=2)
    ends = np.ones(len(rewards), bool)
    with bf.TabularLogger(tmp_path) as log:
        bf.Critic(4, heads=2, logger=log).update(observations, rewards, observations, ends, ~ends)
    others = logged_keys(tmp_path) - baseline_keys()
    assert others == documented_keys("Baselines", prefix="vf_Head1_")


def test_the_trainers_keys_are_documented():
    logged = set()
    for algo in ALGORITHMS:
        (row,) = bf.train("Pendulum-v1", algo=algo, iterations=1, steps=64).log
        logged |= set(row)
    own = documented_keys("Episodes", "The trainer") | documented_keys(
        "The policy", prefix="policy_"
    )
    own |= documented_keys("Every model", "Baselines", "Action values", prefix="qf_") - {
        "qf_MeanKL",
        "qf_TotalKL",
    }
    of_models = baseline_keys() | documented_keys("Every model", prefix="policy_")
    assert logged - of_models - own == {"Iteration"}
    assert own <= logged


def test_the_loops_keys_are_documented(tmp_path):
    xs, ys = regression()
    model = unbounded(optimizer=bf.AdamOptimizer(max_epochs=1))
    with bf.TabularLogger(tmp_path) as log:
        hooks = [
            bf.Validation(model, xs, ys),
            bf.EarlyStopping(model, patience=1),
            bf.Annealing(model, 0.5),
            bf.Logging(log),
            bf.Checkpointing(bf.Checkpoints(tmp_path, {"model": model})),
        ]
        bf.TrainingLoop(lambda _: model.fit(xs, ys, log=False), max_epochs=1, hooks=hooks).run()
    assert logged_keys(tmp_path) == documented_keys("The loop")


def test_the_keys_of_fit_on_rollouts_are_documented(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bf.write_rollouts("several.npz", [episodes(), episodes()])
    bf.write_rollouts("one.npz", [episodes()])
    run_commands("baselines-fit fit several.npz --out several")
    run_commands("baselines-fit fit one.npz --epochs 1 --out one")
    shared = documented_keys("Episodes") | {"Iteration"}
    assert logged_keys("several") - baseline_keys() == shared | {"ExplainedVariance"}
    assert logged_keys("one") - baseline_keys() == shared | documented_keys("The fit command")


def test_the_keys_of_fit_on_a_table_are_documented(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("table.csv", np.column_stack(regression(width=2)), delimiter=",", header="a,b,y")
    run_commands("baselines-fit fit table.csv --target y --epochs 1 --anneal 0.5 --out run")
    assert logged_keys("run") - documented_keys("Every model") == documented_keys("The loop")


@pytest.mark.slow
def test_the_callbacks_keys_are_documented():
    sb3 = pytest.importorskip("stable_baselines3")

    def keys_with(callback):
        model = sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0, device="cpu")
        model.learn(64, callback=callback, log_interval=None)
        return set(model.logger.name_to_value)

    added = keys_with(bf.BaselineCallback()) - keys_with(None)
    assert added
    assert added <= baseline_keys()


def anchors(page):
    """The anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if not target.exists():
        return False
    return not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    relative = [link for link in links if "://" not in link]
    assert [link for link in relative if not resolves(link, page)] == []
