"""What the runtime and every back end agree on: calls, entries, launches and sample calls."""
