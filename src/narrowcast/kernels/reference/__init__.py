"""Plain PyTorch kernels: they run anywhere, and every other kernel is tested against them."""
