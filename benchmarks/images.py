"""A drafter trained with images, and one trained on text alone, on held-out images. Prints JSON.

It draws bar charts and pages of Python's manual, and writes a gateway's log of questions about
them. Both drafters are of small-task.yaml. The second gets the same questions without their
images, and that overlay's own prompts. Run it in a working folder.

    python benchmarks/images.py [OVERLAY...] [--count 3000] [--arms images text]
"""

import argparse
import base64
import io
import json
import random
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import runs
import traffic
from PIL import Image, ImageDraw

from dflash.system.files import read_json

SIDE = 512  # pixels: one of SmolVLM's tiles
# Without the size, its processor first enlarges each image, which takes 14 times as long.
AS_ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": SIDE}}
MEASURES = ["Sales", "Visitors", "Rainfall", "Profit", "Orders", "Exports", "Costs", "Students"]
GROUPS = {
    "month": ["January", "March", "April", "June", "July", "August", "October"],
    "country": ["Brazil", "Canada", "Egypt", "France", "India", "Japan", "Kenya", "Spain"],
    "product": ["Apples", "Bread", "Coffee", "Milk", "Rice", "Shoes", "Tea", "Toys"],
    "year": [str(year) for year in range(2012, 2025)],
}
COLOURS = ["steelblue", "orange", "seagreen", "crimson", "purple", "gray"]
OF_CHARTS = [
    "Describe this chart in detail.",
    "Summarize the chart, and say which bar is highest.",
    "Explain what this chart shows, bar by bar.",
    "What conclusions can be drawn from this chart?",
]
OF_PAGES = [
    "Describe this page in detail.",
    "What is this page about? Explain it to a beginner.",
    "Transcribe the text on this page.",
    "Summarize this page.",
]


def chart(draw: ImageDraw.ImageDraw, rng: random.Random) -> list[str]:
    kind, colour = rng.choice([*GROUPS]), rng.choice(COLOURS)
    names = rng.sample(GROUPS[kind], rng.randint(3, 5))
    title, step = f"{rng.choice(MEASURES)} by {kind}", 450 // len(names)
    draw.text((SIDE / 2, 30), title, "black", anchor="mm", font_size=30)
    draw.line([(30, 60), (30, 460), (490, 460)], "black", 2)
    for index, name in enumerate(names):
        value, middle = rng.randint(5, 95), 35 + step * index + step // 2
        draw.rectangle([middle - step // 3, 460 - 4 * value, middle + step // 3, 459], colour)
        draw.text((middle, 445 - 4 * value), str(value), "black", anchor="mm", font_size=22)
        draw.text((middle, 480), name, "black", anchor="mm", font_size=20)
    return OF_CHARTS


def page(draw: ImageDraw.ImageDraw, rng: random.Random, pages: list[tuple[str, str]]) -> list[str]:
    text, name = rng.choice(pages)
    lines = textwrap.wrap(traffic.excerpt(text, 100, rng).partition(" ")[2], 42)
    draw.text((24, 20), name.capitalize(), "black", font_size=32)
    draw.multiline_text((24, 80), "\n".join(lines), "black", font_size=22, spacing=10)
    return OF_PAGES


def calls(count: int, is_test: bool) -> Iterator[list[dict[str, Any]]]:
    """Each call's content: an image, and a question. A test has pages of its own."""
    pages, rng = traffic.pages_of(is_test), random.Random(is_test)
    for number in range(count):
        image, file = Image.new("RGB", (SIDE, SIDE), "white"), io.BytesIO()
        draw = ImageDraw.Draw(image)
        questions = page(draw, rng, pages) if number % 2 else chart(draw, rng)
        image.save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        asked = {"type": "text", "text": rng.choice(questions)}
        yield [{"type": "image_url", "image_url": {"url": url}}, asked]


def write_log(path: Path, contents: list[list[dict[str, Any]]]) -> None:
    requests = ({"messages": [{"role": "user", "content": own}]} for own in contents)
    path.write_text("".join(json.dumps({"request": one}) + "\n" for one in requests))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with and without images.")
    parser.add_argument("overlays", type=Path, nargs="*", help="laid over that one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--count", type=int, default=3000, help="calls to train on")
    parser.add_argument("--held-out", type=int, default=200)
    parser.add_argument("--arms", nargs="*", choices=["images", "text"], default=["images", "text"])
    options = parser.parse_args()
    if not Path("held.jsonl").exists():
        write_log(Path("images.jsonl"), trained := [*calls(options.count, is_test=False)])
        write_log(Path("text.jsonl"), [own[1:] for own in trained])
        write_log(Path("held.jsonl"), [*calls(options.held_out, is_test=True)])
    data = {"images": {"self_prompts": 0}, "text": {"max_copies": 1}}
    for arm in options.arms:
        settings = {
            "target": {"model": options.model, "mm_processor_kwargs": AS_ONE_TILE},
            "data": {"sources": [f"{arm}.jsonl"], **data[arm]},
            "evaluate": {"sources": ["held.jsonl", "bundled"], "held_out": 0},
        }
        overlays = [runs.SMALL_TASK, *options.overlays]
        experiment = runs.run_workflow(arm, settings, overlays, "all")
        summary = read_json(experiment.paths.home / "summary.json")
        print(json.dumps({"arm": arm} | summary["breakdown"]["images"]), flush=True)


if __name__ == "__main__":
    main()
