"""Planning an experiment from a config. The Snakefile loads this, so it imports no torch."""
