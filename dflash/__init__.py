"""Train a DFlash drafter. Each top-level stage module is named as its Snakemake rule."""
