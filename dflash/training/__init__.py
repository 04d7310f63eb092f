"""The training step and loop, and what feeds and records them."""
