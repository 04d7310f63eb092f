"""Triton kernels for the GPU. tests/test_kernels.py holds each against plain torch."""
