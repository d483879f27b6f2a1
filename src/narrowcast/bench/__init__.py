"""Time our kernels beside their peers."""
