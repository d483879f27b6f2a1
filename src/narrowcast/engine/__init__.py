"""Generating text for sequences that come and go, on one device. `loop.py` is the place to start reading."""
