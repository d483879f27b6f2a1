"""Measure what a model lost to quantization."""
