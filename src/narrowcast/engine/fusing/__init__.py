"""Fuse a forward pass by what it computes: trace it, and put our ops in place of the patterns in that trace.

A pattern is replaced only where its ops, or its values on made-up inputs, show that our op computes the same. All else
runs as it was traced.
"""

from collections import Counter

from narrowcast.engine.fusing import adapters, attention, casts, experts, norms, projections
from narrowcast.engine.fusing.program import Graph

# In this order: attention takes norms in, and so does a residual add, which also takes the experts' sum.
_REWRITES = {
    "adapters": adapters.fuse_adapters,
    "norms": norms.fuse_norms,
    "rotary embeddings": attention.fuse_rotations,
    "norms of heads": attention.fuse_head_norms,
    "routers": experts.fuse_routing,
    "residual adds": norms.fuse_adds,
    "joined projections": projections.join_projections,
    "gates": projections.fuse_gates,
    "gates of adapters": adapters.fuse_gates,
    "casts": casts.fuse_casts,
}


def fuse(graph: Graph) -> Counter[str]:
    """In place. Returns how many of each pattern it found."""
    return +Counter({name: rewrite(graph) for name, rewrite in _REWRITES.items()})
