"""Tunes PPO's rate with Optuna, which ends the trials that fall behind. It needs `optuna`."""

import optuna

import baselines_fit as bf


def objective(trial: optuna.Trial) -> float:
    def report(row: dict, policy: object) -> None:
        if "EvalReturn" in row:
            trial.report(row["EvalReturn"], row["TotalSteps"])
            if trial.should_prune():
                raise optuna.TrialPruned

    trained = bf.train(
        "CartPole-v1",
        total_steps=6144,
        evaluate_every=2048,
        learning_rate=trial.suggest_float("learning_rate", 1e-6, 1e-2, log=True),
        callback=report,
        seed=trial.number,
    )
    return trained.log[-1]["EvalReturn"]


if __name__ == "__main__":
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner
    )
    study.optimize(objective, n_trials=8)
    print(study.best_params)
