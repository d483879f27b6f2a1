"""What narrowcast knows of vLLM."""
