"""Every error we raise is a NarrowcastError and also the built-in a caller would expect."""

from narrowcast.printable import printable


class NarrowcastError(Exception):
    """Base of all narrowcast errors."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a file


class ArgumentError(NarrowcastError, ValueError):
    """An argument has a wrong value, shape or device."""


class ArgumentTypeError(NarrowcastError, TypeError):
    """An argument has a wrong type or dtype."""


class UnsupportedError(NarrowcastError, NotImplementedError):
    """The request is well formed, but cannot be served as asked."""


class CheckpointError(NarrowcastError, ValueError):
    """A checkpoint is absent, damaged or in a scheme we cannot read."""


class OutputExistsError(NarrowcastError, FileExistsError):
    """Writing would replace files that nobody asked to replace."""


class MissingExtraError(NarrowcastError, ImportError):
    """A feature needs an optional dependency that is not installed."""
