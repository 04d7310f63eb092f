"""The report of a name that is followed: acceptance over time, and each round's reason."""

import pandas as pd

from dflash.follow import service
from dflash.follow.state import Home, State
from dflash.planning.paths import RESULTS
from dflash.reporting.pages import write_index
from dflash.reporting.plots import line_plot
from dflash.reporting.templates import render
from dflash.system.files import write_text


def write_page(home: Home, state: State) -> None:
    points = []
    for one in state.rounds:
        now = one.after if one.promoted else one.before
        points += [(one.number, now, "in service after the round")]
        points += [(one.number, one.first or now, "the first, left alone")]
    scores = pd.DataFrame(points, columns=["round", "acceptance length", "drafter"])
    page = render(
        "rounds.html.jinja",
        followed=home.name,
        rounds=state.rounds,
        current=service.in_service(home),
        image=line_plot(scores, "round", "acceptance length", "drafter"),
    )
    write_text(home.path / "report.html", page)
    write_index(RESULTS)
