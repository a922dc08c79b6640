"""The three ways in which ComfyUI's files mark quantized layers: not at all, by file, by layer."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fp8_fx.checkpoint.files import Entry, parse_json
from fp8_fx.checkpoint.json_fields import Json, choice, typed
from fp8_fx.checkpoint.quant_config import Encoding
from fp8_fx.checkpoint.scaled_entry import ScaledEntry
from fp8_fx.formats.format import ceil_div
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import join

PREFIX = "model.diffusion_model."
_METADATA, _LAYER_MARK, _FILE_MARK = "_quantization_metadata", "comfy_quant", "scaled_fp8"
_FP8 = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
_SCALE = ("weight_scale",)
# Each `scale` is read as one for each row, so that rows can be split and joined freely.
_BY_ROW = Encoding(Setting("rowwise"), _SCALE, per_row=True)
_FORMATS = {
    **dict.fromkeys(_FP8, _BY_ROW),
    "int8_tensorwise": replace(_BY_ROW, setting=Setting("int8", rotate=False)),
    "mxfp8": Encoding(Setting("mxfp8"), block_scales=_SCALE, block_shape=(1, 32)),
    "nvfp4": Encoding(Setting("nvfp4"), ("weight_scale_2",), _SCALE, per_row=True),
}
_OLD_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}


def is_marked(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bool:
    leaves = {name.rpartition(".")[2] for name in entries}
    return _METADATA in metadata or bool(leaves & {_LAYER_MARK, _FILE_MARK})


def read(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> dict[str, ScaledEntry]:
    """Each tensor of the model, with its scales. Those that are no matrix are dequantized."""
    header = parse_json(metadata.get(_METADATA, "{}"), f"The header's {_METADATA!r}")
    marks = {
        layer.removeprefix(PREFIX): mark
        for layer, mark in typed(header, "layers", dict, of=dict).items()
    }
    file_mark = entries.get(_FILE_MARK) or entries.get(PREFIX + _FILE_MARK)
    layers: dict[str, dict[str, Entry]] = {}
    for name, entry in entries.items():
        layer, _, leaf = name.rpartition(".")
        if entry is not file_mark:
            layers.setdefault(layer, {})[leaf] = entry
    tensors = {}
    for layer, leaves in layers.items():
        mark, weight = marks.get(layer.removeprefix(PREFIX)), leaves.get("weight")
        if text := leaves.pop(_LAYER_MARK, None):
            mark = parse_json(text.read().view(torch.uint8).numpy().tobytes(), repr(text.name))
        if weight and file_mark and "scale_weight" in leaves and mark is None:
            mark = _from_file_mark(file_mark, leaves)
        if weight and mark is not None:
            tensors[weight.name] = _marked(layer, leaves, mark)
        for leaf, entry in leaves.items():
            if weight and leaf not in ("weight", "bias") and weight.dtype.itemsize == 1:
                raise ValueError(f"{entry} modifies {weight}, and the file does not say how.")
            tensors[entry.name] = _cast(entry)
    return tensors


def _from_file_mark(file_mark: Entry, leaves: dict[str, Entry]) -> Json:
    """Bring a layer of the older style to the current one."""
    for old, new in _OLD_NAMES.items():
        if old in leaves and new not in leaves:
            leaves[new] = leaves.pop(old)
    if "input_scale" in leaves and bool((leaves["input_scale"].read().float() == 1).all()):
        del leaves["input_scale"]
    is_e5m2 = leaves["weight"].dtype == torch.float8_e5m2
    return {
        "format": "float8_e5m2" if is_e5m2 else "float8_e4m3fn",
        "full_precision_matrix_mult": file_mark.empty().numel() == 2,
    }


def _cast(entry: Entry) -> ScaledEntry:
    """A tensor with no scale. Such a file says nothing of inputs, so they stay unquantized."""
    is_matrix = len(entry.shape) == 2 and entry.name.endswith("weight")
    if entry.dtype == torch.float8_e4m3fn and is_matrix:
        return ScaledEntry(entry, Encoding(Setting("weight_only")))
    return ScaledEntry(entry.then(Tensor.float) if entry.dtype in _FP8.values() else entry)


def _marked(layer: str, leaves: dict[str, Entry], mark: Json) -> ScaledEntry:
    """Take the weight and its scales out of `leaves`."""
    name = choice(mark, "format", _FORMATS)
    encoding, codes = _FORMATS[name], leaves.pop("weight")
    dtype = _FP8.get(name, encoding.format.code.dtype)
    if not codes.shape or codes.dtype not in (dtype, torch.uint8):
        raise ValueError(f"{codes} must hold codes of {dtype} for {name!r}.")
    stored = ScaledEntry(codes.then(lambda x: x.view(dtype)), encoding)
    for kind in ("scale", "block_scales"):
        for leaf in getattr(encoding, kind):
            if leaf not in leaves:
                raise ValueError(f"The file lacks {join(layer, leaf)!r}, a scale of {codes}.")
            reading = _by_row if kind == "scale" else _unswizzled
            stored.scales[kind] = reading(leaves.pop(leaf), stored)
    input_scale, setting = leaves.pop("input_scale", None), encoding.setting
    for leaf in leaves.keys() - {"bias"}:
        raise ValueError(f"{leaves[leaf]} modifies {codes} in a way that fp8_fx cannot run.")
    if mark.get("convrot") or typed(mark, "params", dict).get("convrot"):
        setting = _rotated(stored, {**typed(mark, "params", dict), **mark})
    if name == "nvfp4":  # The even element is in the high half of a byte.
        stored.entry = stored.entry.then(lambda x: (x << 4) | (x >> 4))
    elif name in _FP8 and (name == "float8_e5m2" or len(codes.shape) != 2):
        return ScaledEntry(_dequantized(stored))
    if mark.get("full_precision_matrix_mult"):
        setting = setting.weight_only()
    elif input_scale and (name in _FP8 or setting.has_tensor_scale):
        setting = Setting("tensorwise") if name in _FP8 else setting
        encoding = replace(encoding, input_scale=("input_scale",))
        stored.scales["input_scale"] = input_scale
    return replace(stored, encoding=replace(encoding, setting=setting))


def _rotated(stored: ScaledEntry, mark: Json) -> Setting:
    setting = Setting("int8")
    if stored.entry.dtype != torch.int8:
        raise ValueError(f"{stored.entry} has 'convrot', which fp8_fx reads only for INT8.")
    choice(mark, "convrot_groupsize", [setting.weight_format.rotation(stored.shape[-1])], 256)
    return setting


def _by_row(scale: Entry, weight: ScaledEntry) -> Entry:
    rows = weight.shape[0]
    if scale.empty().numel() not in (1, rows):
        raise ValueError(f"The scale {scale} must have one value, or one for each of {rows} rows.")
    return scale.then(lambda x: x.reshape(-1, 1).expand(rows, 1))


def _unswizzled(scales: Entry, weight: ScaledEntry) -> Entry:
    """cuBLAS wants tiles of 128 rows by 4 blocks, in which rows 32 apart are neighbours."""
    assert weight.encoding and weight.encoding.format.block_scale
    rows, blocks = weight.shape[0], ceil_div(weight.shape[-1], weight.encoding.block_shape[1])
    down, across = ceil_div(rows, 128), ceil_div(blocks, 4)
    if scales.empty().numel() != down * across * 512 or scales.dtype.itemsize != 1:
        raise ValueError(f"The scale {scales} must be {[down * 128, across * 4]} bytes.")
    dtype = weight.encoding.format.block_scale.dtype

    def unswizzle(stored: Tensor) -> Tensor:
        tiles = stored.view(torch.uint8).reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
        return tiles.reshape(down * 128, across * 4)[:rows, :blocks].view(dtype)

    return scales.then(unswizzle)


def _dequantized(stored: ScaledEntry) -> Entry:
    def scaled(scale: Entry, codes: Tensor) -> Tensor:
        factors = scale.empty() if codes.is_meta else scale.read()
        return codes.float() * factors.float().view(-1, *[1] * (codes.ndim - 1))

    return stored.entry.then(functools.partial(scaled, stored.scales["scale"]))
