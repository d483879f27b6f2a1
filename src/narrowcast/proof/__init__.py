"""Hold what the kernel table claims against cross-compiled machine code."""
