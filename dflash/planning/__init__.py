"""From a config to an experiment: what it names, what `auto` means here, and its cache keys."""
