"""Loading, saving and converting transformers' models."""
