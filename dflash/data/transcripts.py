"""Whole conversations in one string: in ChatML, or with a speaker's name before each turn."""

import re
from typing import Any

CHATML = re.compile(r"<\|im_start\|>(\w+)\n")
SPEAKER = re.compile(r"(?im)^(?:#+ )?(system|user|human|assistant): ?")
END_MARK = re.compile(r"\s*<\|(im_end|endoftext)\|>\s*$")


def is_transcript(cell: Any) -> bool:
    return isinstance(cell, str) and any(p.match(cell[:99].lstrip()) for p in (CHATML, SPEAKER))


def transcript_turns(text: str) -> list[dict[str, str]]:
    pattern = CHATML if CHATML.match(text.lstrip()) else SPEAKER
    pieces = pattern.split(text.lstrip())[1:]
    return [
        {"role": role, "content": END_MARK.sub("", said.strip())}
        for role, said in zip(pieces[::2], pieces[1::2], strict=True)
    ]
