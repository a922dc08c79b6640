"""sentence-transformers: a SentenceTransformer, a CrossEncoder or a SparseEncoder."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fp8_fx.accuracy.batches import Batch
from fp8_fx.checkpoint import files
from fp8_fx.checkpoint.load import loading
from fp8_fx.checkpoint.quant_config import ONLY_OURS
from fp8_fx.checkpoint.save import saving
from fp8_fx.compat.dynamo import uncompiled
from fp8_fx.compat.tensors import tree_map_only
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.warning import warn
from fp8_fx.weights.tensor import FP8Weight

_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
_BATCH_SIZE = 32


def _is_model(model: object) -> bool:
    host = sys.modules.get("sentence_transformers")
    classes = tuple(getattr(host, name) for name in _CLASSES if hasattr(host, name))
    return isinstance(model, classes) and isinstance(model, nn.Sequential)


def backbone_of(model: Any) -> nn.Module | None:
    """The transformers model whose files such a model keeps at the top of its folder."""
    return next(filter(is_pretrained, model[0].children()), None) if _is_model(model) else None


def as_batches(model: Any, given: Iterable[object]) -> Iterable[object]:
    """Tokenize plain sentences, or a CrossEncoder's pairs. Any other batch stays as it is."""
    model = uncompiled(model)
    return _tokenized(model, given) if _is_model(model) and not isinstance(given, str) else given


def _tokenized(model: Any, given: Iterable[object]) -> Iterator[object]:
    def is_text(item: object) -> bool:
        parts = item if isinstance(item, list | tuple) and item else [item]
        return all(isinstance(part, str) for part in parts)

    takes_pairs = hasattr(model, "predict")
    for are_texts, run in itertools.groupby(given, is_text):
        items: Iterator[Any] = run
        if not are_texts:
            yield from items
            continue
        if not takes_pairs:  # A list of sentences is then no single input.
            items = (text for x in run for text in ([x] if isinstance(x, str) else x))  # type: ignore[attr-defined]
        while texts := list(itertools.islice(items, _BATCH_SIZE)):
            features = dict(model.preprocess(texts))
            yield Batch((tree_map_only(Tensor, lambda x: x.to(model.device), features),), {})


def save(
    model: Any, folder: Path, max_shard_size: int | str | None, *args: Any, **options: Any
) -> None:
    """`args` and `options` are those of the model's own `save`."""
    backbone = backbone_of(model)
    assert backbone is not None

    def add_the_rest(scratch: Path) -> None:
        with _all_but(backbone, model):
            type(model).save(model, str(scratch), *args, **options)
        config = files.read_json(scratch / files.CONFIG)
        if quantization := config.get("quantization_config"):
            _decode_while_loading(quantization)
            files.write_json(scratch / files.CONFIG, config)

    saving.save(backbone, folder, max_shard_size, add_companions=add_the_rest)


def _decode_while_loading(quantization: dict[str, Any]) -> None:
    """Otherwise transformers decodes the weights in a hook that sentence-transformers bypasses."""
    quantization["dequantize"] = True
    is_barred = quantization["quantization_status"] == ONLY_OURS
    kinds = {str(group["weights"]) for group in quantization["config_groups"].values()}
    if len(kinds) > 1 and not is_barred:
        quantization["quantization_status"] = ONLY_OURS
        warn(
            "fp8_fx tells sentence-transformers to refuse this checkpoint, because it would decode "
            "all weights in one scheme. Read it with fp8_fx.load(model, folder)."
        )


def load(model: Any, backbone: nn.Module, folder: Path) -> None:
    with files.open_checkpoint(folder) as (entries, _):
        is_flat = not entries.keys().isdisjoint(model.state_dict())
    if is_flat:  # All modules are in one checkpoint, as any other model's are.
        loading.load(model, folder)
        return
    loading.load(backbone, folder)
    for index, module in enumerate(model):
        if index and module.state_dict():
            loading.load(module, folder / f"{index}_{type(module).__name__}")


@contextlib.contextmanager
def _all_but(backbone: Any, model: nn.Module) -> Iterator[None]:
    """Make `model.save` skip the backbone, and write the other weights as plain values.

    sentence-transformers reads its own small modules itself, and knows no scales.
    """
    converted = [
        (module, name, weight)
        for module in set(model.modules()) - set(backbone.modules())
        for name, weight in module.named_parameters(recurse=False)
        if isinstance(weight, FP8Weight)
    ]
    own = vars(backbone).get("save_pretrained")
    try:
        backbone.save_pretrained = lambda *args, **kwargs: None
        for module, name, weight in converted:
            values = weight.quantized.dequantize().to(weight.dtype)
            setattr(module, name, nn.Parameter(values, False))
        yield
    finally:
        del backbone.save_pretrained
        if own:
            vars(backbone)["save_pretrained"] = own
        for module, name, weight in converted:
            setattr(module, name, weight)
