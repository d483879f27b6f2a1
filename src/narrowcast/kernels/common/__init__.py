"""Device code that several back ends share."""
