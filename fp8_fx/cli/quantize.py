"""`fp8-fx quantize`: from a hub name or a folder to a folder that can be deployed."""

import argparse
import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fp8_fx.api import quantize_
from fp8_fx.checkpoint import files, hub
from fp8_fx.checkpoint.load import loading
from fp8_fx.checkpoint.save import replacing, saving, streaming, writing
from fp8_fx.cli import texts
from fp8_fx.cli.lines import as_lines
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.integrations.pretrained import planned
from fp8_fx.model.catalog import Catalog, Place, listed
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.model.recipe import Recipe
from fp8_fx.warning import warn

_MAX_WINDOWS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, choose = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("source", metavar="SOURCE", help="a name on the hub, or a folder")
    add("out", metavar="OUT", type=Path, help="the folder to write")
    choose("--scheme", metavar="NAME", help=f"one of {', '.join(SCHEMES)} (default: rowwise)")
    choose("--recipe", type=Path, metavar="FILE", help="a recipe as JSON")
    add("--calibration", type=Path, metavar="TEXT_FILE", help="typical text, for GPTQ")
    add("--max-shard-size", default="5GB", metavar="SIZE", help="default: %(default)s")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--subfolder", help="the model's folder inside SOURCE, such as a pipeline's transformer")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    with as_lines():
        print(_quantize(arguments))


def _quantize(arguments: argparse.Namespace) -> str:
    """Return the summary. All that the user typed is checked before any download."""
    out, limit = arguments.out.expanduser(), writing.parse_size(arguments.max_shard_size)
    if out.is_file() or out.suffix == ".safetensors":
        raise ValueError(f"OUT must be a folder, and {out} is a file.")
    _check_apart(Path(arguments.source, arguments.subfolder or "").expanduser(), out)
    recipe = _recipe(arguments)
    text = texts.read_text(arguments.calibration) if arguments.calibration else None
    options = {"revision": arguments.revision, "subfolder": arguments.subfolder}
    first_recipe = recipe if text is None else {"*": None}
    with planned(arguments.source, first_recipe, False, False, None, options) as plan:
        if replacing.Existing(out).is_unquantized():  # Before the work, in time for Ctrl-C.
            warn(f"fp8_fx replaces the unquantized model in {out} when it is done.")
        model = plan.catalog.modules[""]
        before = sum(part.entry.empty().nbytes for step in plan.steps for part in step.reader.parts)
        if carried := streaming.carried(plan):
            warn(f"fp8_fx copies these, which the model does not use: {listed(carried)}.")
        if text is None:
            streaming.convert(plan, out, limit, carried)
            settings = {place: step.setting for step in plan.steps for place in step.places}
            return _summary(plan.catalog, settings, before, out)
        Recipe(recipe).check(plan.catalog.names)
        batches = _batches(model, text)
        loading.run(plan)
        quantize_(model, recipe or {}, batches, method="gptq")
        companions = functools.partial(hub.copy_companions, model)
        saving.save(model, out, limit, add_companions=companions, carried=carried)
    catalog, tokens = Catalog({"": model}), sum(batch["input_ids"].numel() for batch in batches)
    settings = {place: getattr(weight, "setting", None) for place, weight in catalog.linears()}
    return f"Calibrated on {tokens:,} tokens.\n{_summary(catalog, settings, before, out)}"


def _check_apart(source: Path, out: Path) -> None:
    if not (source.is_dir() and out.is_dir()):
        return
    if source.samefile(out):
        raise ValueError("OUT is SOURCE, whose weights would be lost. Name another folder.")
    for file in filter(Path.is_file, sorted(source.iterdir())):
        target = file
        while target.is_symlink():  # Each link of a chain counts, not only its end.
            target = target.parent / target.readlink()
            if target.parent.samefile(out):
                raise ValueError(
                    f"{file} is a link into OUT, so SOURCE could be lost. Name another folder."
                )


def _recipe(arguments: argparse.Namespace) -> dict[str, Any] | None:
    recipe = None if arguments.scheme is None else {"*": arguments.scheme}
    if file := arguments.recipe:
        if not file.exists():
            raise FileNotFoundError(f"The recipe {file} does not exist.")
        recipe = files.read_json(file)
    try:
        Recipe(recipe)
    except TypeError as error:
        raise ValueError(error) from None
    return recipe


def _batches(model: Any, text: str) -> list[dict[str, torch.Tensor]]:
    if not is_pretrained(model) or model.main_input_name != "input_ids":
        raise ValueError(
            f"A {type(model).__name__} takes no text. Calibrate it with fp8_fx.quantize_."
        )
    keys = ["input_ids", *(["decoder_input_ids"] if model.config.is_encoder_decoder else [])]
    windows = texts.windows(model, texts.tokenizer_of(model), text)
    return [dict.fromkeys(keys, tokens) for tokens in windows[:_MAX_WINDOWS]]


def _summary(
    catalog: Catalog, settings: Mapping[Place, Setting | None], before: int, out: Path
) -> str:
    layers, weights, left = Counter[str](), Counter[str](), []
    for place, weight in catalog.matrices():
        setting = settings.get(place)
        scheme = setting.scheme if setting else "unquantized"
        layers[scheme] += 1
        weights[scheme] += weight.numel()
        if setting is None:
            left.append(place.layer)
    lines = []
    for scheme, count in weights.most_common():
        share = f"{count / weights.total():.1%} of the matrices' weights"
        which = f" ({listed(left)})" if scheme == "unquantized" else ""
        lines.append(f"{scheme}: {_counted(layers[scheme], 'layer')}, {share}{which}")
    shards = [file for file in replacing.weight_files(out) if file.suffix == ".safetensors"]
    after = sum(shard.stat().st_size for shard in shards)
    sizes = f"{after / 1e6:,.1f} MB in {_counted(len(shards), 'file')}"
    return "\n".join([*lines, f"Wrote {out}: {sizes}, from {before / 1e6:,.1f} MB."])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
