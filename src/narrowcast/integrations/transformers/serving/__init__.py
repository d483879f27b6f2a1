"""transformers' own OpenAI-style server, narrowed to one model that is already loaded, and to text."""
