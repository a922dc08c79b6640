"""The report says what ran, of the whole model, and its remedies work."""

import contextlib
import copy
import warnings

import accelerate
import diffusers
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._higher_order_ops.wrap import wrap
from torch.utils.checkpoint import checkpoint

import fp8_fx
from tests.helpers import Layer, assert_matches, compiled, launch_count, mlp, simulate
from tests.models import tiny

X = torch.linspace(-2, 3, 48).sin().view(3, 16)


def share(model):
    return fp8_fx.report(model).to_dict()["totals"]["weight_share"]


@contextlib.contextmanager
def our_warnings():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if str(each.message).startswith("fp8_fx")]


def test_a_converted_model_that_runs_eagerly():
    model = fp8_fx.quantize_(mlp(16, 16, 48), {"0": None})
    assert fp8_fx.report(model).layers["1"].kernel is None and "has not run" in str(
        fp8_fx.report(model)
    )
    model(X)
    report = fp8_fx.report(model)
    assert str(report).startswith("Matrix weights quantized: 75%.")
    assert report.layers["1"].kernel == "cpu"
    assert report.to_dict()["totals"]["flop_share"] == 0.75


def test_a_layer_does_not_borrow_the_kernel_of_another_model():
    compiled(mlp(16, 8))(X)
    idle = fp8_fx.quantize_(mlp(16, 8), {"*": "weight_only"})
    assert fp8_fx.report(idle).layers["0"].kernel is None


def test_convolutions_count_and_tables_do_not():
    parts = {"conv": nn.Conv1d(16, 48, 1), "fc": nn.Linear(16, 16), "table": nn.Embedding(99, 16)}
    model = Layer(lambda m, x: m.conv(m.fc(x).T), pos_embed=torch.randn(9, 16), **parts)
    fast = compiled(model)
    fast(X)
    layers = fp8_fx.report(fast).layers
    assert share(fast) == 0.25 and list(layers) == ["conv", "fc"]
    assert layers["conv"].reason == "it is a convolution"


def test_a_shared_weight_counts_once():
    model = Layer(None, a=(shared := nn.Linear(16, 16)), b=shared, c=nn.Linear(16, 16))
    assert share(fp8_fx.quantize_(model, {"c": None})) == 0.5


def test_a_converted_weight_that_is_only_dequantized_is_not_in_fp8():
    model = fp8_fx.quantize_(Layer(lambda m, x: m.fc.weight[:, :8] @ x.T[:8], fc=nn.Linear(16, 8)))
    model(X)
    assert share(model) == 0 and "dequantized" in fp8_fx.report(model).layers["fc"].reason


@torch.no_grad()
def test_a_converted_weight_in_a_subgraph_still_runs_in_fp8():
    model = Layer(lambda m, x: checkpoint(m.fc, x, use_reentrant=False), fc=nn.Linear(16, 8))
    expected = simulate(model, X)
    fast = compiled(fp8_fx.quantize_(model), runs_fp8=False)
    assert_matches(fast(X), expected)
    assert share(fast) == 1


@pytest.mark.parametrize("converted", [False, True])
@torch.no_grad()
def test_the_recompile_limit(converted):
    def build():
        model = Layer(lambda m, x, text: m.fc(x) * len(text), fc=nn.Linear(16, 8))
        return compiled(fp8_fx.quantize_(model) if converted else model, runs_fp8=False)

    fast, later, ran = build(), build(), []
    with our_warnings() as said, torch._dynamo.config.patch(recompile_limit=2):
        for text in ("a", "bb", "ccc", "dddd"):
            before = launch_count()
            fast(X, text)
            ran.append(launch_count() > before)
    assert ran == [True, True, converted, converted]
    assert len(said) == (not converted) and all("recompile limit" in each for each in said)
    with our_warnings():
        later(X, "a")
    for report in map(fp8_fx.report, (fast, later)):
        for text in (str(report), report._repr_html_()):
            assert ("not in every call" in text) == ("recompile limit" in text) == (not converted)


def test_another_backends_recompile_limit_is_not_ours():
    fast = torch.compile(
        Layer(lambda m, x, n: m.fc(x) * len(n), fc=nn.Linear(16, 8)), backend="eager"
    )
    with our_warnings() as said, torch._dynamo.config.patch(recompile_limit=1):
        fast(X, "a"), fast(X, "bb")
    assert not said


