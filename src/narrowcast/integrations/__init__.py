"""All that knows other libraries' insides."""
