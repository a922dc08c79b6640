"""A rewrite must not change what a program does: its writes, its outputs or its gradients.

The weights here are exact in e4m3 and the inputs stay unquantized, so eager is the right answer.
`compiled` fails a call in which the FP8 op does not run.
"""

import copy
import inspect
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fp8_fx
from fp8_fx.passes import effects
from tests.helpers import Layer, compiled, simulate

WIDTH = 8
EXACT = {"*": "weight_only"}


def exact_linear():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight.data = torch.randint(-2, 3, (WIDTH, WIDTH)) * (448 / 2**11)
    layer.weight.data[:, 0] = 448 / 2**10
    return layer


def program(source):
    """A module whose forward is `source`, with linears `a`, `b` and a frozen one, `c`."""
    scope = {"torch": torch, "F": F, "nn": nn, "unknown": unknown}
    exec("def forward(m, x):\n    " + source.replace("\n", "\n    "), scope)
    model = Layer(scope["forward"], a=exact_linear(), b=exact_linear(), c=exact_linear())
    model.c.requires_grad_(False)
    model.mean, model.var = nn.Buffer(torch.randn(WIDTH)), nn.Buffer(torch.ones(WIDTH))
    return model


@torch.compiler.allow_in_graph
def unknown(x):
    return x.mul_(2)


def observe(model, run, grad):
    leaf = torch.linspace(-2, 3, 3 * WIDTH).sin().view(3, WIDTH).requires_grad_(grad)
    with torch.set_grad_enabled(grad):
        x = leaf.clone()
        output = run(x)
        if output.requires_grad:
            (output * torch.arange(WIDTH)).sum().backward()
    gradients = {f"{name}.grad": each.grad for name, each in model.named_parameters()}
    return {"output": output, "x": x, "x.grad": leaf.grad} | gradients | model.state_dict()


def assert_same_meaning(model, grad, **options):
    twin = copy.deepcopy(model)
    expected = observe(twin, twin, grad)
    fast = compiled(model, recipe=EXACT, **options)
    torch.testing.assert_close(observe(model, fast, grad), expected, rtol=1e-4, atol=1e-4)
    return fp8_fx.report(fast).layers


@pytest.fixture(autouse=True)
def _through_autograd(request, monkeypatch):
    """AOTAutograd is what refuses a saved tensor that is overwritten, and it is quick."""
    if not request.node.get_closest_marker("inductor"):
        aot = torch._dynamo.lookup_backend("aot_eager")
        monkeypatch.setattr("fp8_fx.compat.inductor.lower", lambda module, x, _: aot(module, x))


WRITES = [
    "F.relu(input=x, inplace=True)",
    "torch.clamp_(input=x, min=0)",
    "torch.mul(x, 0.5, out=x)",
    "torch.ops.aten.neg.out(x, out=x)",
    "torch._foreach_neg_([x])",
    "x[1:].__imul__(3)",
    "F.batch_norm(x.sin(), x[0], m.var, training=True)",
    "F.instance_norm(x.T.sin()[None], x[0], m.var)",
    "F.embedding_bag(torch.arange(3)[None], x, max_norm=0.5)",
    "F.embedding(torch.arange(3), x, None, 0.5)",
    "unknown(x)",
]


@pytest.mark.parametrize("write", WRITES)
def test_no_work_moves_across_a_write(write):
    layers = assert_same_meaning(program(f"y = m.a(x)\n{write}\nreturn y * m.b(x)"), grad=False)
    assert "siblings" not in layers["a"].fused and layers["b"].scheme


@pytest.mark.parametrize(
    "read", ["F.softmax(x, -1)", "x.T.float()[1]", "F.normalize(x)", "F.dropout(x, 0.1, False)"]
)
def test_work_moves_across_a_read(read):
    source = f"y = m.a(x)\nz = {read}\nreturn y * m.b(x) * z.sum()"
    assert "siblings" in assert_same_meaning(program(source), grad=False)["a"].fused


def test_a_weight_that_an_embedding_renormalizes_is_left_alone():
    lookup = "F.embedding_bag(torch.arange(3)[None], m.c.weight, max_norm=0.5)"
    layers = assert_same_meaning(program(f"{lookup}\nreturn m.c(m.a(x))"), grad=False)
    assert "may write" in layers["c"].reason


def test_no_function_of_torch_hides_a_write_from_us():
    """A Python wrapper that calls an in-place op must be unknown, or have a flag that we read."""
    for module in (F, torch.functional):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            graph = fx.Graph()
            node = graph.call_function(function, (graph.placeholder("x"),))
            flags = {"inplace", "max_norm", "out"} & set(inspect.signature(function).parameters)
            if not effects.written(node) and not flags:
                code = re.sub(r'(?s)""".*?"""', "", inspect.getsource(function))
                assert not re.search(r"\w[^\W_]_\(", code), name


