"""From users' files to tokens: examples, conversations, documents, shards and packed rows."""
