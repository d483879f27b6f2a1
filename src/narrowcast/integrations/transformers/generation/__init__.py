"""`model.generate` on the engine: all that must be known of transformers' models, caches and arguments.

All but `optimize` import transformers, so they are themselves imported only once a model has been optimized.
"""


class OrdinaryPath(Exception):
    """The fast path cannot serve this model or call. The message says why, and the user is only warned."""
