"""Short runs from start to end, which `make test-arm` and `make test-windows` take too."""

import pytest
from environments import Toy

import baselines_fit as bf
from baselines_fit.cli.main import main

SAC = {"algo": "sac", "hidden_sizes": (32, 32), "replay_ratio": 8, "steps": 500}


@pytest.mark.parametrize(("env", "settings"), [("CartPole-v1", {}), (Toy, SAC)], ids=["ppo", "sac"])
def test_a_run_resumes_learns_and_is_shown(env, settings, tmp_path, capsys):
    def stop(row, policy):
        return row["Iteration"] == 1

    first = bf.train(env, tmp_path, iterations=6, seed=0, callback=stop, **settings).log[0]
    bf.train(env, tmp_path, resume=True)
    assert bf.read_log(tmp_path)["Iteration"].tolist() == list(range(6))
    mean = bf.evaluate(bf.load(tmp_path / "policy.npz"), env, seed=0).returns.mean()
    assert mean > first["AverageReturn"] + 2 * first["StdReturn"]
    assert main(["show", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("Nothing looks amiss.\n")
