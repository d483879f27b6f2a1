"""What changes a model in place."""
