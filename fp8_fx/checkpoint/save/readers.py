"""What transformers and vLLM cannot read rightly, and the marks that make them refuse it.

tests/readers runs both on our files. Neither has a key for "do not load this", so each mark is a
value that the reader rejects, and then shows in its error.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fp8_fx.checkpoint.quant_config import BAR_GROUP, ONLY_OURS, Encoding
from fp8_fx.formats.format import E4M3
from fp8_fx.model.catalog import listed
from fp8_fx.model.siblings import fused_groups
from fp8_fx.warning import warn

TRANSFORMERS, VLLM, ALL = "transformers", "vLLM", "all"
_BERT_QUERY = re.compile(r"(?:\w+\.)?(encoder\.layer\.\d+)\.attention\.self\.query")


class Objection(NamedTuple):
    reader: str
    fault: str  # completes "because it would"


class StoredMatrix(NamedTuple):
    """What a reader finds for one linear, or for one projection of one expert."""

    encoding: Encoding | None  # None if it is not quantized
    layer: str = ""  # the model's name for it
    outputs: int = 0
    is_stack: bool = False
    tensor_scales: tuple[float, ...] = ()  # the distinct ones, if it is meant to have one
    input_scales: tuple[float, ...] = ()
    experts: str | None = None  # the path of the module of experts that it is a part of


Objections = dict[Objection, list[str]]  # with the layers that each is about
DROPPED_BIASES = Objection(ALL, "drop these biases")
NO_LINEAR = Objection(ALL, "drop the scales of these, which are no nn.Linear")
TIED = Objection(ALL, "use the embedding in place of these")


def objections_to(matrices: Mapping[str, StoredMatrix]) -> Objections:
    """`matrices` go by their layers' names in the checkpoint."""
    found: Objections = defaultdict(list)
    for matrix in matrices.values():
        for objection in _to_one(matrix):
            found[objection].append(matrix.layer)
    for group in fused_groups(matrices):
        for objection in _to_siblings([matrices[name] for name in group]):
            found[objection] += group
    for objection, layer in _to_experts([x for x in matrices.values() if x.experts is not None]):
        found[objection].append(layer)
    return found


def _to_one(matrix: StoredMatrix) -> Iterator[Objection]:
    encoding = matrix.encoding
    if encoding is None:
        return
    format, has_inputs = encoding.format, encoding.setting.input_format is not None
    if format.rotates:
        yield Objection(ALL, "not rotate the inputs of these, whose recipe needs 'rotate': False")
    if len(matrix.tensor_scales) > 1 and not matrix.is_stack:
        yield Objection(ALL, "expect one global scale in each of these")
    if format.block_rows > 1 and encoding.block_shape[0] == 1:
        yield Objection(VLLM, "fail on these, which were joined inside a block")
    if format.code.is_integer and not has_inputs and not encoding.packed:
        yield Objection(VLLM, "fail on these, whose rows do not fill whole 32-bit words")
    if matrix.experts is None:
        return
    if format.has_global_scale:
        yield Objection(TRANSFORMERS, "drop the global scales of these NVFP4 experts")
    elif not (_is_plain_fp8(encoding) or _is_packed(encoding)):
        yield Objection(TRANSFORMERS, "fail on these experts")
    if format.code == E4M3 and not format.is_microscaled:
        is_dynamic = encoding.setting.has_tensor_scale and not encoding.input_scale
        if is_dynamic or not has_inputs:
            yield Objection(VLLM, "find no kernel for these experts")


def _to_siblings(siblings: list[StoredMatrix]) -> Iterator[Objection]:
    encodings = {matrix.encoding for matrix in siblings}
    scales = {(matrix.tensor_scales, matrix.input_scales) for matrix in siblings}
    if len(encodings - {None}) > 1:
        yield Objection(ALL, "give these siblings one scheme, if they fuse them as vLLM does")
    elif len(encodings) > 1:
        yield Objection(VLLM, "fail to fuse these siblings, of which only some are quantized")
    elif len(scales) > 1:
        yield Objection(ALL, "give these siblings one scale, if they fuse them as vLLM does")
    elif any(x.encoding and x.outputs % x.encoding.block_shape[0] for x in siblings[:-1]):
        yield Objection(VLLM, "fail to fuse these siblings, which end inside a block")


def _to_experts(matrices: list[StoredMatrix]) -> Iterator[tuple[Objection, str]]:
    by_module = defaultdict(set)
    for matrix in matrices:
        by_module[matrix.experts].add(matrix.encoding)
    encodings = {matrix.encoding for matrix in matrices if matrix.encoding}
    is_mixed = len({x.format for x in encodings}) > 1 and not all(map(_is_plain_fp8, encodings))
    for matrix in matrices:
        if len(by_module[matrix.experts]) > 1:
            yield Objection(VLLM, "fail on experts whose projections differ"), matrix.layer
        if is_mixed and matrix.encoding:
            yield Objection(TRANSFORMERS, "give all these experts one scheme"), matrix.layer


def _is_plain_fp8(encoding: Encoding) -> bool:
    return encoding.format.code == E4M3 and not encoding.block_scales


def _is_packed(encoding: Encoding) -> bool:
    return encoding.format.code.packing > 1 or encoding.packed is not None


def target_for_vllms_bert(layers: Sequence[str]) -> list[str]:
    """vLLM looks for BERT's fused query, key and value as `attention.output.qkv_proj`."""
    matches = filter(None, map(_BERT_QUERY.fullmatch, layers))
    blocks = "|".join(dict.fromkeys(re.escape(match[1]) for match in matches))
    # It matches the query too, or transformers would warn that it matches nothing.
    target = rf"re:(\w+\.)?({blocks})\.attention\.(self\.query|output\.qkv_proj)$"
    return [target] if blocks else []


def barred(quantization: dict[str, Any], objections: Objections) -> dict[str, Any]:
    """The config for config.json. Ours in the weights' header stays without marks."""
    readers = {objection.reader for objection in objections}
    marked = dict(quantization)
    if ALL in readers:  # Whoever reads the format must read this. vLLM stops at the first fault.
        bar = {"targets": ["Linear"], "weights": {"type": ONLY_OURS}}
        marked["config_groups"] = {BAR_GROUP: bar, **quantization["config_groups"]}
    if readers & {ALL, TRANSFORMERS}:
        marked["quantization_status"] = ONLY_OURS
    if VLLM in readers:
        marked["transform_config"] = {"config_groups": ONLY_OURS}
    return marked


def warn_of(objections: Objections) -> None:
    for (reader, fault), layers in objections.items():
        start = f"fp8_fx tells {reader} to refuse this checkpoint, because it"
        if reader == ALL:
            start = "Readers other than fp8_fx are told to refuse this checkpoint, because they"
        warn(f"{start} would {fault}: {listed(layers)}.")
