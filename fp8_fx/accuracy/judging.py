"""Run a model and its reference on the same batches, and sum up how their outputs differ."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8_fx.accuracy.batches import Batch, read_batches
from fp8_fx.accuracy.comparison import Comparison
from fp8_fx.accuracy.outputs import Output, decibels, main_output
from fp8_fx.accuracy.tally import Distribution
from fp8_fx.compat.dynamo import uncompiled
from fp8_fx.compat.tensors import tree_map_only

Model = Callable[..., Any]
_IGNORED = -100  # a label that does not count
# Values that are widened to fp32 at a time. On a CPU, they stay in the cache.
_PIECE, _GPU_PIECE = 2**18, 2**24


class _Rows(NamedTuple):
    """The rows of an output that count."""

    numbers: Tensor
    sequences: Tensor  # the sample that each belongs to
    targets: Tensor | None  # the token that each predicts, or `_IGNORED`


class _Sums:
    def __init__(self) -> None:
        self.errors, self.rows, self.is_logits = Distribution(), 0, False
        self.signal = self.noise = self.cosines = self.agreements = 0.0
        self.predictions, self.losses = 0, [0.0, 0.0]  # of the model and of the reference

    def add(self, outputs: list[Tensor], rows: _Rows) -> None:
        """`outputs` are [rows, values]: the model's, and the reference's if there is one."""
        device, width = outputs[0].device, outputs[0].shape[1]
        height = max((_PIECE if device.type == "cpu" else _GPU_PIECE) // width, 1)
        measured = []
        for start in range(0, len(rows.numbers), height):
            numbers = rows.numbers[start : start + height]
            pieces = [x[numbers.to(x.device)].to(device, torch.float32) for x in outputs]
            targets = None if rows.targets is None else rows.targets[start : start + height]
            measured.append(_measure(pieces, targets, self.is_logits))
        each = {key: torch.cat([x[key] for x in measured]).cpu().double() for key in measured[0]}
        self.rows += len(rows.numbers)
        if rows.targets is not None:
            counts = rows.targets != _IGNORED
            self.predictions += int(counts.sum())
            for index in range(len(outputs)):
                self.losses[index] += float(each[f"loss{index}"][counts].sum())
        if len(outputs) > 1:
            self.signal += float(each["signal"].square().sum())
            self.noise += float(each["noise"].square().sum())
            self.cosines += float(each["cosine"].sum())
            self.agreements += float(each["agrees"].sum()) if self.is_logits else 0
            relative = (each["noise"] / each["signal"]).where(each["noise"] != 0, 0)
            self.errors.add(each.get("kl", relative), rows.sequences)

    def result(self, has_reference: bool) -> Comparison:
        figures: dict[str, Any] = {}
        if self.predictions:
            perplexities = (torch.tensor(self.losses, dtype=torch.float64) / self.predictions).exp()
            figures["perplexity"] = float(perplexities[0])
            figures["reference_perplexity"] = float(perplexities[1]) if has_reference else None
        if has_reference:
            figures["snr"] = decibels(torch.tensor([self.signal, self.noise], dtype=torch.float64))
            figures["cosine"] = self.cosines / self.rows
            figures["_bins"] = tuple(self.errors.histogram())
        if has_reference and self.is_logits:
            figures |= {"kl": self.errors.mean, "kl_standard_error": self.errors.standard_error}
            figures |= {"kl_p99": self.errors.quantile(0.99), "kl_max": self.errors.largest}
            figures["top1_agreement"] = self.agreements / self.rows
        return Comparison(self.rows, **figures)


def _measure(pieces: list[Tensor], targets: Tensor | None, is_logits: bool) -> dict[str, Tensor]:
    """Several numbers for each row. `pieces` are copies, which it may change."""
    found = {}
    logs = [piece.log_softmax(-1) for piece in pieces] if is_logits else []
    if targets is not None:
        picks = targets.clamp(min=0)[:, None].to(pieces[0].device)
        found = {f"loss{index}": -log.gather(1, picks)[:, 0] for index, log in enumerate(logs)}
    if len(pieces) == 1:
        return found
    got, exact = pieces
    if is_logits:
        found["agrees"] = got.argmax(-1) == exact.argmax(-1)
        terms = logs[1].exp() * (logs[1] - logs[0])
        found["kl"] = terms.masked_fill_(logs[1].isneginf(), 0).sum(-1).clamp_(min=0)
    masked = exact.isinf() & (exact == got)  # Both models rule these out.
    got, exact = got.masked_fill_(masked, 0), exact.masked_fill_(masked, 0)
    found |= {"signal": exact.norm(dim=-1), "noise": (got - exact).norm(dim=-1)}
    cosine = torch.linalg.vecdot(got, exact) / (got.norm(dim=-1) * found["signal"]).clamp(min=1e-30)
    return found | {"cosine": cosine.where(found["noise"] != 0, 1)}


def compare(model: Model, reference: Model | None, batches: Iterable[object]) -> Comparison:
    models = [model] if reference is None else [model, reference]
    sums = _Sums()
    with _evaluating(models):
        for batch in read_batches(batches, "Comparing"):
            _add_batch(models, batch, sums)
    if not sums.rows:
        raise ValueError("The batches hold nothing but padding.")
    if reference is None and not sums.predictions:
        raise ValueError("Without a reference there is only a perplexity, and this model has none.")
    return sums.result(reference is not None)


def _add_batch(models: list[Model], batch: Batch, sums: _Sums) -> None:
    """A function of its own, so that one batch's outputs are freed before the next ones exist."""
    host = uncompiled(models[0])
    # With labels, a decoder would widen all its logits for a loss that nobody reads.
    inputs = batch if _is_encoder_decoder(host) or not _generates(host) else _unlabelled(batch)
    outputs = [_run(model, inputs) for model in models]
    values = outputs[0].values
    if values.shape != outputs[-1].values.shape:
        raise ValueError(
            f"The model's output is {list(values.shape)}, and the reference's "
            f"{list(outputs[-1].values.shape)}. They must be two forms of one model."
        )
    predicts = _predicts_tokens(host, batch, outputs[0])
    sums.is_logits = outputs[0].is_logits or predicts
    rows = _rows_of(host, batch, values, predicts)
    width = math.prod(values.shape[1:]) if values.ndim > 3 else math.prod(values.shape[-1:])
    if len(rows.numbers) and (len(models) > 1 or predicts):
        sums.add([output.values.reshape(-1, width) for output in outputs], rows)
    else:
        sums.rows += len(rows.numbers)


