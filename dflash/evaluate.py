"""Stage evaluate: acceptance, speed-up and losslessness, from the exported files.

All prompts are decoded in batches, and greedy ones also without the drafter. A few are timed one at
a time, which is where speculative decoding pays: with whole blocks, and at the best draft length.
Probes ask some again, after a long text and sampled. Under `evaluate.replies: keep`, the logged
replies are read instead. For a target that our engine cannot hold, and for images, vLLM gives the
acceptance alone.
"""

from collections import defaultdict

from dflash.catalog.engines import BUILTIN
from dflash.corpus.held_out import read_held_out
from dflash.corpus.ledger import trained_in
from dflash.data.reader import Tally
from dflash.engines.interface import Request
from dflash.errors import UserError
from dflash.formats.config import read_spec
from dflash.formats.provenance import Provenance
from dflash.measure.counters import score_on_vllm
from dflash.measure.decoding import score_by_decoding, score_by_forcing
from dflash.measure.ngram import ngram_acceptance
from dflash.measure.probes import LONG, choose_probes
from dflash.measure.results import Groups, PromptResult, requests_of
from dflash.measure.workload import to_decoded
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import short_hash
from dflash.planning.paths import Paths
from dflash.planning.records import EvaluateRecord, Replies
from dflash.planning.seals import sealed_files
from dflash.sources import HELD_OUT
from dflash.stage import run_stage
from dflash.system.files import write_text
from dflash.tokens.images import store_images
from dflash.tokens.prompts import PromptReader
from dflash.tokens.template import Template


def evaluate(experiment: Experiment) -> EvaluateRecord:
    """Decode the prompts of evaluate.sources with the exported drafter, and without it."""
    config, paths, settings = experiment.config, experiment.paths, experiment.config.evaluate
    _check_export(paths)
    template = Template.load(experiment.target_folder, config.target)
    trained = trained_in(experiment)
    if config.train.steps and not (paths.folder("train") / "prompts.u64").stat().st_size:
        raise UserError(
            "The list of trained prompts is lost, so they could not be left out. Run `snakemake "
            "generate` with the same config, and then this command again."
        )
    known = trained.exchanges, trained.prompts, trained.openings
    context, images = experiment.target_shape.max_positions, experiment.image_reader
    is_builtin = experiment.engines.evaluate == BUILTIN
    keeps = is_builtin and settings.replies == "keep"
    reader = PromptReader(config, template, context, *known, images, keeps)
    prompts, tallies, sessions = {}, defaultdict[str, Tally](Tally), []
    if settings.held_out:
        held_out = read_held_out(experiment, template)
        sessions = [reader.of_session(session, tallies[HELD_OUT]) for session in held_out]
        prompts[HELD_OUT] = [prompt for own in sessions for prompt in own]
    with sealed_files(experiment.evaluation_sources, paths.folder("evaluate")) as found:
        for source, files in zip(experiment.evaluation_sources, found, strict=True):
            prompts[source.name] = reader.of_files(files, tallies[source.name])

    groups = Groups(
        (name, [PromptResult(name, one, Request.of(one, index)) for index, one in enumerate(own)])
        for name, own in prompts.items()
    )
    if not (results := groups.all):
        reasons = "".join(tally.explain() for tally in tallies.values())
        raise UserError(f"No prompt is left to evaluate:{reasons}\nSet other evaluate.sources.")
    for result in results:
        store_images(paths.images("evaluate"), result.prompt.asked.images)

    if keeps:
        record = score_by_forcing(experiment, template, groups)
    else:
        probes = choose_probes(reader, [one.prompt for one in groups.lead], _long_context(paths))
        score = score_by_decoding if is_builtin else score_on_vllm
        record = score(experiment, template, groups, probes)
    asked = _digest(requests_of(results))
    record.prompts_digest = short_hash(asked, record.logged) if record.logged else asked
    record.held_out_sessions = sum(map(bool, sessions))
    record.unknown_training = not trained.is_whole
    record.sampled = sum(result.request.sampling.temperature > 0 for result in results)
    drafts = read_spec(paths.drafter)[0].block_size - 1
    record.ngram_acceptance_length = _by_ngrams(results, drafts)
    for name, scores in record.datasets.items():
        scores.dropped = dict(tallies[name].dropped)
        scores.ngram_acceptance_length = _by_ngrams(groups[name], drafts)
    write_text(paths.replies, _replies(template, groups).model_dump_json())
    return record


def _by_ngrams(results: list[PromptResult], drafts: int) -> float | None:
    return ngram_acceptance(((one.request.prompt, one.reply.tokens) for one in results), drafts)


def _long_context(paths: Paths) -> int:
    """The length of a probe: for a drafter with a full layer, well past its training."""
    spec, trained = read_spec(paths.drafter)[0], Provenance.read(paths.drafter).trained_context
    return max(LONG, 2 * trained) if trained and spec.reach > trained else LONG


def _digest(requests: list[Request]) -> str:
    """A hash of all that is asked. Requests that differ only in their prompts state that once."""
    asked = sorted(requests, key=lambda request: [*request.prompt])
    ways = [(one.max_new_tokens, *one.sampling.stated.values()) for one in asked]
    is_alike = len(set(ways)) == 1 and ways[0][2:] == (1, 0)
    return short_hash([one.prompt for one in asked], *(ways[0][:2] if is_alike else ways))


def _replies(template: Template, groups: Groups) -> Replies:
    decoded = {
        name: [to_decoded(one.request, one.reply.tokens, one.prompt.follows) for one in group]
        for name, group in groups.items()
        if group
    }
    return Replies(stop_tokens=sorted(template.stop_tokens), datasets=decoded)


def _check_export(paths: Paths) -> None:
    exported, trained = paths.marker("export"), paths.marker("train")
    both = exported.exists() and trained.exists()
    if not both or exported.stat().st_mtime < trained.stat().st_mtime:
        raise UserError(
            f"{paths.drafter} is not this config's drafter. Run the stage export first."
        )


if __name__ == "__main__":
    run_stage(EvaluateRecord, evaluate)