@pytest.mark.parametrize(
    "backend, message", [("fp8_fx", "only the decode step"), ("eager", "another backend")]
)
def test_a_generate_that_compiles_its_own_decode_step(backend, message):
    model = tiny.gpt2()
    config = transformers.CompileConfig(backend=backend, mode=None)
    config._compile_all_devices = True
    if backend != "fp8_fx":
        model.compile(backend="fp8_fx")
    with our_warnings() as said:
        for _ in range(2):
            model.generate(
                tiny.tokens(),
                max_new_tokens=2,
                cache_implementation="static",
                compile_config=config,
            )
    assert len(said) == 1 and message in said[0]
    assert message in fp8_fx.report(model).warnings[0]


def test_an_encoder_that_generate_skips_counts_against_and_its_remedy_works():
    sizes = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "vocab_size": 100,
    }
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.compile(backend="fp8_fx")
    model.generate(tiny.tokens(), max_new_tokens=1)
    name = "encoder.block.0.layer.0.SelfAttention.q"
    kept = 512  # T5 lists `wo`, of the encoder and of the decoder, in _keep_in_fp32_modules.
    assert share(model) == (3072 - kept) / (2048 + 3072 + 1600)
    assert "quantize_" in fp8_fx.report(model).layers[name].remedy
    fp8_fx.quantize_(model).generate(tiny.tokens(), max_new_tokens=1)
    assert fp8_fx.report(model).layers[name].kernel and share(model) == (5120 - 2 * kept) / 6720


@torch.no_grad()
def test_an_unloaded_lora_leaves_the_report():
    base = Layer(lambda m, x: m.fc(x), fc=nn.Linear(16, 8))
    model, fast = peft.get_peft_model(base, peft.LoraConfig(target_modules=["fc"])), compiled(base)
    fast(X)
    assert len(fp8_fx.report(fast).layers) == 3
    model.unload()
    assert {name: x.scheme for name, x in fp8_fx.report(fast).layers.items()} == {"fc": "rowwise"}


def test_quantize_warns_when_it_leaves_most_weights():
    model = Layer(None, fc=nn.Linear(16, 16), w1=torch.randn(3, 16, 16))
    with our_warnings() as said:
        fp8_fx.quantize_(mlp(16, 16, 64), {"1": None})  # The user asked for this.
        fp8_fx.quantize_(model)
    assert len(said) == 1 and "left 75% of the selected weights" in said[0]
    assert share(model) == 0.25 and "no linear" in fp8_fx.report(model).layers[""].reason


def test_layerwise_casting_is_named_as_the_reason():
    model = Layer(None, net=mlp(16, 16))
    diffusers.hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
    with pytest.warns(UserWarning, match="stored as torch.float8_e4m3fn"):
        fp8_fx.quantize_(model)
    assert "layerwise casting" in fp8_fx.report(model).layers["net.0"].remedy


def on_meta(kind, auto, **fields):
    with torch.device("meta"):
        return auto.from_config(transformers.AutoConfig.for_model(kind, **fields))


CAUSAL, CLASSIFIER = (
    transformers.AutoModelForCausalLM,
    transformers.AutoModelForSequenceClassification,
)


@pytest.mark.parametrize(
    "kind, auto, fields, spared",
    [
        ("hunyuan_v1_moe", CAUSAL, {"num_experts": 4, "head_dim": 128}, {"lm_head", "mlp.gate.wg"}),
        ("jetmoe", CAUSAL, {}, {"lm_head", "mlp.router.layer", "experts.router.layer"}),
        ("rwkv", CAUSAL, {"num_hidden_layers": 2}, {"head"}),
        ("llama", CLASSIFIER, {"num_labels": 1}, {"score"}),
        ("bert", CLASSIFIER, {"num_labels": 7}, {"classifier"}),
        ("roberta", CLASSIFIER, {}, {"classifier.out_proj"}),
        ("bert", transformers.AutoModelForQuestionAnswering, {"num_labels": 2}, {"qa_outputs"}),
        (
            "whisper",
            transformers.AutoModelForSpeechSeq2Seq,
            {"tie_word_embeddings": False},
            {"proj_out"},
        ),
        ("gpt2", CAUSAL, {"vocab_size": 768}, {"lm_head"}),
    ],
)
def test_heads_and_routers_by_any_name(kind, auto, fields, spared):
    layers = fp8_fx.report(on_meta(kind, auto, **{"num_hidden_layers": 1} | fields)).layers
    found = [name for name, layer in layers.items() if "key of its own" in layer.remedy]
    assert len(found) == len(spared) and all(name.endswith(tuple(spared)) for name in found)


