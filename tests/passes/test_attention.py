"""`nn.MultiheadAttention` and `nn.TransformerEncoder`, whose linears Dynamo does not show."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_fx
from tests.helpers import assert_matches, compiled, fp8_linear, schemes

CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


def simulated(monkeypatch, model, *args, **kwargs):
    """PyTorch's own Python implementation, with each of its linears in FP8."""
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(F, "linear", fp8_linear)
        patch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
        return model(*args, **kwargs)


CALLS = {
    "self": ({}, "xxx", {}),
    "fast-path": ({"batch_first": True}, "xxx", {"need_weights": False}),
    "fast-path-masks": (
        {"batch_first": True},
        "xxx",
        {"attn_mask": CAUSAL, "key_padding_mask": PADDING},
    ),
    "fast-path-padding": ({"batch_first": True}, "xxx", {"key_padding_mask": PADDING}),
    "cross": ({}, "xyy", {"key_padding_mask": PADDING, "average_attn_weights": False}),
    "three-inputs": ({"bias": False}, "xyz", {"need_weights": False}),
    "causal": ({}, "xxx", {"attn_mask": CAUSAL, "is_causal": True, "need_weights": False}),
    "head-masks": ({}, "xyy", {"attn_mask": torch.linspace(-2, 2, 100).view(4, 5, 5)}),
    "own-sizes": ({"kdim": 8, "vdim": 8}, "xww", {}),
    "unbatched": ({}, "uuu", {"key_padding_mask": PADDING[1]}),
}


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("call", CALLS)
@torch.no_grad()
def test_multihead_attention(monkeypatch, call, converted):
    build, letters, options = CALLS[call]
    model = nn.MultiheadAttention(16, 2, **build).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    leading = (2, 5) if model.batch_first else (5, 2)
    tensors = {letter: torch.randn(*leading, 16) for letter in "xyz"}
    tensors |= {"w": torch.randn(*leading, 8), "u": torch.randn(5, 16)}
    inputs = [tensors[letter] for letter in letters]
    expected = simulated(monkeypatch, model, *inputs, **options)
    fast = compiled(fp8_fx.quantize_(model) if converted else model, fullgraph=True, strict=True)
    for each in (fast, model)[: 1 + converted]:
        output, weights = each(*inputs, **options)
        assert_matches(output, expected[0])
        torch.testing.assert_close(weights, expected[1])
    assert list(schemes(fast).values()) == ["rowwise"] * (4 if "kdim" in build else 2)


@pytest.mark.quick_cases(r".*False")
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "masks",
    [{}, {"mask": CAUSAL, "is_causal": True}, {"src_key_padding_mask": PADDING}],
    ids=",".join,
)
@pytest.mark.parametrize("style", [{}, {"norm_first": True, "activation": "gelu"}], ids=",".join)
def test_transformer_encoder(monkeypatch, style, masks, grad):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **style)
    model, x = (
        nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval(),
        torch.randn(2, 5, 16),
    )
    expected = simulated(monkeypatch, model, x, **masks)
    fast = compiled(model, dynamic=grad)
    with torch.set_grad_enabled(grad):
        assert_matches(fast(x, **masks), expected)
        assert_matches(fp8_fx.quantize_(copy.deepcopy(model))(x, **masks), expected)
    assert list(schemes(fast).values()) == ["rowwise"] * 8


@pytest.mark.inductor
@torch.no_grad()
def test_the_default_encoder_through_inductor(monkeypatch):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    fast, x = compiled(model), torch.randn(2, 5, 16)
    assert_matches(fast(x), simulated(monkeypatch, model, x))
    expected = simulated(monkeypatch, model, x, src_key_padding_mask=PADDING)
    assert_matches(fast(x, src_key_padding_mask=PADDING)[~PADDING], expected[~PADDING])


def test_an_option_that_is_not_spelled_out_is_reported():
    model, x = nn.MultiheadAttention(16, 2, add_zero_attn=True), torch.randn(5, 2, 16)
    fast = compiled(model, runs_fp8=False)
    assert torch.equal(fast(x, x, x)[0], model(x, x, x)[0])
    reasons = [each.reason for each in fp8_fx.report(fast).layers.values()]
    assert len(reasons) == 2 and all("multi_head_attention_forward" in each for each in reasons)
