"""From a user's files to conversations."""
