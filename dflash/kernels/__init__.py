"""GPU kernels, most in Triton. tests/test_kernels.py holds each against plain torch."""
