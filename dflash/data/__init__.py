"""Conversations as tokens: the chat template, and shards."""
