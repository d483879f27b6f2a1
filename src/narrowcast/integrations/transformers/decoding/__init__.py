"""What `narrowcast.optimize` must know of transformers: its models, its caches and the arguments of `generate`.

These modules import transformers, so they are themselves imported only once a model has been optimized.
"""


class OrdinaryPath(Exception):
    """The fast path cannot serve this model or call. The message says why, and the user is only warned."""
