"""The report's warnings: each says what was seen, and what to do about it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dflash.catalog.engines import BUILTIN
from dflash.planning.records import BenchRecord, EvaluateRecord, Records, TrainRecord
from dflash.reporting.data import agreement_warnings, generate_warnings, prepare_warnings
from dflash.reporting.decision import disagreement, has_collapsed, probed
from dflash.training.lineage import FALL

RISE = 1.02  # of the validation acceptance length; less is noise
STARVED = 0.1  # of a drafter's time
FIRST_ROWS = 5.0  # seconds that any run may wait
INFLATED = 1.05
ALARM = "The server's acceptance differs from ours"
WRONG_EXPORT = "The export is wrong"
BETTER_BEFORE = "An earlier export was better"
ALARMS = ALARM, WRONG_EXPORT, BETTER_BEFORE


def warnings(
    records: Records, metrics: list[dict[str, Any]], edits: Sequence[str] = ()
) -> dict[str, str]:
    """The report's warnings, by heading. `edits` are those to the export's config.json."""
    found = [
        *_of_edits(edits, records),
        *_of_bench(records.bench, records.evaluate),
        *agreement_warnings(records.capture.agreement if records.capture else None),
        *prepare_warnings(records.prepare),
        *generate_warnings(records.generate),
        *_of_evaluation(records.evaluate),
        *_of_curve(metrics, records.export.step),
    ]
    if records.train.steps:
        found += _of_training(records.train)
    if not records.validate.served:
        found.append(("May not be servable", "No server is known to tap this family of targets."))
    return dict(found)


def of_earlier_export(
    better: tuple[Path, float] | None, scores: EvaluateRecord
) -> Iterator[tuple[str, str]]:
    if better:
        yield (
            BETTER_BEFORE,
            f"On the same prompts, the drafter in {better[0]}/ had an acceptance length of "
            f"{better[1]:.2f}, and this has {scores.acceptance_length or 1:.2f}.",
        )


def _of_edits(edits: Sequence[str], records: Records) -> Iterator[tuple[str, str]]:
    if not edits:
        return
    served, ours, measured = records.served, records.evaluate.acceptance_length, ""
    if served and ours:
        measured = (
            f" {served.engine}'s acceptance length is {served.acceptance_length or 1:.2f}, and our "
            f"own engine's {ours:.2f}."
        )
    yield WRONG_EXPORT, f"In config.json, {'; '.join(edits)}.{measured} Add `-R export` to mend it."


def _of_bench(bench: BenchRecord | None, scores: EvaluateRecord) -> Iterator[tuple[str, str]]:
    if bench and bench.skipped:
        yield "Not measured on a server", bench.skipped
    if not (bench and (served := bench.served)):
        return
    if served.failures:
        yield (
            "Some servers failed",
            f"There are no figures for: {'; '.join(served.failures)}. logs/bench.log says why. "
            "Mend that, and add `-R bench`.",
        )
    if gap := disagreement(scores, served):
        yield (
            ALARM,
            f"{served.engine} has an acceptance length of {served.delivered_length or 1:.2f}, "
            f"{gap:+.1%} from our own engine's {scores.acceptance_length:.2f} on the same "
            f"{served.prompts:,} prompts. This is how a wrong export shows. Add `-R export` if its "
            "files were changed, and check that the server runs the same target. With few "
            f"prompts it can also be chance: {served.prompts - served.identical:,} replies differ "
            "from ours, by rounding or sampling.",
        )
    elif served.draft_length != len(scores.slot_acceptance):
        yield (
            "The export was not checked",
            f"The server drafts {served.draft_length} tokens, so its acceptance cannot be compared "
            f"with ours at {len(scores.slot_acceptance)}. Serve that many once.",
        )


def _of_evaluation(scores: EvaluateRecord) -> Iterator[tuple[str, str]]:
    if scores.engine != BUILTIN:
        yield (
            "Measured by vLLM alone",
            "The built-in engine cannot run this target or read its images, so the acceptance is "
            "by vLLM's counters. The report lacks its intervals, a reply's parts, the check of "
            "losslessness, samples, a warm start's gain, and the target's agreement with text that "
            "it did not write. Speed comes from bench alone.",
        )
    elif scores.lossless is False:
        yield (
            "Not lossless",
            "Some replies diverge from plain decoding by more than rounding explains.",
        )
    for kind, probe in scores.probes.items():
        if has_collapsed(probe):
            yield f"Collapses with {kind}", f"{probed(kind, probe)} Train on such requests."
    if scores.unknown_training:
        yield (
            "May have been trained on",
            "There is no record of what the drafter of drafter.init was trained on, so these "
            "prompts may be among it, and the scores too high. Judge on calls that are newer.",
        )
    if scores.unenforced_schemas:
        yield (
            "Evaluated without schemas",
            f"{scores.unenforced_schemas:,} prompts have a schema or a forced tool, which the "
            "built-in engine does not enforce. Bench does, so its acceptance is the one to go by.",
        )
    if (scores.best_speedup or 1) < 1:
        yield (
            "Slower than plain decoding",
            "In this workflow's own engine the drafts cost more than they save, even at the best "
            "draft length. Add data, and then train longer.",
        )
    honest = scores.acceptance_without_loops
    is_known = scores.engine == BUILTIN or scores.looping == scores.prompts
    if scores.looping and is_known and (scores.acceptance_length or 0) > INFLATED * (honest or 0):
        rest = f"Without them the acceptance length is {honest:.2f}." if honest else "All do."
        yield (
            "Inflated by looping replies",
            f"{scores.looping} of {scores.prompts} replies repeat themselves, which is easy "
            f"to draft. {rest}",
        )


def _of_curve(metrics: list[dict[str, Any]], exported: int) -> Iterator[tuple[str, str]]:
    curve = [(s, line["step"]) for line in metrics if (s := line.get("val_acceptance_length"))]
    if len(curve) < 2:
        return
    (best, best_step), (before, step), (last, _) = max(curve), *curve[-2:]
    if last < FALL * best:
        yield (
            "Overfitting",
            f"Validation acceptance peaked at {best:.2f} at step {best_step:,}, and ended at "
            f"{last:.2f}. The export is that of step {exported:,}. Add data, or lower train.steps.",
        )
    elif last > RISE * max(score for score, _ in curve[:-1]):
        yield (
            "Still improving",
            f"Validation acceptance rose from {before:.2f} to {last:.2f} after step {step:,}. "
            "Raise train.steps or train.epochs. Under fast or faster, training then goes on from "
            "this run's halfway point.",
        )


def _of_training(train: TrainRecord) -> Iterator[tuple[str, str]]:
    busy, waiting = train.sides["drafter"].busy_seconds, train.sides["drafter"].waiting_seconds
    if waiting > max(FIRST_ROWS, STARVED * (busy + waiting)):
        remedy = "Raise topology.targets." if train.mode == "streaming" else "Use a faster disk."
        share = waiting / (busy + waiting)
        yield "Starved drafters", f"They waited for rows {share:.0%} of the time. {remedy}"
    if train.skipped_steps:
        yield "Steps left out", f"{train.skipped_steps} were not finite. Lower train.lr."
    if train.slow:
        yield (
            "Slow training",
            "For a minute or more it ran well below the rate that warmup measured. Look for other "
            "programs on the devices.",
        )
    if train.compile and (train.compile.cache_misses or train.compile.recompiles):
        yield "Compiled after warmup", "That costs time at every start. Add `-R warmup` once."
