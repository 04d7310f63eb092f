"""Run a grid of conversations through real chat templates, and judge every document.

    pip install --no-deps --target SCRATCH trl
    python benchmarks/templates.py SCRATCH/trl/chat_templates/*.jinja [-v] [--show]

Each template gets a byte-level tokenizer, whose added tokens and stop tokens are guessed from its
text. The judge uses nothing that the product has learned of the template: prompts are compared with
transformers' own, and spans with the words of the reply. It prints a line for each template:

    right     cases whose every document is right
    unshown   cases that are dropped and counted, since the template cannot show them
    dropped   cases that are dropped although it can
    wrong     cases with a document that is silently wrong
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dflash.config import DataConfig
from dflash.data.conversations import ConversationParser
from dflash.data.values import Unusable
from dflash.tokens.dialogue import Dialogue
from dflash.tokens.documents import to_documents
from dflash.tokens.shards import Document, reply_bounds
from dflash.tokens.template import Template

Messages = list[dict[str, Any]]
Faults = Iterator[tuple[str, str]]

MARKER = (
    r"<\|[\w:]+\|>|<\uff5c[^\uff5c<>]+\uff5c>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</assistant>"
    r"|</?(?:think|tool_call|tool_response|bos|eos)>|<(?:start|end)_of_\w+>"
)
PLAIN = r"</?(think|tool_call|tool_response)>"  # added, but not special
STOPS = [  # the first line whose first token is in the template
    "<|return|> <|call|>",
    "<turn|> <|tool_response>",
    "<|im_end|> </s>",
    "<|eot_id|> <|eom_id|>",
    "<end_of_turn>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|END_OF_TURN_TOKEN|>",
    "<|observation|> <|user|>",
    "<|content_model_end_sampling|>",
    "<|eot|>",
    "<|end|>",
    "<end_of_utterance>",
    "</assistant>",
]
THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "d"}}}
TIDE = {"name": "tide", "description": "Tides.", "parameters": CITY | {"required": ["city"]}}
TOOLS = [{"type": "function", "function": TIDE}]
ROOM = 10**5


def turn(role: str, text: str, muse: str = "", **more: Any) -> dict[str, Any]:
    return {"role": role, "content": text, **({"reasoning_content": muse} if muse else {}), **more}


def calling(count: int, muse: str = "") -> Messages:
    ids = {f"call0000{n}": n for n in range(count)}
    calls = [
        {
            "id": i,
            "type": "function",
            "function": {"name": "tide", "arguments": {"city": f"Arg{n}"}},
        }
        for i, n in ids.items()
    ]
    results = [turn("tool", f"Result{n}", tool_call_id=i, name="tide") for i, n in ids.items()]
    return [turn("assistant", "", muse, tool_calls=calls), *results]


U1, U2 = turn("user", "Ask1"), turn("user", "Ask2")
A1, A2 = turn("assistant", "Say1"), turn("assistant", "Say2")
M1, M2 = turn("assistant", "Say1", "Muse1"), turn("assistant", "Say2", "Muse2")
CHATS = {
    "single": [U1, A1],
    "turns": [U1, A1, U2, A2],
    "system": [turn("system", "Rule0"), U1, A1, U2, A2],
    "reasoning": [U1, M1, U2, M2],
    "inline": [U1, turn("assistant", "<think>\nMuse1\n</think>\n\nSay1")],
    "call": [U1, *calling(1), A1, U2, A2],
    "calls": [U1, *calling(2), A1],
    "call with reasoning": [U1, *calling(1, "Muse0"), M1, U2, M2],
}


def build(source: str, folder: Path, thinking: bool) -> Template:
    stops = next((line for line in STOPS if line.split()[0] in source), "</s>").split()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    for marker in sorted({*re.findall(MARKER, source), *stops, "<s>"}):
        special = not re.fullmatch(PLAIN, marker)
        core.add_tokens([AddedToken(marker, special=special, normalized=False)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=stops[0], chat_template=source
    )
    tokenizer.save_pretrained(folder)
    settings = {"eos_token_id": tokenizer.convert_tokens_to_ids(stops)}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return Template(folder, thinking)


class Judge:
    def __init__(self, template: Template, thinking: bool, messages: Messages, show: bool) -> None:
        self.template, self.thinking, self.messages, self.show = template, thinking, messages, show
        self.source = template.tokenizer.chat_template
        self.tools = TOOLS if any("tool_calls" in message for message in messages) else None
        self.replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]

    def reference(self, messages: Messages, open_reply: bool) -> str:
        """As a server renders it, in the first form that the template takes. Empty if in none."""
        for arguments, parts in ((dict, False), (json.dumps, False), (dict, True)):
            form = json.loads(json.dumps(messages))
            for message in form:
                if muse := message.get("reasoning_content"):
                    message |= {"reasoning": muse, "thinking": muse}
                if parts:
                    message["content"] = [{"type": "text", "text": message["content"]}]
                for call in message.get("tool_calls", []):
                    call["function"]["arguments"] = arguments(call["function"]["arguments"])
            try:
                text = self.template.tokenizer.apply_chat_template(
                    form,
                    tools=self.tools,
                    tokenize=False,
                    add_generation_prompt=open_reply,
                    enable_thinking=self.thinking,
                )
            except Exception:
                continue
            if "Ask1" in text and "{'city'" not in text:
                return text
        return ""

    def can_show(self) -> bool:
        words = re.findall(r"(?:Ask|Say|Arg|Result)\d", json.dumps(self.messages))
        text = self.reference(self.messages, False)
        return all(word in text for word in [*words, *["Tides"] * bool(self.tools)])

    def documents(self, replies: Any) -> list[Document]:
        example = {"messages": self.messages, "tools": self.tools}
        data = DataConfig(replies=replies, max_length=ROOM)
        return to_documents(self.template, data, ConversationParser({}, {}).conversation(example))

    def keep(self) -> Faults:
        decode = self.template.decode_raw
        found = [
            (decode(document.tokens[:start].tolist()), decode(document.tokens[start:end].tolist()))
            for document in self.documents("keep")
            for start, end in reply_bounds(document)
        ]
        if len(found) != len(self.replies):
            yield "replies are missing", str(found)
        for index, (prompt, span) in zip(self.replies, found, strict=False):
            seen = f"{prompt[-40:]!r} {span!r}"
            if self.show:
                print("   ", seen)
            yield from ((fault, seen) for fault in self.span_faults(index, prompt, span))

    def span_faults(self, index: int, prompt: str, span: str) -> Iterator[str]:
        said, close = json.dumps(self.messages[index]), open_thought(prompt)
        if prompt != self.reference(self.messages[:index], True):
            yield "not the server's prompt"
        if any(span.count(word) != 1 for word in re.findall(r"(?:Say|Arg)\d", said)):
            yield "a part of the reply is lost"
        if re.search(r"Ask\d|Rule0|Result\d", span):
            yield "the prompt is supervised"
        if not span.endswith(tuple(self.template.stop_texts)):
            yield "no stop"
        closed = prompt.rstrip().endswith(tuple(THOUGHTS.values()))
        for muse in re.findall(r"Muse\d", said) if self.thinking and not closed else []:
            channel = any(start in self.source for start in THOUGHTS)
            shown = muse in self.reference(self.messages[: index + 1], False)
            if muse not in span and (shown or close or channel):
                yield "reasoning is lost"
        if closed and "Muse" in span:
            yield "reasoning after a closed thought"
        last = re.split(r"Ask\d|Result\d", prompt)[-1] + span
        for start, end in THOUGHTS.items():
            if last.count(start) > 1 or last.count(end) > 1:
                yield "two thoughts"
            elif start in last and not last.index(start) < last.find(end) < f"{last}Say".find(
                "Say"
            ):
                yield "a thought is not closed before the answer"

    def generate(self) -> Faults:
        """The target is played here: it writes each reply in the template's own form."""
        template = self.template
        dialogue = Dialogue(template, self.documents("generate")[0], ROOM)
        sent = [m if "tool_calls" in m else turn(m["role"], m["content"]) for m in self.messages]
        sent = [m if m["role"] == "tool" else s for m, s in zip(self.messages, sent, strict=True)]
        for index in self.replies:
            prompt = template.decode_raw(dialogue.document.tokens.tolist())
            if not dialogue.open or prompt != self.reference(sent[:index], True):
                yield "not the server's prompt", repr(prompt[-160:])
                return
            message = self.messages[index]
            whole = self.reference([*sent[:index], message], False)
            if not whole.startswith(prompt):  # then as after a first question
                first, whole = self.reference([U1], True), self.reference([U1, message], False)
                whole = prompt + (
                    whole[len(first) :] if whole.startswith(first) else message["content"]
                )
            reply = template.stop_pattern.split(whole[len(prompt) :])[0]
            if (close := open_thought(prompt)) and close not in reply:
                reply = f"Muse{close}{reply}"
            dialogue.answer(template.encode(reply + template.tokenizer.eos_token))

    def cut_off(self) -> Faults:
        """A reply that runs out of tokens inside a thought ends the conversation."""
        dialogue = Dialogue(self.template, self.documents("generate")[0], ROOM)
        prompt = self.template.decode_raw(dialogue.document.tokens.tolist())
        whole = self.reference([U1, M1], False)
        if open_thought(prompt) or (whole.startswith(prompt) and "Muse1" in whole):
            opening = "" if open_thought(prompt) else whole[len(prompt) : whole.index("Muse1")]
            dialogue.answer(self.template.encode(f"{opening}Muse and so on"))
            if dialogue.open:
                yield "a thought became an answer", repr(prompt[-160:])