@contextlib.contextmanager
def _evaluating(models: list[Model]) -> Iterator[None]:
    """The models themselves run, since compiling one may be what quantizes it."""
    modules = [x for model in models if isinstance(model, nn.Module) for x in model.modules()]
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def _run(model: Model, batch: Batch) -> Output:
    gpus = []
    if isinstance(model, nn.Module):
        batch = batch.without_cache(uncompiled(model))
        weight = next(model.parameters(), None)
        if weight is not None and not weight.is_meta:  # An offloaded model moves them itself.
            batch = Batch(*tree_map_only(Tensor, lambda x: x.to(weight.device), tuple(batch)))
            gpus = [weight.device] if weight.is_cuda else []
    with torch.random.fork_rng(gpus):  # Both models draw the same numbers.
        result = batch.run(model)
    output = main_output(result)
    if output is None:
        raise ValueError(f"The model returns a {type(result).__name__} with no tensor of floats.")
    return output


def _unlabelled(batch: Batch) -> Batch:
    return batch._replace(kwargs={key: x for key, x in batch.kwargs.items() if key != "labels"})


def _generates(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def _is_encoder_decoder(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def _token_ids(batch: Batch) -> Tensor | None:
    ids = batch.features.get("input_ids", next(iter(batch.args), None))
    return (
        ids if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point() else None
    )


def _predicts_tokens(model: Any, batch: Batch, output: Output) -> bool:
    """Whether it is a language model: by its own word, or by an output for each known token."""
    if hasattr(model, "can_generate") or not isinstance(model, nn.Module):
        return _generates(model) and output.is_logits and output.values.ndim == 3
    ids, shape = _token_ids(batch), output.values.shape
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    vocabularies = {x.num_embeddings for x in tables} - {x.embedding_dim for x in tables}
    return ids is not None and shape[:-1] == ids.shape and shape[-1] in vocabularies


def _rows_of(model: Any, batch: Batch, values: Tensor, predicts: bool) -> _Rows:
    """An output of up to three dimensions has a row for each token, and an image is one row."""
    shape = values.shape[:1] if values.ndim > 3 else values.shape[:-1]
    labels: Any = batch.features.get("labels")
    mask = batch.mask()
    has_labels = isinstance(labels, Tensor) and labels.shape == shape and predicts
    if _is_encoder_decoder(model):
        mask = batch.mask("decoder_attention_mask")
        mask = labels != _IGNORED if mask is None and has_labels else mask
    if mask is None or mask.shape != shape:
        mask = torch.ones(shape, dtype=torch.bool, device="cpu")
    mask, targets = mask.cpu(), labels if has_labels else None
    if predicts and not _is_encoder_decoder(model):
        tokens = _token_ids(batch) if targets is None else targets
        targets = None
        if tokens is not None and tokens.shape == shape:  # Each position predicts the next.
            following = tokens.cpu().long().where(mask, _IGNORED)[:, 1:]
            targets = F.pad(following, (0, 1), value=_IGNORED)
    numbers = mask.flatten().nonzero()[:, 0]
    sequences = numbers // max(math.prod(shape[1:]), 1)
    return _Rows(numbers, sequences, None if targets is None else targets.cpu().flatten()[numbers])
