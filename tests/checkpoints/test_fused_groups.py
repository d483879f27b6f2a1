import pytest

from narrowcast.checkpoints.fused_groups import fused_groups


@pytest.mark.parametrize(
    ("layers", "groups"),
    [
        ("q_proj k_proj v_proj o_proj", ["q_proj k_proj v_proj"]),
        ("q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj g_proj", ["q_a_proj kv_a_proj_with_mqa g_proj"]),
        ("q_proj kv_a_proj_with_mqa", []),
        ("in_proj_qkv in_proj_z in_proj_b in_proj_a out_proj", ["in_proj_qkv in_proj_z", "in_proj_b in_proj_a"]),
        ("up_proj down_proj", []),
    ],
)
def test_groups_stay_within_a_module(layers, groups):
    names = [f"{owner}.{layer}.weight" for owner in "ab" for layer in layers.split()]
    assert fused_groups(names) == [
        [f"{owner}.{layer}.weight" for layer in group.split()] for owner in "ab" for group in groups
    ]
