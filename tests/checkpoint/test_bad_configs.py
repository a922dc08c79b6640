"""Configs that are wrong or past a limit get a ValueError that names the key."""

import json
import re

import pytest

import fp8_fx
from fp8_fx.checkpoint import files
from tests.checkpoint.helpers import SAMPLES, bits, copied, edited

COMPRESSED = "ct_fp8_dynamic"


def targets(*patterns):
    def edit(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"] = list(patterns)

    return edit


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (targets("re:(.*.*)*x$"), "'targets'"),
        (targets("re:*proj"), "'re:*proj' in 'targets'"),
        (targets(None), "'targets'"),
        (lambda x: x.update(num_hidden_layers=10**6), "'num_hidden_layers' is 1000000"),
        (lambda x: x.update(vocab_size=10**9), "embed_tokens.weight' is [1000000000,"),
        (lambda x: x.update(extra=nested(600)), "'extra' in"),
        (lambda x: x.update(quantization_config="fp8"), "'quantization_config'"),
        (lambda x: x.update(hidden_size="wide"), "hidden_size"),
    ],
)
def test_a_bad_config(edit, named, tmp_path):
    folder = edited(COMPRESSED, tmp_path, lambda _, config: edit(config))
    with pytest.raises(ValueError, match=re.escape(named)):
        fp8_fx.from_pretrained(folder)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (lambda: '{"a":' * 10**5 + "1" + "}" * 10**5, "32 levels"),
        (lambda: " " * files.MAX_JSON_BYTES + "{}", "64 MiB"),
    ],
)
def test_a_config_past_a_limit(text, limit, tmp_path):
    (tmp_path / "config.json").write_text(text())
    with pytest.raises(ValueError, match=f"config.json.* limit of {limit}"):
        fp8_fx.from_pretrained(tmp_path, dummy=True)


@pytest.mark.parametrize(
    "listed", [["a.safetensors"], {"w": None}, {"w": "../a.safetensors"}, None]
)
def test_a_bad_weight_map(listed, tmp_path):
    folder = copied(COMPRESSED, tmp_path / "copy")
    (folder / files.WEIGHTS).unlink()
    (folder / files.INDEX).write_text(json.dumps({"weight_map": listed}))
    with pytest.raises(ValueError, match="'weight_map'"):
        fp8_fx.from_pretrained(folder)


def test_letter_case_does_not_matter(tmp_path):
    other_case = {"quant_method": "ModelOpt", "quant_algo": "fp8"}
    folder = edited("modelopt_fp8", tmp_path, lambda _, x: x.update(quantization_config=other_case))
    assert bits(fp8_fx.from_pretrained(folder)) == bits(
        fp8_fx.from_pretrained(SAMPLES / "modelopt_fp8")
    )
