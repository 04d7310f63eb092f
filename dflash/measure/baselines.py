"""The baselines: what the user could serve without our drafter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash.config import BaselineConfig, BenchConfig
from dflash.engines.deployment import Deployment
from dflash.errors import UserError
from dflash.planning.served import MTP, NGRAM, PLAIN, SUFFIX
from dflash.sources import config_file, is_local, split_revision
from dflash.system.files import read_json, user_path

DRAFTS = {PLAIN: 0, NGRAM: 7, SUFFIX: 8, MTP: 3}
OTHERS_DRAFTS = 3  # for a drafter that has no block, such as EAGLE-3
MTP_LAYERS = "num_nextn_predict_layers", "mtp_num_hidden_layers"


def choose_baselines(
    settings: BenchConfig, ours: Deployment, abilities: set[str], target: Path
) -> list[Deployment]:
    """The deployments of bench.baselines. Plain decoding is always the first."""
    usable = [NGRAM, SUFFIX, *[MTP] * _has_mtp_head(target)]
    chosen = [BaselineConfig(method=PLAIN)]
    for one in settings.baselines:
        if one == "auto":
            chosen += [BaselineConfig(method=name) for name in usable if name in abilities]
        else:
            chosen.append(one)
    found: list[Deployment] = []
    for one in chosen:
        if one.method in DRAFTS and one.method not in {PLAIN, *abilities}:
            raise UserError(
                f"This server has no method {one.method}. Take it out of bench.baselines."
            )
        own = one.model_dump(exclude={"method", "num_speculative_tokens"}, exclude_defaults=True)
        own |= _located(one.model) if one.model else {}
        drafts = one.num_speculative_tokens or DRAFTS.get(one.method)
        drafts = _drafts_of(one.model) if drafts is None else drafts
        found.append(replace(ours, method=one.method, draft_length=drafts, baseline=own))
    return list({one.name: one for one in found}.values())


def _has_mtp_head(target: Path) -> bool:
    config = read_json(target / "config.json")
    return any(
        one.get(key) for one in (config, config.get("text_config") or {}) for key in MTP_LAYERS
    )


def _located(model: str) -> dict[str, Any]:
    if is_local(model) or user_path(model).is_file():
        return {"model": str(user_path(model))}
    name, revision = split_revision(model)
    return {"model": name} | ({"revision": revision} if name != model else {})


def _drafts_of(model: str) -> int:
    """The drafts that a drafter's config.json asks for. Its weights are not read."""
    if not model or user_path(model).is_file():
        return OTHERS_DRAFTS
    config = read_json(config_file(*split_revision(model), "bench.baselines"))
    block = config.get("block_size") or (config.get("dflash_config") or {}).get("block_size")
    return int(block) - 1 if block else OTHERS_DRAFTS
