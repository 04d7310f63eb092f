"""Processes, devices, files and logs."""
