"""Triton kernels for every GPU."""
