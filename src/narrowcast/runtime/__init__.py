"""Choose a kernel for a call, check it, and launch it."""