def open_thought(prompt: str) -> str | None:
    tail = prompt.rstrip().removesuffix("thought")
    return next((end for start, end in THOUGHTS.items() if tail.endswith(start)), None)


def judge(path: Path, verbose: bool = False, show: bool = False) -> Counter[str]:
    verdicts = Counter[str]()
    for thinking in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            template = build(path.read_text(encoding="utf-8"), Path(folder), thinking)
        for name, messages in CHATS.items():
            one = Judge(template, thinking, messages, show)
            for mode in (one.keep, one.generate, *[one.cut_off] * (name == "turns")):
                try:
                    faults = list(mode())
                    verdict = "wrong" if faults else "right"
                except Unusable as problem:
                    verdict = "dropped" if one.can_show() else "unshown"
                    faults = [("dropped", str(problem))] * (verdict == "dropped")
                verdicts[verdict] += 1
                for fault, seen in faults[:verbose]:
                    print(f"{path.stem}, {mode.__name__} {name}, {thinking=}: {fault}: {seen}")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description="Judge the documents of chat templates.")
    parser.add_argument("templates", nargs="+", type=Path)
    parser.add_argument("-v", "--verbose", action="store_true", help="print the faults")
    parser.add_argument("--show", action="store_true", help="print every kept span")
    options = parser.parse_args()
    table = {path.stem: judge(path, options.verbose, options.show) for path in options.templates}
    total = table[f"all {len(table)}"] = sum(table.values(), Counter())
    kinds = ["right", "unshown", "dropped", "wrong"]
    print(tabulate([[name, *(own[k] for k in kinds)] for name, own in table.items()], ["", *kinds]))
    sys.exit(bool(total["wrong"]))


if __name__ == "__main__":
    main()
