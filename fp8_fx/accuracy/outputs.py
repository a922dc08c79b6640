"""The part of a model's output that counts, and how far another is from it."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.compat.tensors import tree_leaves


class Output(NamedTuple):
    values: Tensor
    is_logits: bool  # over the last dimension


def main_output(result: object) -> Output | None:
    """The field `logits`, or else the first floating-point tensor, preferably not a scalar."""
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    logits = (
        result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    )
    if isinstance(logits, Tensor):
        # A regression has one logit, and a segmentation has its classes ahead of the pixels.
        return Output(logits, 1 <= logits.ndim <= 3 and logits.shape[-1] > 1)
    if isinstance(result, Mapping):  # sentence-transformers returns its inputs and each step too.
        result = next(
            (result[key] for key in ("sentence_embedding", "scores") if key in result), result
        )
    found = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.is_floating_point()]
    return Output(min(found, key=lambda tensor: tensor.ndim == 0), False) if found else None


def energies(exact: Tensor, approximate: Tensor) -> Tensor:
    """The sums of squares of the signal and of the error. A shared infinity is a mask."""
    masked = exact.isinf() & (exact == approximate)
    parts = (exact.float(), approximate.float() - exact.float())
    norms = [part.masked_fill(masked, 0).norm(dtype=torch.float64) for part in parts]
    return torch.stack(norms).square()


def decibels(signal_and_error: Tensor) -> float:
    signal, error = signal_and_error
    return float(10 * (signal / error).log10()) if error else torch.inf


def mean_kl(exact: Tensor, approximate: Tensor) -> float:
    """The KL divergence between logits, in nats a row."""
    total = 0.0
    for pair in zip(exact.split(64), approximate.split(64), strict=True):
        p, q = (logits.double().log_softmax(-1) for logits in pair)
        total += float((p.exp() * (p - q)).masked_fill(p.isneginf(), 0).sum())
    return total / len(exact)
