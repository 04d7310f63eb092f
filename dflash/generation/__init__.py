"""The target writes the training text, in our engine or on a server."""
