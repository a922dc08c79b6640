import json

import pytest
import torch
import transformers
from compressed_tensors.quantization import disable_quantization

import fp8_fx
from tests.checkpoint.helpers import bits
from tests.readers import cases
from tests.readers.cases import CASES, SAMPLE, TOKENS, Case, error_of


@torch.no_grad()
def run(model_class, folder):
    model = model_class.from_pretrained(folder)
    if hasattr(model, "hf_quantizer"):
        model.hf_quantizer.compressor.decompress_model(model)
    model.apply(disable_quantization)
    for weight in model.parameters():  # It decodes microscaled weights to bf16 in any model.
        if weight.dtype == torch.bfloat16:
            weight.data = weight.data.float()
    return model, model(TOKENS)[0]


def decodes_to_bf16(weight):
    format, is_oldest = weight.setting.weight_format, transformers.__version__.startswith("5.17")
    return format.has_global_scale or (is_oldest and weight.ndim == 3 and format.code.is_float8)


def input_scales(model):
    named = [(name, x.item()) for name, x in model.named_parameters() if x.numel() == 1]
    direct = [scale for name, scale in named if name.endswith("input_scale")]
    return direct + [1 / scale for name, scale in named if name.endswith("input_global_scale")]


@pytest.mark.quick_cases(SAMPLE)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_gets_our_numbers_or_refuses(case, tmp_path):
    saved = cases.save(case, folder := tmp_path / "out", decodes_to_bf16)
    model_class = getattr(transformers, cases.MODELS[case.model][0])
    cases.assert_warned(case, saved, "transformers")
    if "transformers" in case.refused_by:
        with pytest.raises(ValueError, match=r"needs fp8_fx\.from_pretrained"):
            model_class.from_pretrained(folder)
        if case.refused_by == cases.TRANSFORMERS:
            cases.assert_bar_is_needed(saved, folder, lambda _: run(model_class, folder)[1])
        return
    model, output = run(model_class, folder)
    cases.assert_reads_rightly(case, saved, output, input_scales(model))
    # The same checkpoint without its head, or with one.
    other_class = transformers.AutoModel
    if case.model == "bert":
        other_class = transformers.AutoModelForSequenceClassification
    other, _ = run(other_class, folder)
    assert error_of(other.base_model(TOKENS)[0].detach(), saved.hidden) < 1e-4


@pytest.mark.parametrize("scheme", ["nvfp4", "tensorwise"])
def test_every_way_to_quantize_gives_the_same_bits(scheme, tmp_path):
    found = []
    for how in ("convert", "config", "command", "shards"):
        (tmp_path / how).mkdir()
        cases.save(Case("llama", "", scheme, how), tmp_path / how / "out")
        found.append(bits(fp8_fx.from_pretrained(tmp_path / how / "out")))
    found.append(bits(fp8_fx.from_pretrained(tmp_path / "convert/source", scheme)))
    found.append(bits(fp8_fx.quantize_(cases.build("llama"), scheme)))
    assert all(each == found[0] for each in found)


def test_it_ignores_a_rotation_of_the_inputs(tmp_path):
    """Which is why rotated int8 cannot be written as a `transform_config`."""
    saved = cases.save(Case("llama", "", {"*": cases.PLAIN_INT8}), folder := tmp_path / "out")
    config = json.loads((folder / "config.json").read_text())
    online = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}
    config["quantization_config"]["transform_config"] = {"config_groups": {"rotation": online}}
    (folder / "config.json").write_text(json.dumps(config))
    assert error_of(run(transformers.LlamaForCausalLM, folder)[1], saved.output) < 1e-4
