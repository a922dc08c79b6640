import pytest
import torch

from fp8_fx import ops
from fp8_fx.kernels.problem import Problem


def arguments(count=1, grad=False):
    weights = [torch.randn(16, 32, requires_grad=grad) for _ in range(count)]
    codes, scales = zip(*(ops.quantize(each.detach()) for each in weights), strict=True)
    biases = [torch.randn(16, requires_grad=grad), None, None][:count]
    return [
        torch.randn(2, 3, 32, requires_grad=grad),
        [each.view(torch.uint8) for each in codes],
        list(scales),
        biases,
        weights,
    ]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "count, options",
    [
        (1, {}),
        (3, {}),
        (2, {"gated": True, "activation": "silu"}),
        (1, {"residual": torch.ones(2, 3, 16)}),
    ],
)
def test_opcheck_of_linear(count, options, grad):
    torch.library.opcheck(ops.linear, tuple(arguments(count, grad)), options)


def test_opcheck_of_launch_and_quantize():
    problem = Problem(
        M=0, K=32, Ns=(16,), input_dtype=torch.float32, dtype=torch.float32, biases=(torch.float32,)
    )
    launch = (ops.describe(problem, "auto"), *arguments()[:4])
    torch.library.opcheck(torch.ops.fp8_fx.launch.default, launch)
    torch.library.opcheck(ops.quantize, (torch.randn(3, 32),))


@pytest.mark.parametrize(
    "position, value, message",
    [
        (0, torch.randn(3, 31), "has 31 features, and the layer takes 32"),
        (0, torch.randn(3, 32).double(), "unsupported dtype"),
        (1, [torch.randn(16, 32)], "codes must be"),
        (2, [torch.ones(1, 1)], "scales must be"),
        (3, [torch.ones(15)], "bias must be"),
        (3, [], "equally long"),
    ],
)
def test_operands_that_disagree_never_reach_a_kernel(position, value, message):
    given = arguments()
    given[position] = value
    with pytest.raises(ValueError, match=message):
        ops.linear(*given)


def test_quantization_rounds_to_nearest_even_and_clamps():
    codes, scale = ops.quantize(torch.tensor([448.0, 17, 19, -31.5, 2**-10, 3 * 2**-10, 1000]), 448)
    assert scale.tolist() == [1] and codes.float().tolist() == [448, 16, 20, -32, 0, 2**-8, 448]
