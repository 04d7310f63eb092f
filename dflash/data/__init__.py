"""From users' files to training batches."""
