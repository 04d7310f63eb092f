"""Real servers: installing, starting and measuring them. Nothing of theirs is imported here."""
