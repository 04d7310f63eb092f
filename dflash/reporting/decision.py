"""Whether to deploy the drafter: by its speed, unless something else speaks against it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from dflash.catalog.engines import BUILTIN
from dflash.drafter.spec import DrafterSpec, beyond_its_training
from dflash.planning.records import EvaluateRecord, Probe
from dflash.planning.served import NGRAM, PLAIN, Served
from dflash.reporting.refresh import Refresh
from dflash.reporting.verdict import WORTHWHILE, Cost, Decision, on_the_server
from dflash.sources import HELD_OUT
from dflash.system.files import size_text

COLLAPSE = 0.5  # of a prompt's accepted drafts
AGREEMENT = 0.03  # between a server's acceptance length and our own engine's


def decide(
    scores: EvaluateRecord,
    served: Served | None,
    spec: DrafterSpec,
    weight_bytes: int,
    is_as_trained: bool = True,
    refresh: Refresh | None = None,
    cost: Cost | None = None,
    files: Mapping[str, str] | None = None,  # other names under which to show data sets
) -> Decision:
    """Decide by speed, unless the export was edited, changes the text, or is worse than its start.

    A server's speed-up replaces our own engine's. `within_its_training` may then limit the verdict.
    """
    if served and served.baselines:
        decision = on_the_server(served, cost, files or {})
    else:
        decision = _without_a_baseline(scores, served, spec)
    others = *_on_own_traffic(scores), _memory(spec, weight_bytes, served)
    reasons = [*[str(refresh)] * bool(refresh), *decision.reasons, *others]
    decision = replace(decision, reasons=reasons)
    if not is_as_trained:
        headline = "Do not deploy it yet: its config.json is not what was trained"
    elif scores.lossless is False:
        headline = "Do not deploy it yet: our engine's text is not the target's"
    elif refresh and refresh.is_worse:
        headline = "Training made it worse: keep the drafter that it started from"
    elif served and (disagreement(scores, served) or 0) < 0:
        headline = "Do not deploy it yet: the server accepts less than it should"
    else:
        return decision
    return replace(decision, deploy=False, headline=headline)


def within_its_training(
    decision: Decision, spec: DrafterSpec, trained: int | None, scores: EvaluateRecord
) -> Decision:
    """Limit the verdict on a drafter that attends further than it was `trained`, or collapsed."""
    if advice := beyond_its_training(spec, trained):
        within = f"{trained:,} tokens" if trained else "the length that it was first trained on"
        limit = f"within {within}"
    elif (probe := scores.probes.get("context")) and has_collapsed(probe):
        limit = "like those that it was measured on"
        advice = f"{probed('context', probe)} Add long prompts to data.sources."
    else:
        return decision
    verdict, colon, rest = decision.headline.partition(":")
    headline = verdict + f", only for contexts {limit}" * bool(decision.deploy) + colon + rest
    return replace(decision, headline=headline, reasons=[*decision.reasons, advice])


def has_collapsed(probe: Probe) -> bool:
    """Whether a probe lost most of the accepted drafts that its prompts had."""
    now, then = ((length or 1) - 1 for length in (probe.acceptance_length, probe.without))
    return then > WORTHWHILE - 1 and now < COLLAPSE * then


def probed(kind: str, probe: Probe) -> str:
    how = {"context": "After {:,.0f} tokens of other text", "temperature": "At temperature {:g}"}
    return (
        f"{how[kind].format(probe.setting)}, the acceptance length of {probe.prompts} of the "
        f"prompts goes from {probe.without or 1:.2f} to {probe.acceptance_length or 1:.2f}."
    )


def _on_own_traffic(scores: EvaluateRecord) -> Iterator[str]:
    if (own := scores.datasets.get(HELD_OUT)) and own.acceptance_length:
        yield (
            f"On {scores.held_out_sessions or own.prompts:,} held-out conversations of the data, "
            f"with {own.prompts:,} calls, the acceptance length is {own.acceptance_length:.2f}."
        )


def edits(trained: DrafterSpec | None, exported: DrafterSpec) -> list[str]:
    """Describe how the export's config.json differs from the shape that was trained.

    A weak drafter loses too little by an edit for bench to see.
    """
    harmless = {"max_positions"}
    return [
        f"{name} is {getattr(exported, name)}, and was {value} in training"
        for name, value in (vars(trained) if trained else {}).items()
        if name not in harmless and getattr(exported, name) != value
    ]


def _without_a_baseline(
    scores: EvaluateRecord, served: Served | None, spec: DrafterSpec
) -> Decision:
    """Decide by our own engine's speed, and by what n-gram drafting would have accepted."""
    length = scores.best_draft_length or spec.block_size - 1
    if served:
        advice = "Bench needs the same server without the drafter: its own, or bench.plain_url."
        return Decision(None, "No baseline was measured", [advice], served.chosen.draft_length)
    advice = "A server's gain differs, and shrinks under load. Set bench.engine to measure it."
    ours, free = scores.acceptance_length or 1, scores.ngram_acceptance_length or 0
    ngram = f"Its acceptance length is {ours:.2f}, and n-gram drafting's would be {free:.2f}."
    reasons = [*[ngram] * bool(free), advice]
    if free >= max(ours, WORTHWHILE):
        headline = "Do not deploy it yet: n-gram drafting accepts as much, and needs no drafter"
        return Decision(False, headline, reasons, length, baseline=NGRAM)
    if not scores.best_speedup:
        return Decision(None, "No speed was measured", reasons, length)
    timed = (
        f"{scores.best_speedup:.2f} times the speed of plain decoding with {_drafts(length)}, one "
        f"request at a time, in this workflow's own engine on {scores.device}."
    )
    low, high = scores.best_speedup_interval or (0.0, math.inf)
    if low <= 1 < high:
        spread = f"Its interval is {low:.2f} to {high:.2f}"
        timed += f" {spread if scores.best_speedup_interval else 'It rests on one prompt'}"
        timed += ": raise evaluate.timed_prompts to be sure."
    if scores.best_speedup < WORTHWHILE:
        return Decision(
            False, "Do not deploy it yet", [timed, *reasons[:-1]], length, baseline=PLAIN
        )
    verb = "gains" if low > 1 else "seems to gain"
    headline = f"It {verb} with {_drafts(length)}: try it on your server"
    return Decision(True, headline, [timed, *reasons], length, baseline=PLAIN)


