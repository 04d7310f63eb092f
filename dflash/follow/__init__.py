"""Learning from live traffic in rounds, each of which is a run of the workflow."""
