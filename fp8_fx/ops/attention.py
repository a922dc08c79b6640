"""PyTorch's opaque attention functions, spelled out so that their linears can be seen.

The signatures are PyTorch's own. No code here reads a batch or sequence size, so one recording
serves all shapes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Unsupported(Exception):
    """The call uses an option that is not spelled out here."""


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


def _project(inputs: list[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    if inputs[0] is inputs[1] is inputs[2]:
        return list(F.linear(inputs[0], weight, bias).chunk(3, -1))
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return list(map(F.linear, inputs, weight.chunk(3), biases))


def _attend(
    projected: list[Tensor],
    heads: int,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    need_weights: bool,
    average: bool,
) -> tuple[Tensor, Tensor | None]:
    """Attention over batch-first queries, keys and values."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    weights = None
    if need_weights:
        scores = (q * int(q.shape[-1]) ** -0.5) @ k.transpose(-1, -2)
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
        mixed = weights @ v
        weights = weights.mean(1) if average else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
    return mixed.transpose(1, 2).flatten(2), weights


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if add_zero_attn or any(extra is not None for extra in (bias_k, bias_v, static_k, static_v)):
        raise Unsupported
    if use_separate_proj_weight:
        biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        assert q_proj_weight is not None and k_proj_weight is not None and v_proj_weight is not None
        separate = (q_proj_weight, k_proj_weight, v_proj_weight)
        projected = list(map(F.linear, (query, key, value), separate, biases))
    else:
        projected = _project([query, key, value], in_proj_weight, in_proj_bias)
    batched = query.dim() == 3
    projected = [x.transpose(0, 1) if batched else x.unsqueeze(0) for x in projected]

    causal = is_causal and key_padding_mask is None and not need_weights
    mask = None
    if attn_mask is not None and not causal:
        mask = _additive(attn_mask, projected[0])
        mask = mask.unflatten(0, (-1, num_heads)) if mask.dim() == 3 else mask
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, projected[0]).unsqueeze(-2).unsqueeze(-2)
        mask = padding if mask is None else mask + padding
    dropout = dropout_p if training else 0.0
    mixed, weights = _attend(
        projected, num_heads, mask, dropout, causal, need_weights, average_attn_weights
    )
    if not batched and weights is not None:
        weights = weights.squeeze(0)
    mixed = mixed.transpose(0, 1).contiguous() if batched else mixed.squeeze(0)
    return F.linear(mixed, out_proj_weight, out_proj_bias), weights


def native_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query.is_nested:
        raise Unsupported
    if mask is not None:  # This op hides every position whose mask is not zero.
        mask = _additive(mask != 0, query)
        mask = mask.unsqueeze(1).unsqueeze(1) if mask_type == 1 else mask
    projected = _project([query, key, value], qkv_weight, qkv_bias)
    mixed, weights = _attend(
        projected, num_head, mask, 0.0, False, need_weights, average_attn_weights
    )
    return F.linear(mixed, proj_weight, proj_bias), weights


def transformer_encoder_layer_fwd(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        return native_multi_head_attention(
            x,
            x,
            x,
            embed_dim,
            num_heads,
            qkv_weight,
            qkv_bias,
            proj_weight,
            proj_bias,
            mask,
            need_weights=False,
            mask_type=mask_type,
        )[0]

    def feed(x: Tensor) -> Tensor:
        hidden = F.linear(x, ffn_weight_1, ffn_bias_1)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), ffn_weight_2, ffn_bias_2)

    x = src
    for block, gain, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = block(F.layer_norm(x, (embed_dim,), gain, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (embed_dim,), gain, bias, eps)
    return x


SPELLED_OUT: dict[str | None, Callable[..., Any]] = {
    "multi_head_attention_forward": multi_head_attention_forward,
    "_native_multi_head_attention": native_multi_head_attention,
    "_transformer_encoder_layer_fwd": transformer_encoder_layer_fwd,
}
