"""Vector kernels for CPUs: written as LLVM IR from Python, compiled in the process, and run on torch's threads."""
