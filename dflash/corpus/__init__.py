"""Writing the training text and its hidden states, and reusing earlier runs'."""
