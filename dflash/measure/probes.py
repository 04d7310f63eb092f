"""Probes: a few of the prompts again, after a long text and sampled, unless the others cover that.

A drafter may do well on short, greedy prompts and collapse on any other, with no sign in the text.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pydoc_data.topics import topics

from dflash.data.values import Unusable
from dflash.tokens.prompts import Prompt, PromptReader

PROBED = 12  # prompts
COVERING = 4  # prompts that meet a condition, with which it needs no probe
LONG, TEMPERATURE = 2048, 0.7


@dataclass(frozen=True)
class ProbeSet:
    setting: float  # the tokens put before each prompt, or the temperature
    prompts: dict[int, Prompt]  # by the index of the prompt that each was made from


def choose_probes(
    reader: PromptReader, prompts: Sequence[Prompt], long: int = LONG
) -> dict[str, ProbeSet]:
    """The probes of `context` and of `temperature` that these prompts need.

    A context is long from `long` tokens, or from three quarters of a smaller target's.
    """
    long, probes = min(long, 3 * reader.max_positions // 4), {}
    if chosen := _some(prompts, [len(prompt.tokens) >= long for prompt in prompts]):
        probes["context"] = ProbeSet(long, dict(_after_text(reader, chosen, long)))
    if chosen := _some(prompts, [prompt.sampling.temperature > 0 for prompt in prompts]):
        sampled = {
            index: replace(prompt, sampling=replace(prompt.sampling, temperature=TEMPERATURE))
            for index, prompt in chosen.items()
        }
        probes["temperature"] = ProbeSet(TEMPERATURE, sampled)
    return {kind: probe for kind, probe in probes.items() if probe.prompts}


def _some(prompts: Sequence[Prompt], covers: list[bool]) -> dict[int, Prompt]:
    """An even spread of the prompts that do not cover a condition, unless enough others do."""
    others = [index for index, does in enumerate(covers) if not does]
    count = min(len(others), PROBED) * (sum(covers) < COVERING)
    spread = (others[n * len(others) // count] for n in range(count))
    return {index: prompts[index] for index in spread}


def _after_text(
    reader: PromptReader, prompts: dict[int, Prompt], length: int
) -> Iterator[tuple[int, Prompt]]:
    """The prompts, each after so many tokens of Python's manual, which is unrelated.

    They get fewer where the target's context would have no room for a reply.
    """
    template, manual = reader.template, " ".join(" ".join(topics.values()).split())
    tokens = template.encode(template.prefix(manual, length))
    tokens *= -(-length // len(tokens))
    for index, prompt in prompts.items():
        room = 7 * reader.max_positions // 8 - len(prompt.tokens)
        with suppress(Unusable):  # the text came out longer in the template
            yield (
                index,
                reader.preceded(prompt, f"{template.decode(tokens[: min(length, room)])}\n\n"),
            )
