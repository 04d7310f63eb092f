"""On the standard task: 800 steps raised to 1,600, against 1,600 from scratch.

Run it from the project's folder. Prints one line of JSON for each seed.

    python benchmarks/train_on.py DATA_FOLDER
"""

import json
import re
import shutil

import standard_task
from standard_task import Task, score

FIRST_SEED = 100  # so that recipes.py never takes a run that went on for one from scratch


def measure(task: Task, seed: int) -> dict[str, float]:
    def settings(steps: int) -> dict:
        return {"seed": seed, "train": {"steps": task.steps(steps)}}

    def forget(steps: int) -> None:
        """Both longer runs have the same keys, and either would go on from the shorter one."""
        paths = task.run("forgotten", settings(steps), "validate").paths
        for stage in ("train", "evaluate"):
            shutil.rmtree(paths.folder(stage), ignore_errors=True)

    forget(800)
    forget(1600)
    from_scratch = score(task.run("from-scratch", settings(1600), "evaluate"))
    forget(1600)
    shorter = task.run("trained-on", settings(800), "train")
    shorter.paths.log("train").unlink()  # it has the lines of earlier seeds too
    longer = task.run("trained-on", settings(1600), "evaluate")
    (start,) = re.findall(r"Going on from step (\d+)", longer.paths.log("train").read_text())
    return {
        "steps_run": task.steps(1600) - int(start),
        "trained_on": score(longer),
        "from_scratch": from_scratch,
        "ratio": score(longer) / from_scratch,
    }


def main() -> None:
    parser = standard_task.parser("Compare training on with training from scratch.")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    task = Task(options)
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
        print(json.dumps({"seed": seed} | measure(task, seed)), flush=True)


if __name__ == "__main__":
    main()
