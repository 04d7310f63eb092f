"""A stage's ranks: how many, their supervisor, and the spool between them."""