def disagreement(scores: EvaluateRecord, served: Served) -> float | None:
    """The server's acceptance length over ours, less 1, if that is too far from 0."""
    comparable = served.draft_length == len(scores.slot_acceptance) and scores.engine == BUILTIN
    if not (comparable and scores.acceptance_length) or scores.unenforced_schemas:
        return None
    theirs = served.delivered_length or served.acceptance_length or 1.0
    gap = theirs / scores.acceptance_length - 1
    # Sampled replies are other replies, so the two figures are independent estimates.
    low, high = (scores.acceptance_interval or (0, math.inf)) if scores.sampled else (0, 0)
    chance = math.sqrt(2) * (high - low) / 2 / scores.acceptance_length
    return gap if abs(gap) > max(AGREEMENT, chance) else None


def _memory(spec: DrafterSpec, weight_bytes: int, served: Served | None) -> str:
    token_bytes = spec.layers * 2 * spec.kv_heads * spec.head_dim * 2  # keys and values, in 16 bits
    is_windowed = spec.reach < spec.max_positions and not (
        served and served.chosen.tuning.flat_cache
    )
    text = (
        f"It adds {size_text(weight_bytes)} of weights, and {size_text(token_bytes)} of KV cache "
        f"for each token{f' of its window of {spec.reach:,}' * is_windowed}."
    )
    if served and served.kv_cache_tokens and served.plain_kv_cache_tokens:
        text += (
            f" The server's KV cache held {served.kv_cache_tokens:,} tokens with it, and "
            f"{served.plain_kv_cache_tokens:,} without."
        )
    return text


def _drafts(count: int) -> str:
    return f"{count} draft{'s' * (count > 1)}"
