"""The shapes of targets and drafters, and their configs. Nothing here imports torch."""
