"""The siblings that servers such as vLLM join into one matrix, going by their names.

The joined matrix has one scheme, one global scale and one static input scale.
"""

import re
from collections.abc import Collection

_FUSED: tuple[tuple[str, ...], ...] = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED_WITH = {leaf: leaves for leaves in _FUSED for leaf in leaves}
_CROSS_ATTENTION = re.compile(r"(cross_?|encoder_)(attn|attention)")
_QUERIES = ("q_proj", "query", "wq")


def fused_groups(layers: Collection[str]) -> list[list[str]]:
    """Each group of two or more of `layers`, in the order in which they are joined."""
    known, groups = set(layers), {}
    for layer in layers:
        leaf = layer.rpartition(".")[2]
        prefix, leaves = layer.removesuffix(leaf), _FUSED_WITH.get(leaf, ())
        if _CROSS_ATTENTION.search(prefix):  # Its queries read another input.
            leaves = tuple(name for name in leaves if name not in _QUERIES)
        members = [prefix + name for name in leaves if prefix + name in known]
        if len(members) > 1:
            groups[members[0]] = members
    return list(groups.values())
