"""The drafter: its shape, its layers, its loss and its serving format."""
