"""Generating text quickly."""
