"""One module for each dependency's private calls, so that a new release of it is checked in one place."""
