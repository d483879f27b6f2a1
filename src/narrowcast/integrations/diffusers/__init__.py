"""diffusers' loaders, with packed weights."""
