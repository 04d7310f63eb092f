"""Train a DFlash drafter. Each top-level stage module is named as its Snakemake rule."""

import gc

# Full collections take a sixth of the time in which a stage or a rank imports torch and a model.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
