"""The options with which vLLM serves a deployment: as flags, and as a file for `--config`."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import yaml

from dflash.engines.deployment import NGRAMS, Deployment
from dflash.planning.served import NGRAM, SUFFIX, Tuning
from dflash.system.secrets import PLACEHOLDER

SEQUENCES, PROMPT_TOKENS = 256, 8192  # at once, unless a load is given; and of prompts, in a step
COARSE_FROM = 2048  # tokens of the largest graph; such a target loses nothing by padded steps
DRAFTING = "speculative-config"
FLAG = re.compile(r"(?s)(--?[A-Za-z][\w-]*)([^=]*)(?:=(.*))?")  # its name, a path in it, a value
LONG_NAMES = {  # a file takes no short ones
    "-ac": "attention-config",
    "-cc": "compilation-config",
    "-dp": "data-parallel-size",
    "-ep": "enable-expert-parallel",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-sc": DRAFTING,
    "-tp": "tensor-parallel-size",
}
OF_METHODS: dict[str, dict[str, Any]] = {
    NGRAM: {"prompt_lookup_min": NGRAMS[0], "prompt_lookup_max": NGRAMS[-1]},
    # It would remember a prompt's reply from one load to the next.
    SUFFIX: {"suffix_decoding_corpus_tokens": 0},
}

Options = dict[str, Any]


def serving_options(deployment: Deployment) -> Options:
    d, sequences = deployment, deployment.concurrency or SEQUENCES
    flags = d.hub_flags + d.template_flags("--chat-template", "--default-chat-template-kwargs")
    options = with_flags({"model": d.model}, flags)[0] | {
        "dtype": "bfloat16",
        "host": "127.0.0.1",  # or anyone on the network could use it, with no key
        "max-model-len": d.context or "auto",
        "max-num-seqs": sequences,
        # A step verifies a block for each sequence, and vLLM 0.26 keeps as much again to draft.
        "max-num-batched-tokens": 2 * sequences * (d.draft_length + 1) + PROMPT_TOKENS,
    }
    if d.model_impl:
        options["model-impl"] = d.model_impl
    if d.image_options:
        options["mm-processor-kwargs"] = dict(d.image_options)
    if d.tensor_parallel > 1:
        options["tensor-parallel-size"] = d.tensor_parallel
    if graphs := _graphs(d.tuning, sequences):
        options["compilation-config"] = graphs
    if d.tuning.flat_cache:
        options["disable-hybrid-kv-cache-manager"] = True
    if d.draft_length:
        options[DRAFTING] = _drafting(d)
    return options


def _graphs(tuning: Tuning, sequences: int) -> Options:
    """The sizes of CUDA graphs. Both kinds would otherwise stop at 512 tokens."""
    graphs: Options = {"max_decode_cudagraph_capture_requests": sequences * tuning.all_graphs}
    if (most := tuning.prefill_graphs) < COARSE_FROM:  # sixteen sizes to each doubling
        sizes = [n for n in range(8, most + 1, 8) if n % max(8, 2 ** n.bit_length() // 32) == 0]
        graphs["prefill_cudagraph_capture_token_sizes"] = sizes
    else:  # vLLM takes four
        graphs["max_prefill_cudagraph_capture_tokens"] = most
    return {key: value for key, value in graphs.items() if value}


def _drafting(deployment: Deployment) -> Options:
    d, tuning = deployment, deployment.tuning
    stated = {
        "method": d.method,
        "model": d.baseline is None and str(d.drafter or d.home / "drafter"),
        "num_speculative_tokens": d.draft_length,
        "num_speculative_tokens_per_batch_size": list(map(list, tuning.schedule)),
        "enable_adaptive_verification": tuning.adaptive,
        "quantization": tuning.fp8 and "fp8_per_channel",
        "draft_sample_method": tuning.sampled_drafts and "probabilistic",
        "rejection_sample_method": tuning.sampled_drafts and "block",
    }
    given = {key: value for key, value in stated.items() if value}
    return given | OF_METHODS.get(d.method, {}) | dict(d.baseline or {})


def with_flags(options: Options, words: Sequence[str]) -> tuple[Options, list[str]]:
    """The options with these flags laid over them, and the flags that no file can hold.

    Those are the flags with a secret, and short ones whose long name is not known.
    """
    options, rest = dict(options), list[str]()
    for flag, *values in _grouped(words):
        found = FLAG.fullmatch(flag)
        short, path, attached = found.groups() if found else ("", "", None)
        name = short[2:].replace("_", "-") if short.startswith("--") else LONG_NAMES.get(short)
        if not name or PLACEHOLDER.search(" ".join([flag, *values])):
            rest += [flag, *values]
            continue
        values = values if attached is None else [attached, *values]
        value: Any = _value(values[0]) if len(values) == 1 else values or True
        if path.endswith("+") or (path and len(values) != 1):
            name += path
        elif path:  # as in --compilation-config.mode=3
            with suppress(ValueError):
                value = json.loads(values[0])
            for key in reversed(path.split(".")[1:]):
                value = {key: value}
        options.pop(name.removeprefix("no-") if name.startswith("no-") else f"no-{name}", None)
        options[name] = _merged(options.get(name), value)
    return options, rest


def as_words(options: Options) -> list[str]:
    """The words after `vllm`, which mean what the same options in a file do."""
    words = ["serve", options["model"]]
    for name, value in options.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        texts = (
            one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in values
        )
        words += [f"--{name}", *texts] * (name != "model")
    return words


def as_file(options: Options, comment: str) -> str:
    lines = "".join(f"# {line}\n" for line in comment.splitlines())
    return lines + yaml.safe_dump(options, sort_keys=False, default_flow_style=None)


def _grouped(words: Sequence[str]) -> Iterator[list[str]]:
    """Each flag with the values that follow it."""
    starts = [at for at, word in enumerate(words) if not at or FLAG.fullmatch(word)]
    return (list(words[start:end]) for start, end in itertools.pairwise([*starts, len(words)]))


def _value(word: str) -> Any:
    """A word's JSON, if that is an object or spells it as it is. vLLM reads a list as several."""
    with suppress(ValueError):
        value = json.loads(word)
        if isinstance(value, dict) or (type(value) in (int, float) and str(value) == word):
            return value
    return word


def _merged(ours: Any, theirs: Any) -> Any:
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return theirs
    return ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
