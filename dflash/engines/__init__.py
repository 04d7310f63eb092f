"""What runs the target over a corpus: our own decoder and ranks, or a server."""
