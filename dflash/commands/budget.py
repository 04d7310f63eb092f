"""dflash-workflow estimate --budget: print the overlay that spends so many GPU-hours best."""

import json
import math
import textwrap

import yaml

from dflash.commands.guess import guess_supply
from dflash.errors import UserError
from dflash.planning.budget import plans_within
from dflash.planning.cost import Cost, Model
from dflash.system.progress import duration

BASIS = (
    "Times are modelled, as if nothing were cached. The worth of a further pass is from a curve "
    "that is known roughly, from short runs on a small target, SmolLM2-135M."
)
SPENT = 0.9  # of a budget; below it, the text has run out


def print_plan(budget: float, device: str, model: Model, images: bool, as_json: bool) -> None:
    experiment = model.experiment
    if not 0 < budget < math.inf:
        raise UserError("--budget is a number of GPU-hours above 0.")
    if not model.device.is_gpu:
        raise UserError("A budget is in GPU-hours, and this run has no GPU. Name one with --gpu.")
    supply = guess_supply(experiment, model.target.max_positions, images)
    plan = plans_within(budget, model, supply)[0]
    costs, gpus = plan.model.costs(), experiment.gpus * experiment.config.topology.nodes
    by_stage = {stage: cost.gpu_hours for stage, cost in costs.items()}
    hours, spent = (total := Cost.total(costs)).hours, total.gpu_hours
    if as_json:
        figures = {"version": 1, "overlay": plan.overlay, "hours": hours, "gpu_hours": spent}
        figures |= {"tokens": round(plan.model.text.kept), "epochs": plan.passes}
        print(json.dumps(figures | {"stages": by_stage, "basis": BASIS}, indent=2))
        return
    writing, training = by_stage["generate"], by_stage["capture"] + by_stage["train"]
    said = (
        f"{spent:,.2f} GPU-hours, in {duration(3600 * hours)} on {gpus} x {device}: {writing:,.2f} "
        f"to write text, {training:,.2f} for {plan.passes:.1f} passes over its "
        f"{plan.model.text.kept:,.0f} tokens, and {spent - writing - training:,.2f} for the rest. "
    )
    if spent < SPENT * budget:
        said += "More passes would gain little. To spend more, add data, or set data.self_prompts. "
    print(textwrap.fill(said + BASIS, 100, initial_indent="# ", subsequent_indent="# "))
    print(yaml.safe_dump(plan.overlay, sort_keys=False, default_flow_style=None), end="")
