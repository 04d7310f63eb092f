"""From users' files, in whatever form, to conversations."""
