"""On the standard task: fine-tune the target until its drafter loses 15%, then win that back.

Each way to refresh is set against a drafter trained anew. Its seconds are those of its steps, and
of its text and states at the rates of the run that trained anew: start-ups and compiles are left
out. Run it from the project's folder. Prints one line of JSON for each drafter.

    python benchmarks/refresh.py DATA_FOLDER
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import runs
import standard_task
import torch
from standard_task import HOME, Task, score
from transformers import AutoModelForCausalLM, AutoTokenizer

from dflash.planning.experiment import Experiment
from dflash.planning.records import CaptureRecord, GenerateRecord
from dflash.training.metrics import read_metrics

STEPS, LOSS = 800, 0.15
TUNING_BATCH, TUNING_LR, TUNING_STEPS = 8, 1e-4, (50, 100, 200, 400)
WAYS = [(0.1, 100), (0.1, 200), (0.2, 100), (0.2, 160)]  # a share of the text, and steps


def fine_tunes(task: Task, base: Path) -> Iterator[Path]:
    """Ever further from `base`, towards GSM8K's own answers. It takes the loss on questions too."""
    folders = {task.steps(n): HOME / f"tuned-{task.steps(n)}" for n in TUNING_STEPS}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), TUNING_LR)
    rows = map(json.loads, (HOME / "gsm8k_train.jsonl").read_text().splitlines())
    for step in range(1, max(folders) + 1):
        chats = [
            [
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": row["answer"]},
            ]
            for row in itertools.islice(rows, TUNING_BATCH)
        ]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt").to(device)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if folder := folders.get(step):
            if not folder.exists():  # other rounding would make it another target
                model.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
            yield folder


def seconds(experiment: Experiment, anew: Experiment) -> float:
    counts, paths = runs.tokens(experiment), anew.paths
    return (
        counts.generated / GenerateRecord.read(paths).tokens_per_s
        + counts.captured / CaptureRecord.read(paths).tokens_per_s
        + read_metrics(experiment.paths.metrics)[-1]["seconds"]
    )


def show(experiment: Experiment, **figures: float) -> None:
    figures = {"acceptance_length": score(experiment)} | figures
    rounded = {name: round(value, 3) for name, value in figures.items()}
    print(json.dumps({"name": experiment.config.name} | rounded), flush=True)


def main() -> None:
    parser = standard_task.parser("Find the cheapest way to refresh a drafter.")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2.5e-3])
    parser.add_argument("--loss", type=float, default=LOSS, help="the share of acceptance to lose")
    options = parser.parse_args()
    task = Task(options)
    whole = {"train": {"steps": task.steps(STEPS)}}
    first = task.run("refresh-first", whole, "evaluate")
    show(first)
    start = {"drafter": {"init": str(first.paths.drafter)}}
    for folder in fine_tunes(task, first.target_folder):
        tuned = {"target": {"model": str(folder)}}
        stale = task.run(
            f"stale-{folder.name}", tuned | start | {"train": {"steps": 0}}, "evaluate"
        )
        show(stale, of_first=score(stale) / score(first))
        if score(stale) <= (1 - options.loss) * score(first):
            break
    else:
        raise SystemExit("No fine-tune cost the drafter that much. Lower --loss.")
    anew = task.run("refresh-anew", tuned | whole, "evaluate")
    show(anew, seconds=seconds(anew, anew), seconds_at_8b=runs.seconds_at_8b(anew))
    for (text, steps), lr in itertools.product(WAYS, options.rates):
        way = {"data": task.less_text(text), "train": {"steps": task.steps(steps), "lr": lr}}
        fresh = task.run(f"refresh-{text}-{steps}-{lr}", tuned | start | way, "evaluate")
        show(
            fresh,
            of_anew=score(fresh) / score(anew),
            share_of_seconds=seconds(fresh, anew) / seconds(anew, anew),
            share_at_8b=runs.seconds_at_8b(fresh) / runs.seconds_at_8b(anew),
        )


if __name__ == "__main__":
    main()
