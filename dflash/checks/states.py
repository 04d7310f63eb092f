"""Checks that an engine's hidden states are those of transformers, for text and for an image."""

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor

from dflash.catalog.engines import BUILTIN, ENGINES
from dflash.data.conversations import Conversation, ConversationParser
from dflash.drafter.spec import choose_taps
from dflash.engines.builtin import load_plain_model, trial_prompts
from dflash.planning.experiment import Experiment
from dflash.target.reference import (
    PROMPTS,
    check_states,
    checked_target,
    cosines_with,
    layer_outputs,
    state_cosines,
)
from dflash.target.storing import Capturing
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.images import store_images
from dflash.tokens.template import Template

log = logging.getLogger("dflash")


@dataclass
class Trial:
    """An engine's states for a few prompts. They are checked once it has freed the device."""

    experiment: Experiment
    prompts: Sequence[Sequence[int]]
    states: Tensor
    with_image: tuple[Conversation, Tensor] | None = None

    @classmethod
    def of(cls, experiment: Experiment, capturer: Capturing) -> "Trial":
        def states(tokens: Sequence[int]) -> Tensor:
            return capturer.states([Excerpt.of_tokens(tokens)])

        prompts = trial_prompts(experiment)
        # The last begins as the one before it, so that its states come through the prefix cache.
        opening = [token for own in prompts for token in own]
        prompts += [(opening + own)[: experiment.data.longest] for own in prompts[:2]]
        trial = cls(experiment, prompts, torch.cat([states(own) for own in prompts]))
        if reader := experiment.image_reader:
            example = {"prompt": PROMPTS[0], "image": _picture()}
            asked = ConversationParser({}, {}, images=reader).conversation(example)
            store_images(experiment.paths.images("warmup"), asked.images)
            trial.with_image = asked, states(trial._template.prompt(asked))
        return trial

    def check(self, device: torch.device) -> None:
        experiment, title = self.experiment, ENGINES[self.experiment.engines.capture].title
        if not experiment.engines.has_reference:
            log.info("transformers cannot hold the target, so %s's states are not compared.", title)
            return
        model = load_plain_model(experiment, device)
        taps = choose_taps(experiment.config.drafter, experiment.target_shape.layers)
        cosine = check_states(state_cosines(model, taps, self.prompts, self.states), taps, title)
        if experiment.engines.evaluate == BUILTIN:
            checked_target(model, taps, self.prompts)
        log.info("%s's states have a cosine of %.5f or more with transformers'.", title, cosine)
        if self.with_image:
            (asked, states), template = self.with_image, self._template
            text = template.images.unmarked(template.render(asked))
            (picture,) = map(Image.open, map(io.BytesIO, asked.images.values()))
            theirs = layer_outputs(model, template.images.inputs(text, [picture]))
            in_image = torch.tensor(template.prompt(asked)) < 0
            within, beside = (
                check_states(cosines_with(theirs[:, own], taps, states[own]), taps, title)
                for own in (in_image, ~in_image)
            )
            log.info("In an image it is %.5f, and in the text beside it %.5f.", within, beside)

    @cached_property
    def _template(self) -> Template:
        return Template.load(self.experiment.target_folder, self.experiment.config.target)


def _picture() -> bytes:
    """A PNG file with some structure, and three colours that differ."""
    size, file = (448, 336), io.BytesIO()
    fractal = Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50)
    slopes = (one("L").resize(size) for one in (Image.linear_gradient, Image.radial_gradient))
    Image.merge("RGB", [fractal, *slopes]).save(file, "PNG")
    return file.getvalue()
