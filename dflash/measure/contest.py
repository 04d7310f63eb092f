"""A drafter against its baselines on one engine: the order in which their servers are started."""

from collections.abc import Sequence

from dflash.engines.deployment import Deployment
from dflash.errors import UserError
from dflash.measure.figures import summarise
from dflash.measure.tuning import Search
from dflash.measure.workload import CONFIRMING
from dflash.planning.served import SUFFIX, Served


def contest(
    search: Search, deployment: Deployment, baselines: Sequence[Deployment], device: str
) -> Served:
    """Find the drafter's best settings, and measure the baselines, of which plain is the first.

    Raises if no server with the drafter gave figures.
    """
    servers, (alone, *others) = search.servers, baselines
    search.measure_lengths(deployment)
    if not any(one.measured.timings for one in search.tried):
        raise UserError(f"Every server with the drafter failed: {', '.join(servers.failures)}.")
    plain = servers.measure(alone)
    search.improve(plain, search.settings.max_servers - servers.starts - len(others))

    # Suffix drafting also has the confidences that adaptive verification goes by.
    adapts = any(one.deployment.tuning.adaptive for one in search.tried)
    tuned = (one.tuned(adaptive=adapts and one.method == SUFFIX) for one in others)
    rivals = [servers.measure(one, [CONFIRMING]) for one in tuned]
    about = {"engine": servers.engine.name, "version": servers.program.version, "device": device}
    measured = [one for one in (plain, *rivals) if one]
    served = summarise(about, servers.workload, search.tried, search.best, measured)
    return served.model_copy(update={"failures": [*servers.failures]})
