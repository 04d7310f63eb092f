"""This machine: its files, devices, compile cache and screen."""
