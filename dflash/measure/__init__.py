"""From replies and timings to figures."""
