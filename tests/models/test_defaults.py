"""What stays unquantized unless a key names it, in the models of real libraries."""

import io

import diffusers
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import fp8_fx
from fp8_fx.model.catalog import Catalog
from tests.checkpoint.helpers import bits, settings
from tests.helpers import Layer, schemes
from tests.models import tiny


def of_transformers(class_name, **config):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**config))


def detector(class_name):
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    return of_transformers(class_name, backbone_config=backbone, num_labels=91, decoder_layers=1)


def meta_style():
    blocks = nn.ModuleList([nn.ModuleDict({"wq": nn.Linear(64, 64), "w1": nn.Linear(64, 100)})])
    parts = {
        "tok_embeddings": nn.Embedding(100, 64),
        "layers": blocks,
        "output": nn.Linear(64, 100),
    }
    return Layer(None, **parts)


def three(*heads):
    return [f"{head}.layers.{index}" for head in heads for index in range(3)]


FLUX = [
    *(f"time_text_embed.{x}_embedder.linear_{n}" for x in ("timestep", "text") for n in (1, 2)),
    *("context_embedder", "x_embedder", "norm_out.linear", "proj_out"),
]
SPARED = {
    "timm-vit": (lambda: timm.create_model("vit_tiny_patch16_224", depth=1), ["head"]),
    "timm-resnet": (lambda: timm.create_model("resnet18"), ["fc"]),
    "timm-convnext": (lambda: timm.create_model("convnext_atto"), ["head.fc"]),
    "timm-deit": (
        lambda: timm.create_model("deit_tiny_distilled_patch16_224"),
        ["head", "head_dist"],
    ),
    "timm-features": (lambda: timm.create_model("vit_tiny_patch16_224", num_classes=0), []),
    "resnet": (torchvision.models.resnet18, ["fc"]),
    "vgg": (torchvision.models.vgg11, ["classifier.6"]),
    "vit": (torchvision.models.vit_b_32, ["heads.head"]),
    "rcnn": (
        lambda: torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None),
        ["roi_heads.box_predictor.cls_score", "roi_heads.box_predictor.bbox_pred"],
    ),
    "meta": (meta_style, ["output"]),
    "detr": (
        lambda: detector("DetrForObjectDetection"),
        ["class_labels_classifier", *three("bbox_predictor")],
    ),
    "yolos": (
        lambda: of_transformers("YolosForObjectDetection", num_hidden_layers=1, num_labels=91),
        three("class_labels_classifier", "bbox_predictor"),
    ),
    "fsmt": (
        lambda: of_transformers("FSMTForConditionalGeneration", tgt_vocab_size=999),
        ["model.decoder.output_projection"],
    ),
    "perceiver": (
        lambda: of_transformers("PerceiverForSequenceClassification", num_labels=7),
        ["perceiver.decoder.decoder.final_layer"],
    ),
    "t5": (
        lambda: of_transformers("T5EncoderModel", num_layers=1),
        ["encoder.block.0.layer.1.DenseReluDense.wo"],
    ),
    "flux": (tiny.flux, FLUX),
    "unet": (
        lambda: diffusers.UNet2DConditionModel(use_linear_projection=True),
        ["time_embedding.linear_1", "time_embedding.linear_2"],
    ),
}


def spared_in(model, recipe=None):
    catalog = Catalog({"": fp8_fx.configure(model, recipe)})
    decisions = {
        place.layer: catalog.decide(weight, catalog.users(weight))
        for place, weight in catalog.linears()
    }
    assert all(each.setting or each.reason.why for each in decisions.values())
    return {name for name, each in decisions.items() if not each.setting}


@pytest.mark.parametrize("name", SPARED)
def test_these_are_spared_until_a_key_names_them(name):
    build, expected = SPARED[name]
    with torch.device("meta"):
        model = build()
    assert spared_in(model) == spared_in(model, "int8") == set(expected)
    assert not spared_in(model, dict.fromkeys(expected, "rowwise"))


def test_a_key_for_a_whole_embedder_or_head_selects_it():
    assert spared_in(tiny.flux(), {"time_text_embed": "int8"}) == set(FLUX[4:])


def test_a_detector_with_heads_inside_its_decoder():
    with torch.device("meta"):
        spared = spared_in(detector("RTDetrForObjectDetection"))
    heads = ["decoder.class_embed.0", "enc_score_head", *three("decoder.bbox_embed.0")]
    assert {f"model.{name}" for name in heads} <= spared
    assert not any(".layers.0.self_attn" in name for name in spared)


@torch.no_grad()
def test_a_block_that_is_compiled_alone_follows_its_model():
    model = of_transformers("T5EncoderModel", num_layers=1, d_model=32, d_ff=32, vocab_size=100)
    fp8_fx.configure(model.eval()).encoder.block[0].layer[1].compile(backend="fp8_fx")
    model(tiny.tokens())
    found = schemes(model)
    assert [found[f"encoder.block.0.layer.1.DenseReluDense.{x}"] for x in ("wi", "wo")] == [
        "rowwise",
        None,
    ]


def test_what_an_older_release_quantized_loads_whole(tmp_path):
    """Its defaults were those of this recipe."""

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 32), nn.Linear(32, 100, False))

    older = fp8_fx.quantize_(build(), {"*": "tensorwise", "2": "tensorwise"}, [tiny.tokens()])
    fp8_fx.configure(older, "tensorwise")
    today = fp8_fx.quantize_(build(), "tensorwise")
    assert len(settings(older)) == 2 and len(settings(today)) == 1
    today.load_state_dict(older.state_dict())
    fp8_fx.save(older, tmp_path)
    torch.save(older, pickled := io.BytesIO())
    unpickled = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    for model in (today, fp8_fx.load(build(), tmp_path), fp8_fx.quantize_(unpickled, "tensorwise")):
        assert bits(model) == bits(older)
