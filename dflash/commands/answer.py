"""dflash-workflow generate: stream an answer with a trained drafter, and give its acceptance."""

import math
import sys
import time
from pathlib import Path

import torch
from huggingface_hub.utils import disable_progress_bars

from dflash.commands.folder import find_export
from dflash.data.conversations import ConversationParser
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.errors import UserError
from dflash.formats.weights import load_drafter
from dflash.planning.records import ExportRecord
from dflash.sources import model_folder
from dflash.system import machine
from dflash.system.device import open_device
from dflash.target.model import Target
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template


def answer(prompt: str, name: str | None, max_new_tokens: int, temperature: float) -> None:
    """Stream the answer to a prompt to standard output, and its figures to standard error."""
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt.strip() or max_new_tokens < 1 or not 0 <= temperature < math.inf:
        raise UserError("Give a prompt, --max-new-tokens from 1, and a --temperature from 0.")
    record = find_export(name)
    disable_progress_bars()  # the hub shows one even if it has nothing to fetch
    export = ExportRecord.model_validate_json(record.read_bytes())
    settings, trusted = export.target, export.target.trust_remote_code
    if export.merged_target and not Path(export.merged_target).exists():
        raise UserError(f"{export.merged_target} is missing. Run `snakemake validate`.")
    folder = model_folder(export.merged_target or settings.model, settings.revision)
    template = Template.load(folder, settings)
    tokens = template.prompt(
        ConversationParser({}, {}).conversation([{"role": "user", "content": prompt}])
    )
    gpu = torch.cuda.is_available()
    device = open_device(gpu, machine.cores())
    dtype = getattr(torch, machine.fastest_dtype(gpu))
    drafter = load_drafter(record.parents[1] / "drafter", device, dtype)
    if (room := drafter.spec.max_positions - len(tokens)) < 1:
        raise UserError(
            f"Shorten the prompt: the target reads {drafter.spec.max_positions} tokens."
        )
    target = Target.load(folder, device, dtype, drafter.spec.target_layer_ids, trusted)
    shown, encoding = 0, sys.stdout.encoding

    def show(text: str) -> None:
        nonlocal shown
        print(text[shown:].encode(encoding, "replace").decode(encoding), end="", flush=True)
        shown = max(shown, len(text))

    decoder = SpeculativeDecoder(target, Proposer(drafter, target))
    sampling, seed = Sampling.of(template.stop_tokens, temperature), (time.time_ns(),)
    decoder.on_tokens = lambda so_far: show(template.settled(so_far[len(tokens) :]))
    (reply,) = decoder.decode([Request(tokens, min(max_new_tokens, room), sampling, seed)])
    show(template.decode(reply.tokens) + "\n")
    if steps := len(reply.commits):
        print(
            f"\n{record.parents[1].name}: acceptance length {sum(reply.commits) / steps:.2f} over "
            f"{steps} verify steps, {sum(reply.commits) / decoder.step_seconds:.1f} tokens/s",
            file=sys.stderr,
        )
