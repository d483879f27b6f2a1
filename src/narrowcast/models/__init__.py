"""Quantized layers, and whole models made of them."""
