"""A table each of the draft heads, engines, stages, model families and GPUs that we know."""
