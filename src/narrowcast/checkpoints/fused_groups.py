"""The layers that vLLM multiplies as one matrix. It keeps one NVFP4 global scale for each such group."""

from collections.abc import Iterable

# From the `packed_modules_mapping` of vLLM 0.35's models. A layer joins the first group in which it has a partner.
_GROUPS = (
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj", "g_a_proj", "output_gate_proj"),
    ("query", "key", "value"),
    ("query_net", "key_net", "value_net"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("wk", "weights_proj"),
    ("wq_a", "wkv"),
    ("q_a_proj", "kv_proj"),  # transformers' names for the two above
    ("wkv", "wgate"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("key_proj", "value_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("kv_proj", "gate_proj"),  # transformers' names for wkv and wgate
    ("w1", "w3"),
    ("fc1", "fc3"),
)


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """The groups of two or more among these names, which are of layers or of their weights."""
    by_owner: dict[str, dict[str, str]] = {}
    for name in names:
        owner, _, layer = name.removesuffix(".weight").rpartition(".")
        by_owner.setdefault(owner, {})[layer] = name
    groups = []
    for layers in by_owner.values():
        for group in _GROUPS:
            if len(present := [layer for layer in group if layer in layers]) > 1:
                groups.append([layers.pop(layer) for layer in present])
    return groups
