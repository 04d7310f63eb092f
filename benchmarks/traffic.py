"""Write a standard traffic as a gateway's log: one line of JSON for each call.

    python benchmarks/traffic.py long --context 2048 --count 256 --questions gsm8k_test.jsonl
    python benchmarks/traffic.py rag --count 2000 [--url http://127.0.0.1:8000/v1 --model NAME]

`long` puts each question after about so many tokens of unrelated text. `rag` has one system prompt
of about 1,000 tokens, 1,000 to 4,000 tokens of passages, up to three turns about them, and sampled
replies. With --url each session is played against that server. Without it, the replies of `rag` are
made up. The text is the running Python's manual, and `--split test` has pages of its own.
"""

import argparse
import ast
import json
import random
import sysconfig
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

Row = dict[str, Any]
CHARACTERS_PER_TOKEN = 4.1  # of this text, with SmolLM2's tokenizer
FIRST = [
    "Summarize what the passages say about {}.",
    "Quote the sentences that explain {}.",
    "Explain {} to a beginner.",
    "Write a short example of {}.",
    "List the rules for {}.",
]
LATER = [
    "Say that more briefly.",
    "Give an example in code.",
    "What can go wrong?",
    "Turn that into a list.",
]


def manual() -> list[tuple[str, str]]:
    """The text and name of each long page: the language's topics, and modules' docstrings."""
    texts, documented = dict(topics), ast.Module | ast.ClassDef | ast.FunctionDef
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        texts[path.stem] = " ".join(
            ast.get_docstring(node) or "" for node in nodes if isinstance(node, documented)
        )
    return sorted(
        {
            " ".join(text.split()): name for name, text in sorted(texts.items()) if len(text) > 2500
        }.items()
    )


def pages_of(is_test: bool) -> list[tuple[str, str]]:
    return [page for number, page in enumerate(manual()) if (number % 4 == 0) == is_test]


def excerpt(text: str, tokens: int, rng: random.Random) -> str:
    size = int(tokens * CHARACTERS_PER_TOKEN)
    start = rng.randrange(max(1, len(text) - size))
    return text[start : start + size]


def long_sessions(
    pages: list[tuple[str, str]], options: argparse.Namespace
) -> Iterator[tuple[Row, list[str]]]:
    text, rng = "\n\n".join(page for page, _ in pages), random.Random(options.seed)
    for line in Path(options.questions).read_text().splitlines()[: options.count]:
        before = (
            excerpt(text, options.context, rng) + "\n\nNow solve this. " if options.context else ""
        )
        messages = [{"role": "user", "content": before + json.loads(line)["question"]}]
        yield {"messages": messages, "temperature": 0}, []


def rag_sessions(
    pages: list[tuple[str, str]], options: argparse.Namespace
) -> Iterator[tuple[Row, list[str]]]:
    rules = excerpt(" ".join(topics["execmodel"].split()), 1000, random.Random(0))
    system, rng = (
        f"You answer questions about Python from the passages given.\n\n{rules}",
        random.Random(options.seed),
    )
    for _ in range(options.count):
        found = rng.sample(pages, rng.randint(2, 8))
        passages = "\n\n".join(f"[{name}] {excerpt(page, 500, rng)}" for page, name in found)
        question = rng.choice(FIRST).format(rng.choice(found)[1])
        messages = [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": f"{passages}\n\n{question}"})
        yield (
            {"messages": messages, "temperature": 0.7, "top_p": 0.9},
            rng.sample(LATER, rng.randint(0, 2)),
        )


def play(request: Row, later: list[str], options: argparse.Namespace) -> list[Row]:
    request = {"model": options.model, "max_tokens": 256, **request}
    if options.url:
        body, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
        asked = urllib.request.Request(f"{options.url}/chat/completions", body, headers)
        with urllib.request.urlopen(asked) as reply:
            response = json.load(reply)
    elif options.kind == "rag":
        passages = request["messages"][1]["content"]
        text = excerpt(passages, 200, random.Random(passages[-999:] + str(len(later)))).strip()
        message = {"role": "assistant", "content": text}
        response = {"choices": [{"message": message, "finish_reason": "stop"}]}
    else:
        return [{"request": request}]
    calls = [{"request": request, "response": response}]
    if later:
        said = {"role": "assistant", "content": response["choices"][0]["message"]["content"]}
        messages = [*request["messages"], said, {"role": "user", "content": later[0]}]
        calls += play(request | {"messages": messages}, later[1:], options)
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=["long", "rag"])
    parser.add_argument("--split", choices=["train", "test"], default="train")
    for name, default in ("count", 256), ("context", 2048), ("seed", 0), ("concurrency", 64):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--questions", help="for long: a JSONL file with a `question` column")
    parser.add_argument("--url")
    parser.add_argument("--model", default="target")
    options = parser.parse_args()
    pages = pages_of(options.split == "test")
    sessions = {"long": long_sessions, "rag": rag_sessions}[options.kind](pages, options)
    with ThreadPoolExecutor(options.concurrency) as pool:
        for calls in pool.map(lambda session: play(*session, options), sessions):
            print(*map(json.dumps, calls), sep="\n")


if __name__ == "__main__":
    main()
