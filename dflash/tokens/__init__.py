"""From conversations to documents: tokens, their shards, and packed rows."""
