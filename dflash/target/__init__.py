"""The target's forward pass, and the capture of its hidden states."""
