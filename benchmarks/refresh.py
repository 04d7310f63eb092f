"""On the standard task: fine-tune the target until its drafter loses 15%, then win that back.

config/refresh.yaml, and each of `--ways`, is set against a drafter trained anew. All write their
own text and states. Seconds are those of generate, capture and the steps, without start-ups and
compiles. Run it from the project's folder. Prints one line of JSON for each drafter.

    python benchmarks/refresh.py DATA_FOLDER [--ways SHARE,EPOCHS,LR ...]
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import runs
import standard_task
import torch
import yaml
from in_process import WORKED
from standard_task import HOME, Task, score
from transformers import AutoModelForCausalLM, AutoTokenizer

from dflash.planning.experiment import Experiment
from dflash.planning.records import TrainRecord

STEPS, LOSS = 800, 0.15
TUNING_BATCH, TUNING_LR, TUNING_STEPS = 8, 4e-4, (50, 100, 200, 400)
SHIPPED = Path("config/refresh.yaml")


class Bill(NamedTuple):
    score: float
    seconds: float
    seconds_at_8b: float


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


def show(experiment: Experiment, **figures: float) -> None:
    figures = {"acceptance_length": score(experiment)} | figures
    rounded = {name: round(value, 3) for name, value in figures.items()}
    print(json.dumps({"name": experiment.config.name} | rounded), flush=True)


def outgrow(task: Task, loss: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Settings that name a fine-tuned target, and the drafter that has lost that much on it."""
    first = task.run("refresh-first", {"train": {"steps": task.steps(STEPS)}}, "evaluate")
    show(first)
    start = {"drafter": {"init": str(first.paths.drafter)}}
    for folder in fine_tunes(task, first.target_folder):
        tuned = {"target": {"model": str(folder)}}
        untrained = tuned | start | {"train": {"steps": 0}}
        stale = task.run(f"stale-{folder.name}", untrained, "evaluate")
        show(stale, of_first=score(stale) / score(first))
        if score(stale) <= (1 - loss) * score(first):
            return tuned, start
    raise SystemExit("No fine-tune cost the drafter that much. Lower --loss.")


def measure(task: Task, name: str, settings: dict[str, Any], anew: Bill | None = None) -> Bill:
    run = task.run(name, settings, "evaluate", afresh=True)
    worked = {stage: WORKED[stage] for stage in ("generate", "capture", "train")}
    bill = Bill(score(run), sum(worked.values()), runs.seconds_at_8b(run))
    pairs = zip(Bill._fields, bill, anew or (), strict=False)
    shares = {f"{field}_of_anew": own / other for field, own, other in pairs}
    steps = TrainRecord.read(run.paths).steps
    show(run, steps=steps, **worked, seconds_at_8b=bill.seconds_at_8b, **shares)
    return bill


def way(words: str) -> dict[str, Any]:
    share, epochs, lr = map(float, words.split(","))
    return {"data": {"share": share}, "train": {"epochs": epochs, "lr": lr}}


def main() -> None:
    parser = standard_task.parser("Find the cheapest way to refresh a drafter.")
    parser.add_argument("--ways", nargs="+", default=[], help="each as in 0.1,3,1e-3")
    parser.add_argument("--loss", type=float, default=LOSS, help="the share of acceptance to lose")
    options = parser.parse_args()
    task = Task(options)
    tuned, start = outgrow(task, options.loss)
    anew = measure(task, "anew", tuned | {"train": {"steps": task.steps(STEPS)}})
    measure(task, "refresh", tuned | start | yaml.safe_load(SHIPPED.read_text()), anew)
    for words in options.ways:
        measure(task, f"refresh-{words.replace(',', '-')}", tuned | start | way(words), anew)


if __name__ == "__main__":
    main()
