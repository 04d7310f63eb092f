"""The DFlash method: the drafter's shape, its mask, its network, its loss and its recipes."""
