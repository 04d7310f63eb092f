"""Reading a user's data files into conversations."""
