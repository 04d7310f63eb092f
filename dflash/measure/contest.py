"""A drafter against its baselines on one engine: the order in which their servers are started."""

from collections.abc import Sequence

from dflash.engines.deployment import Deployment
from dflash.errors import UserError
from dflash.measure.figures import summarise
from dflash.measure.tuning import Search
from dflash.measure.workload import CONFIRMING
from dflash.planning.served import SUFFIX, Served, Tuning


def contest(
    search: Search, deployment: Deployment, baselines: Sequence[Deployment], device: str
) -> Served:
    """Find the drafter's best settings, and measure the baselines, of which plain is the first.

    A start that is left times the winner again. A machine's speed drifts, so it may have won by its
    minute, which both halves of the traffic share.

    Raises if no server with the drafter gave figures.
    """
    servers = search.servers
    servers.engine.prepare_drafter(deployment)
    search.measure_lengths(deployment)
    if not any(one.measured.timings for one in search.tried):
        raise UserError(f"Every server with the drafter failed: {', '.join(servers.failures)}.")
    alone, *others = map(search.with_our_graphs, baselines)
    plain = servers.measure(alone)
    search.improve(plain, search.settings.max_servers - servers.starts - len(others))

    tuned = (_as_fairly(one, search.best.deployment.tuning) for one in others)
    rivals = [servers.measure(one, [CONFIRMING]) for one in tuned]
    starts = [search.best]
    if servers.starts < search.settings.max_servers:
        starts += filter(None, [servers.measure(search.best.deployment, [CONFIRMING], again=True)])
    about = {"engine": servers.engine.name, "version": servers.program.version, "device": device}
    measured = [one for one in (plain, *rivals) if one]
    served = summarise(about, servers.workload, search.tried, starts, measured)
    return served.model_copy(update={"failures": [*servers.failures]})


def _as_fairly(baseline: Deployment, ours: Tuning) -> Deployment:
    """The baseline with what our search found: fewer drafts under load, or adaptive verification.

    Of the methods without a drafter, only suffix drafting has the confidences for the latter.
    """
    most = baseline.draft_length
    schedule = [(low, high, most if low == 1 else min(most, n)) for low, high, n in ours.schedule]
    adapts = ours.adaptive and baseline.method == SUFFIX
    return baseline.tuned(schedule=tuple(schedule), adaptive=adapts)
