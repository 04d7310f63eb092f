"""Tokenizing conversations into documents, storing those in shards, and packing them in rows."""
