"""dflash-workflow status --server: whether a live server accepts what the report promised."""

from pathlib import Path

import numpy as np

from dflash.engines.lookup import connect
from dflash.errors import UserError
from dflash.sources import HELD_OUT
from dflash.system.files import read_json

LEAST_STEPS = 1000
AS_PROMISED = 0.9  # of the report's figure: live traffic is never quite the evaluation's


def check_server(home: Path, url: str) -> str:
    """Say how the server's acceptance compares. Raises if it falls short."""
    if not (home / "summary.json").exists():
        raise UserError(f"{home.name} has no report yet to compare with. Name another with --name.")
    if not url.startswith(("http://", "https://")):
        raise UserError("--server should look like http://localhost:8000.")
    summary, server = read_json(home / "summary.json"), connect(url, "")[1]
    counted = server.counters()
    if not (live := counted.acceptance_length):
        raise UserError(
            "The server has counted no drafts. Start it with the drafter and its metrics, and send "
            "it some requests. SGLang's counts cannot be read this way."
        )
    slots = (
        summary["datasets"].get(HELD_OUT, {}).get("slot_acceptance") or summary["slot_acceptance"]
    )
    drafts = (server.verified_drafts() or counted.drafted) / counted.verify_steps
    promised = np.interp(drafts, range(len(slots) + 1), np.cumsum([1, *slots]))
    said = (
        f"Since it started, the server's acceptance length is {live:.2f}, over "
        f"{counted.verify_steps:,.0f} steps of {drafts:.1f} drafts. The report promised "
        f"{promised:.2f} for so many."
    )
    if counted.verify_steps < LEAST_STEPS:
        return f"{said} Ask again after {LEAST_STEPS:,} steps: these are too few to tell."
    if live < AS_PROMISED * promised:
        raise UserError(
            f"{said} That is {1 - live / promised:.0%} short. The traffic has moved, or the server "
            f"has another drafter, target or template than {home}/serve.yaml."
        )
    return f"{said} It is as promised."
