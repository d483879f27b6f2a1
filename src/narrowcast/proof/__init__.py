"""Cross-compile the table's kernels: to prove what it claims, and to build them ahead of time."""
