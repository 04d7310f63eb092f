"""From a config to an experiment. The Snakefile loads this, so it imports no torch."""
