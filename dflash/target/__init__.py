"""The target: its shape, its forward pass over a KV cache, and the capture of its hidden states."""
