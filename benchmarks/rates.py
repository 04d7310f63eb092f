"""On the standard task: the fast recipe's validation acceptance by learning rate, beside `auto`'s.

Run it from the project's folder. For another width, name an overlay that sets `target.model`.
Prints one line of JSON for each run.

    python benchmarks/rates.py DATA_FOLDER [OVERLAY...] [--rates LR...] [--rows 1] [--steps 800]
"""

import json

import standard_task
from standard_task import Task

from dflash.planning.records import TrainRecord


def main() -> None:
    parser = standard_task.parser("Sweep the learning rate.")
    parser.add_argument("--rates", type=float, nargs="+", default=[2.5e-3, 5e-3, 2e-2])
    parser.add_argument("--rows", type=int, default=1, help="in a step")
    parser.add_argument("--steps", type=int, default=800)
    options = parser.parse_args()
    task = Task(options)
    for lr in ["auto", *options.rates]:
        train = {"steps": task.steps(options.steps), "rows_per_step": options.rows, "lr": lr}
        run = task.run("rates", {"train": train}, "train")
        score = TrainRecord.read(run.paths).val_acceptance_length
        width = run.target_shape.hidden_size
        print(json.dumps({"width": width, **train, "validation": score}), flush=True)


if __name__ == "__main__":
    main()
