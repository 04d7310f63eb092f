"""`estimate --budget`: its plans against a search by brute force, and its overlay as a config."""

import itertools
import json
from dataclasses import replace

import plans
import pytest
import shapes

from dflash.planning.budget import Supply, effective_tokens, plans_within
from dflash.planning.cost import Model, Text, card, step_tokens
from dflash.target.spec import shape_of

PROMPT = Text(1, 730, 600, 730, 730, 730**2 / 2, 600 * 430)
OWN = Supply(Text(), PROMPT)


def at_8b(gpu="h100", gpus=8, **train):
    experiment = plans.experiment(
        dtype="bfloat16",
        topology={"gpus": gpus},
        drafter={"layers": 5, "block_size": 16},
        train={"rows_per_step": 24, **train},
    )
    return Model(experiment, shape_of(shapes.config("8b")), card(gpu), Text())


def price(model):
    return sum(cost.gpu_hours for cost in model.costs().values())


def test_a_token_is_worth_less_at_each_pass():
    worth = [effective_tokens(100, passes) for passes in (0.5, 1, 2, 3, 1000)]
    assert worth == pytest.approx([50, 100, 194.0, 277.0, 350.2], abs=0.1)


def test_no_other_settings_within_the_budget_train_on_more(in_a_folder):
    model, found = at_8b(), []
    best = plans_within(10, model, OWN)[0]
    assert 9.9 < price(best.model) < 10.05 and 3 < best.passes < 4.5
    for prompts, targets, fp8 in itertools.product(range(80, 280, 40), (3, 4, 5), (False, True)):
        text = PROMPT.scaled(1000 * prompts)
        for steps in range(2800, 0, -50):
            changed = model.experiment.changed(
                data={"self_prompts": 1000 * prompts},
                train={"steps": steps, "fp8": fp8},
                topology={"targets": targets, "drafters": 8 - targets},
            )
            if price(replace(model, experiment=changed, text=text)) <= 10:
                passes = steps * step_tokens(changed.config.train) / text.kept
                found.append(effective_tokens(text.kept, passes))
                break
    assert max(found) == pytest.approx(effective_tokens(best.model.text.kept, best.passes), 0.02)


@pytest.mark.parametrize(
    ("gpu", "recipe", "fp8"),
    [
        ("h100", "fast", True),
        ("h100", "muon", True),
        ("a100", "fast", False),
        ("h100", "paper", False),
    ],
)
def test_fp8_is_chosen_only_where_it_runs_and_does_no_harm(in_a_folder, gpu, recipe, fp8):
    assert plans_within(2, at_8b(gpu, recipe=recipe), OWN)[0].overlay["train"]["fp8"] == fp8


def test_the_users_text_comes_first_and_none_is_invented_unasked(in_a_folder):
    logs = PROMPT.scaled(50_000)

    def chosen(budget, own_prompt):
        return plans_within(budget, at_8b(), Supply(logs, own_prompt))[0]

    little, much, alone = chosen(2, PROMPT), chosen(20, PROMPT), chosen(20, Text())
    assert little.overlay["data"]["share"] < 1 and not little.overlay["data"]["self_prompts"]
    assert much.overlay["data"]["share"] == 1 and much.overlay["data"]["self_prompts"] > 50_000
    assert alone.overlay["data"] == {"share": 1, "self_prompts": 0}
    assert alone.passes == pytest.approx(10, rel=0.01) and price(alone.model) < 10


def test_states_that_outgrow_the_disk_are_priced_as_streamed(in_a_folder):
    roomy = replace(at_8b(gpus=2, steps=20_000), text=PROMPT.scaled(100_000))
    tight = replace(roomy, disk=1e12)
    assert roomy.costs()["capture"].disk_gib == 730e5 * 5 * 4096 * 2 / 2**30
    assert not tight.costs()["capture"].disk_gib
    assert tight.costs()["train"].hours > roomy.costs()["train"].hours
    assert plans_within(100, tight, OWN)[0].overlay["topology"]["mode"] == "streaming"
    assert "mode" not in plans_within(100, roomy, OWN)[0].overlay["topology"]


def test_the_overlay_costs_the_budget_and_a_bad_budget_is_explained(command, untrained):
    def estimate(*words, **options):
        return command(untrained.path, "estimate", *words, **options)

    (untrained.path / "mine.yaml").write_text("data: {self_prompts: 8}\ntrain: {epochs: 3}")
    overlay = estimate("mine.yaml", "--gpu", "h100", "--budget", "0.5").out
    assert "small target" in " ".join(overlay.replace("#", "").split())
    (untrained.path / "spent.yaml").write_text(overlay)
    figures = json.loads(estimate("mine.yaml", "spent.yaml", "--gpu", "h100", "--json").out)
    assert figures["gpu_hours"] == pytest.approx(0.5, rel=0.05)
    for words, said in [
        (["--gpu", "h100", "--budget", "0.001"], "too few"),
        (["--gpu", "h100", "--budget", "nan"], "above 0"),
        (["--budget", "1"], "--gpu"),
    ]:
        with pytest.raises(SystemExit, match=said):
            estimate(*words)
