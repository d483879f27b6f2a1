"""Compile kernels ahead of time, for chips that need not be here."""