def linear(m, x):
    return F.linear(x, m.weight)


def becoming(function):
    return lambda model: setattr(model, "function", function)


def registered(model):
    weight = model.loose.pop()
    model.weight, model.function = nn.Parameter(weight.detach()), linear


def loose(function):
    model = Layer(function)
    model.loose = [torch.randn(8, 16)]
    return model


def offloaded():
    return accelerate.cpu_offload(mlp(16, 8), torch.device("cpu"))


def twins():
    model = Layer(lambda m, x: m.a(x) + m.b(x), a=nn.Linear(16, 8), b=nn.Linear(16, 8))
    model.b.weight = model.a.weight
    return fp8_fx.configure(model, {"b": "weight_only"})


def with_weight(function, *shape):
    return lambda: Layer(function, weight=torch.randn(shape or (8, 16)))


def recipe(entries):
    return lambda model: fp8_fx.configure(model, entries)


def own_part(model):
    model.weight, model.function = nn.Parameter(model.weight[:, :16].clone()), linear


# The start of a remedy: a model that gets it, and how a user would follow it.
REMEDIES = {
    "Write it as F.linear": (
        with_weight(lambda m, x: torch.einsum("ti,oi->toi", x, m.weight)),
        becoming(linear),
    ),
    "Add it after the product": (
        with_weight(lambda m, x: torch.addmm(x[:, :8], x, m.weight.T)),
        becoming(lambda m, x: x @ m.weight.T + x[:, :8]),
    ),
    "Call the layer outside": (
        with_weight(lambda m, x: wrap(F.linear, x, m.weight)),
        becoming(linear),
    ),
    "Update it outside": (
        with_weight(lambda m, x: F.linear(x, m.weight.data.neg_())),
        becoming(linear),
    ),
    "Use ordinary dense": (
        with_weight(lambda m, x: torch.vmap(lambda r: linear(m, r))(x)),
        becoming(linear),
    ),
    "Give that part a parameter": (
        with_weight(lambda m, x: F.linear(x, m.weight[:, :16]), 8, 32),
        own_part,
    ),
    "Register it as": (lambda: loose(lambda m, x: F.linear(x, m.loose[0])), registered),
    "Use bfloat16": (
        lambda: Layer(
            lambda m, x: linear(m, x.to(m.weight.dtype)), weight=torch.randn(8, 16)
        ).double(),
        nn.Module.float,
    ),
    "Store the result": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(16, 8))),
        lambda model: nn.utils.parametrize.remove_parametrizations(model[0], "weight"),
    ),
    "Keep the module on its device": (offloaded, accelerate.hooks.remove_hook_from_submodules),
    "Give that key a scheme": (lambda: recipe({"0": None})(mlp(16, 8)), recipe({"0": "rowwise"})),
    "Give it another scheme": (
        lambda: recipe({"*": "nvfp4"})(
            Layer(lambda m, x: linear(m, x[:, :9]), weight=torch.randn(8, 9))
        ),
        recipe({"*": "rowwise"}),
    ),
    "Give them the same": (twins, recipe({"a": "weight_only", "b": "weight_only"})),
    "To quantize it, give": (
        lambda: Layer(lambda m, x: m.lm_head(x), lm_head=nn.Linear(16, 8)),
        recipe({"lm_head": "rowwise"}),
    ),
}


@pytest.mark.parametrize("remedy", REMEDIES)
@torch.no_grad()
def test_a_remedy_works_when_it_is_followed(remedy):
    build, follow = REMEDIES[remedy]
    model = build()
    compiled(model, runs_fp8=False)(X)
    first = next(iter(fp8_fx.report(model).layers.values()))
    assert first.scheme is None and first.remedy.startswith(remedy)
    follow(model)
    fast = compiled(copy.deepcopy(model))
    fast(X)
    assert share(fast) == 1


def test_the_remedies_for_what_quantize_leaves():
    model = Layer(lambda m, x: torch.bmm(x.expand(2, 3, 16), m.stack), stack=torch.randn(2, 16, 8))
    assert fp8_fx.report(model).layers[""].remedy.startswith("Compile its module")
    compiled(model)(X)
    assert share(model) == 1
