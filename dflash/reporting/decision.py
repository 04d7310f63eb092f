"""Whether to deploy the drafter, with how many drafts, and up to which load."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dflash.catalog.engines import BUILTIN
from dflash.drafter.spec import DrafterSpec, beyond_its_training
from dflash.planning.records import EvaluateRecord, Probe, Served, ServedRun
from dflash.reporting.refresh import Refresh
from dflash.sources import HELD_OUT
from dflash.system.files import size_text

WORTHWHILE = 1.05  # a smaller speed-up does not repay a second model
COLLAPSE = 0.5  # of a prompt's accepted drafts
AGREEMENT = 0.03  # between a server's acceptance length and our own engine's


@dataclass(frozen=True)
class Decision:
    deploy: bool | None  # None if nothing was timed
    headline: str
    reasons: list[str]
    draft_length: int  # to serve with
    command: str = ""  # that was measured


def decide(
    scores: EvaluateRecord,
    served: Served | None,
    spec: DrafterSpec,
    weight_bytes: int,
    is_as_trained: bool = True,
    refresh: Refresh | None = None,
) -> Decision:
    """Decide by speed, unless the export was edited, changes the text, or is worse than its start.

    A server's speed-up replaces our own engine's. `within_its_training` may then limit the verdict.
    """
    decision = _by_speed(scores, served, spec, _memory(spec, weight_bytes, served))
    leading = [*([str(refresh)] if refresh else []), *_on_own_traffic(scores, served)]
    decision = replace(decision, reasons=[*leading, *decision.reasons])
    if not is_as_trained:
        headline = "Do not deploy it yet: its config.json is not what was trained"
    elif scores.lossless is False:
        headline = "Do not deploy it yet: our engine's text is not the target's"
    elif refresh and refresh.is_worse:
        headline = "Training made it worse: keep the drafter that it started from"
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
    headline = decision.headline + f", only for contexts {limit}" * bool(decision.deploy)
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


def _on_own_traffic(scores: EvaluateRecord, served: Served | None) -> Iterator[str]:
    if (own := scores.datasets.get(HELD_OUT)) and own.acceptance_length:
        runs = [run for run in (served.best if served else []) if HELD_OUT in run.dataset_speedups]
        loads = ", ".join(f"{r.dataset_speedups[HELD_OUT]:.2f} at {r.concurrency}" for r in runs)
        speed = f". The server's speed-up on them, by requests in flight: {loads}" if loads else ""
        yield (
            f"On {scores.held_out_sessions or own.prompts:,} held-out conversations of the data, "
            f"with {own.prompts:,} calls, the acceptance length is "
            f"{own.acceptance_length:.2f}{speed}."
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


def _by_speed(
    scores: EvaluateRecord, served: Served | None, spec: DrafterSpec, memory: str
) -> Decision:
    if served and served.best[0].speedup is not None:
        return _on_the_server(scores, served, memory)
    length = scores.best_draft_length or spec.block_size - 1
    if served:
        advice = "Set bench.plain_url to the same server without the drafter."
        return Decision(None, "No baseline was measured", [advice, memory], length)
    advice = "A server's gain differs, and shrinks under load. Set bench.engine to measure it."
    if not scores.best_speedup:
        return Decision(None, "No speed was measured", [advice, memory], length)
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
        return Decision(False, "Do not deploy it yet", [timed, memory], length)
    verb = "gains" if low > 1 else "seems to gain"
    headline = f"It {verb} with {_drafts(length)}: try it on your server"
    return Decision(True, headline, [timed, advice, memory], length)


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


def gains(run: ServedRun) -> bool:
    return (run.speedup or 0) >= WORTHWHILE and (run.speedup_interval or [WORTHWHILE])[0] > 1


def _on_the_server(scores: EvaluateRecord, served: Served, memory: str) -> Decision:
    gaining = [run for run in served.best if gains(run)]
    length = _all_round_best(served.runs, gaining or served.best)
    loads = "; ".join(
        f"{run.speedup:.2f} times at {run.concurrency}, with {_drafts(run.draft_length)}"
        for run in served.best
    )
    device = "" if "://" in served.device else f" ({served.device})"  # the card may be published
    reasons = [
        f"Speed-up on {served.engine} {served.version}{device}, by requests in flight: {loads}."
    ]
    if not gaining:
        headline = "Do not deploy it"
        reasons.append("It brings no clear gain at any load that was measured.")
    elif beyond := [run for run in served.best if run.concurrency > gaining[-1].concurrency]:
        most = gaining[-1].concurrency
        headline = f"Deploy it with {_drafts(length)}, up to a concurrency of {most}"
        reasons.append(
            f"The gain ends between {most} and {beyond[0].concurrency} requests in flight."
        )
    else:
        headline = f"Deploy it with {_drafts(length)}"
        reasons.append(f"The gain holds at {gaining[-1].concurrency}, the highest load measured.")
    if (gap := disagreement(scores, served)) and gap < 0:
        headline, gaining = "Do not deploy it yet: the server accepts less than it should", []
    return Decision(
        bool(gaining), headline, [*reasons, memory], length, served.commands.get(length, "")
    )


def _all_round_best(runs: list[ServedRun], best: list[ServedRun]) -> int:
    """The draft length that is best over all loads, of those that win at some load.

    A server has only one draft length.
    """
    loads = {run.concurrency for run in best}

    def overall(length: int) -> float:
        own = (run for run in runs if run.draft_length == length and run.concurrency in loads)
        return statistics.geometric_mean(run.tokens_per_s for run in own)

    return max(sorted({run.draft_length for run in best}), key=overall)


def _memory(spec: DrafterSpec, weight_bytes: int, served: Served | None) -> str:
    token_bytes = spec.layers * 2 * spec.kv_heads * spec.head_dim * 2  # keys and values, in 16 bits
    text = (
        f"It adds {size_text(weight_bytes)} of weights, and {size_text(token_bytes)} of KV cache "
        f"for each token{f' of its window of {spec.reach:,}' * (spec.reach < spec.max_positions)}."
    )
    if served and served.kv_cache_tokens and served.plain_kv_cache_tokens:
        text += (
            f" The server's KV cache held {served.kv_cache_tokens:,} tokens with it, and "
            f"{served.plain_kv_cache_tokens:,} without."
        )
    return text


def _drafts(count: int) -> str:
    return f"{count} draft{'s' * (count > 1)}"
