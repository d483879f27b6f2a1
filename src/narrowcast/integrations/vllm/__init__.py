"""What narrowcast knows of vLLM. Only plugin.py and loader.py import it, so the rest is tested without it."""