GRADIENTS = {
    "frozen-residual": "x += m.c(x)\nreturn x",
    "frozen-activation": "x += F.gelu(m.c(x))\nreturn x",
    "frozen-gate": "x += F.silu(m.c(x)) * m.c(x)\nreturn x",
    "bias-overwritten": "y = F.linear(x, m.a.weight) + m.mean\nm.mean.mul_(2)\nreturn y",
    "constant-factor": "y = m.a(x)\nwith torch.no_grad():\n    s = y.sigmoid()\nreturn y * s",
    "unseen-relu": "y = m.a(x)\nwith torch.no_grad():\n    y.relu_()\nreturn y",
    "unused-sibling": "y, z = m.a(x), m.b(x)\nreturn y + z.detach()",
    "unused-trained-sibling": "y, z = m.a(x), m.c(x)\nx.mul_(2)\nreturn z + y.detach()",
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_backward_is_eagers(name):
    assert_same_meaning(program(GRADIENTS[name]), grad=True)


@pytest.mark.inductor
def test_backward_is_not_changed_by_a_later_requantization():
    model = program("return F.gelu(m.a(x))")
    twin, fast = copy.deepcopy(model), compiled(model, recipe=EXACT)

    def with_a_detour(x):
        y, original = fast(x), model.a.weight.data
        model.a.weight.data = -original
        with torch.no_grad():
            fast(x)
        model.a.weight.data = original
        return y

    torch.testing.assert_close(observe(model, with_a_detour, True), observe(twin, twin, True))


def test_reloading_a_converted_weight_before_backward_raises_as_in_eager():
    model = fp8_fx.quantize_(program("return m.a(x)"))
    y = compiled(model)(torch.randn(3, WIDTH, requires_grad=True))
    model.a.load_state_dict(exact_linear().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "formula",
    [
        "F.silu(y) / (1 + (y / 100) ** 10) ** 0.1",
        "y * torch.sigmoid(2000 * y)",
        "F.silu(y) + 1e-12 * y**3",
        "F.silu(y) * y / y",
        "0.5 * y * (1 + torch.erf(y / 1.4142))",
        "0.5 * y * (1 - torch.tanh(0.7978845608 * (y + 0.044715 * y**3)))",
        "y * torch.div(y.sigmoid(), 1, rounding_mode='floor')",
    ],
)
def test_a_formula_that_only_resembles_an_activation_stays(formula):
    layers = assert_same_meaning(program(f"y = m.a(x)\nreturn {formula}"), grad=False)
    assert layers["a"].fused == ("bias",)


@pytest.mark.parametrize("converted", [False, True])
@torch.no_grad()
def test_a_negated_view_keeps_its_sign(converted):
    model, x = program("return F.linear(m.b(x), torch._neg_view(m.a.weight))"), torch.randn(3, 8)
    expected = model(x)
    run = fp8_fx.quantize_(model, EXACT) if converted else compiled(model, recipe=EXACT)
    torch.testing.assert_close(run(x), expected)


@pytest.mark.inductor
@pytest.mark.parametrize("kernel", ["split", "scaled_mm"])
@torch.no_grad()
def test_an_input_that_is_overwritten_after_it_was_quantized(kernel):
    model = program(
        "with torch.no_grad():\n    y = m.a(x) * m.b(x)\n    torch.mul(x, 0.5, out=x)\nreturn y"
    )
    x = torch.randn(3, WIDTH)
    ours, expected = x.clone(), simulate(model, x)
    with torch.enable_grad():
        torch.testing.assert_close(compiled(model, kernel=kernel)(ours), expected)
    assert torch.equal(ours, x)


# `{y}` is the latest value, and `{z}` any earlier one.
EXPRESSIONS = [
    *(f"m.{name}({{{value}}})" for name in "abc" for value in "yzz"),
    *("F.linear({z}, m.a.weight) + m.mean", "{y} @ m.c.weight.T + m.b.bias"),
    *("F.silu(m.a({z})) * m.b({z})", "F.gelu(m.c({z})) * m.c({z})", "{z} + m.c({y})"),
    *("F.gelu({y})", "{y}.relu()", "{y} * {y}.sigmoid()", "{y} + {z}", "{y} * {z}"),
    *("{y}.view(1, -1, 8).view(3, 8)", "{y}.detach()"),
]
STATEMENTS = [
    *("{y}.relu_()", "{y}.add_({z})", "{z} += {y}", "{z}.mul_(0.5)", "{z}[1] = 0.25"),
    *("F.silu(input={z}, inplace=True)", "m.mean.neg_()", "unknown({z})"),
]


def random_source(dice):
    names, lines = ["x", "v"], ["v = m.a(x)"]
    for index in range(dice.randint(3, 8)):
        form = dice.choice(STATEMENTS if dice.random() < 0.25 else EXPRESSIONS)
        line = form.format(y=names[-1], z=dice.choice(names))
        if form in EXPRESSIONS:
            names.append(f"v{index}")
            line = f"{names[-1]} = {line}"
        lines.append(f"with torch.no_grad():\n    {line}" if dice.random() < 0.1 else line)
    return "\n".join([*lines, f"return {names[-1]} + {dice.choice(names)} + v"])


@pytest.mark.quick_cases(r"\d")
@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    dice, grad = random.Random(seed), seed % 2 == 1
    while True:  # Until PyTorch itself gets one right, eagerly and compiled.
        source = random_source(dice)
        model = program(source)
        plain, other = copy.deepcopy(model), copy.deepcopy(model)
        try:
            expected = observe(plain, plain, grad)
            if grad:
                theirs = observe(other, torch.compile(other, backend="aot_eager"), grad)
                torch.testing.assert_close(theirs, expected)
            break
        except (RuntimeError, AssertionError):
            torch.compiler.reset()
    print(source)
    assert_same_meaning(model, grad)
