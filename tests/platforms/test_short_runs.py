"""Short runs from start to end, which `make test-arm` and `make test-windows` take too."""

import pytest

import baselines_fit as bf
from baselines_fit.cli.main import main


@pytest.mark.parametrize(
    ("env", "algo", "iterations", "steps", "goal"),
    [("CartPole-v1", "ppo", 6, 1024, 100), ("Pendulum-v1", "sac", 4, 1000, -400)],
)
def test_a_run_resumes_learns_and_is_shown(env, algo, iterations, steps, goal, tmp_path, capsys):
    def stop(row, policy):
        return row["Iteration"] == 1

    bf.train(env, tmp_path, algo=algo, iterations=iterations, steps=steps, seed=0, callback=stop)
    assert main(["train", env, "--out", str(tmp_path), "--resume"]) == 0
    assert bf.read_log(tmp_path)["Iteration"].tolist() == list(range(iterations))
    assert bf.evaluate(bf.load(tmp_path / "policy.npz"), env, seed=0).returns.mean() > goal
    assert main(["show", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("Nothing looks amiss.\n")
