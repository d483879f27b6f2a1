"""Training in narrow formats, and merging what was learned."""
