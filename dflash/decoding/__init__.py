"""One batched engine for plain and speculative decoding."""
