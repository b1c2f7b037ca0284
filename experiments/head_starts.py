"""What demonstrations, hindsight and privileged observations give. Runs are kept, and reused."""

import common
import gymnasium as gym
import numpy as np

import baselines_fit as bf

# Each has the algorithm, the steps of a run, and those between evaluations.
DEMONSTRATED = {"Hopper-v5": ("sac", 100_000, 2000), "LunarLander-v3": ("ppo", 200_000, 4096)}
GOALS = {"FetchReach-v4": (2000, 5000), "FetchPush-v4": (250_000,)}


class Noisy(gym.ObservationWrapper):
    """Shows the policy a noisy observation, beside the true ``state``."""

    def __init__(self, env):
        super().__init__(env)
        unbounded = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)
        self.observation_space = gym.spaces.Dict(seen=unbounded, state=unbounded)
        self.noise = 0.15 * env.observation_space.high

    def observation(self, state):
        return {"seen": self.np_random.normal(state, self.noise), "state": state.astype(float)}


def run(folder, task, **settings):
    """Return the run's log. One that is finished does no more."""
    bf.train(task, folder, resume=True, **settings)
    return bf.read_log(folder)


def first_reaching(log, level):
    """The steps after which the mean of three evaluations in a row first has nine tenths of it."""
    evaluated = log.dropna(subset="EvalReturn")
    reached = evaluated["TotalSteps"][evaluated["EvalReturn"].rolling(3).mean() >= 0.9 * level]
    return f"{reached.iloc[0]:,}" if len(reached) else "never"


def demonstrations(out, seed):
    for task, (algo, steps, every) in DEMONSTRATED.items():
        settings = {"algo": algo, "total_steps": steps, "evaluate_every": every}
        run(out / task / "teacher", task, seed=1, **settings)
        env = gym.make(task)
        teachers = {"good": bf.load(out / task / "teacher" / "best.npz")}
        teachers["random"] = lambda _, env=env: env.action_space.sample()
        files = {name: out / task / f"{name}.npz" for name in teachers}
        level = {
            name: bf.evaluate(teacher, env, episodes=20, seed=0, record=files[name]).returns.mean()
            for name, teacher in teachers.items()
        }["good"]
        for name, file in {"none": None, **files}.items():
            log = run(
                out / task / f"{name}-{seed}", task, demonstrations=file, seed=seed, **settings
            )
            last = log["EvalReturn"].dropna().iloc[-5:].mean()
            yield (
                task,
                name,
                seed,
                f"{level:.0f} after {first_reaching(log, level)}; ends at {last:.0f}",
            )


def goals(out, seed, tasks):
    import gymnasium_robotics  # noqa: F401

    for task in tasks:
        for steps in GOALS[task]:
            for hindsight in (True, False) if steps == 5000 else (True,):
                folder = out / task / f"{steps}-{hindsight}-{seed}"
                run(folder, task, algo="sac", total_steps=steps, hindsight=hindsight, seed=seed)
                bf.evaluate(bf.load(folder), task, episodes=100, seed=0, record=folder / "last.npz")
                (paths,) = bf.read_rollouts(folder / "last.npz")
                success = np.mean([path["rewards"][-1] == 0 for path in paths])
                yield (
                    task,
                    f"{steps:,} steps, hindsight={hindsight}",
                    seed,
                    f"{success:.0%} success",
                )


def privileged(out, seed):
    for algo, steps in (("ppo", 100_000), ("sac", 20_000)):
        hidden = [Noisy, lambda env: gym.wrappers.FilterObservation(env, ["seen"])]
        sides = {"none": {"wrappers": hidden}}
        sides["state"] = {"wrappers": [Noisy], "privileged": ["state"]}
        for name, own in sides.items():
            folder = out / "privileged" / f"{algo}-{name}-{seed}"
            log = run(folder, "Pendulum-v1", algo=algo, total_steps=steps, seed=seed, **own)
            returns, _ = bf.evaluate(
                bf.load(folder), "Pendulum-v1", wrappers=own["wrappers"], episodes=100, seed=0
            )
            explained = log["ExplainedVariance"].iloc[len(log) // 2 :].median()
            result = f"a return of {returns.mean():.0f}; explained variance {explained:.2f}"
            yield f"Pendulum with noise, {algo}", f"privileged: {name}", seed, result


def main():
    parts = {
        "demonstrations": demonstrations,
        "reach": lambda *arguments: goals(*arguments, ["FetchReach-v4"]),
        "push": lambda *arguments: goals(*arguments, ["FetchPush-v4"]),
        "privileged": privileged,
    }
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    out = options.out / "head_starts"
    rows = [row for part in options.only for s in options.seeds for row in parts[part](out, s)]
    common.print_table(("Task", "Given", "Seed", "Result"), sorted(rows))


if __name__ == "__main__":
    main()
