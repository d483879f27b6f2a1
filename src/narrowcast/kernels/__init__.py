"""The kernel table, and the kernels it names."""
