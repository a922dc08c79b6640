"""Turn other spellings of a product with a parameter into those that the other passes know.

einsum("btk,hdk->bthd", x, w)    ->   linear(x, w.view(h * d, k)).unflatten(-1, (h, d))
einsum("etk,enk->etn", x, w)     ->   bmm(x, w.mT)
einsum("tk,tank->tan", x, w[e])  ->   bmm(x for each of e, w[e.flatten()].mT), reshaped
w @ x                            ->   linear(x.mT, w).mT

Each is the same product, so a layer that then stays unquantized keeps its meaning. Buffers are left
alone: on the left or in an einsum, they are mostly filters and rotations, which must stay exact.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from fp8_fx.compat.graphs import is_plain, size_hint
from fp8_fx.passes import effects, nodes
from fp8_fx.passes.nodes import example, name_of
from fp8_fx.passes.origins import Origins, find_origins
from fp8_fx.passes.recording import Recorder
from fp8_fx.passes.views import casts_between

Letters = list[str]  # one for each dimension


class _Contraction(NamedTuple):
    """A product in einsum's notation."""

    x: fx.Node
    weight: fx.Node
    x_letters: Letters
    weight_letters: Letters
    output_letters: Letters


# Computes the product, and says which letter each dimension of its result has.
_Spelling = Callable[[], tuple[Tensor, Letters]]


def respell(graph: fx.Graph) -> None:
    origins = dict(find_origins(graph))
    for node in list(graph.nodes):
        product = _read(node, origins)
        spelling = product and (_as_picked_experts(product, node) or _as_linear(product))
        spelling = spelling or (product and _as_batch_of_experts(product))
        if not (product and spelling):
            continue
        expected, recorder = example(node), Recorder(node, product.weight.all_input_nodes)
        with recorder.recording(like=expected):
            y, letters = spelling()
            y = _laid_out(_ordered(y, letters, product.output_letters), like=expected)
        if y.dtype != expected.dtype:
            recorder.discard()
            continue
        nodes.replace(node, recorder.nodes[id(y)])
        nodes.drop_unused(product.weight)


def _read(node: fx.Node, origins: Origins) -> _Contraction | None:
    """None unless the node multiplies a parameter with an activation."""
    name = name_of(node)
    if node.kwargs or name not in ("einsum", "matmul", "mm", "mv"):
        return None
    if name == "einsum":
        equation, *operands = node.args
        if len(operands) == 1 and isinstance(operands[0], list | tuple):
            operands = list(operands[0])
    else:
        operands = list(node.args)
        is_vector = getattr(example(operands[-1]), "ndim", 0) == 1
        equation = "nk,k->n" if is_vector else "nk,...km->...nm"
    tensors = [operand for operand in operands if isinstance(example(operand), Tensor)]
    if not isinstance(equation, str) or len(operands) != 2 or len(tensors) != 2:
        return None
    left, right = (operand for operand in operands if isinstance(operand, fx.Node))
    letters = _parse(equation, example(left).ndim, example(right).ndim)
    if letters is None:
        return None
    product = _Contraction(right, left, letters[1], letters[0], letters[2])
    if name == "einsum" and not origins.get(left):
        product = _Contraction(left, right, *letters)
    sources = origins.get(product.weight, ())
    if len(sources) != 1 or product.x in origins or not is_plain(example(product.x)):
        return None
    stored = product.weight.all_input_nodes[0] if _is_pick(product.weight) else product.weight
    is_parameter = isinstance(example(sources[0]), nn.Parameter)
    if not is_parameter or casts_between(stored, sources[0]) is None:
        return None
    return product if _sizes_agree(product) else None


def _parse(equation: str, left_ndim: int, right_ndim: int) -> list[Letters] | None:
    """The letters of both operands and of the output. Dimensions under "..." get numbers."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow:
        once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        output = "..." + "".join(once)
    named = [len(term.replace("...", "")) for term in terms]
    hidden = [left_ndim - named[0], right_ndim - named[1]]
    parsed = []
    for term, count in zip((*terms, output), (*hidden, max(hidden)), strict=True):
        before, dots, after = term.partition("...")
        numbers = [str(number) for number in reversed(range(count))] if dots else []
        parsed.append([*before, *numbers, *after])
    has_diagonal = any(len(set(letters)) < len(letters) for letters in parsed)
    fits = (len(parsed[0]), len(parsed[1])) == (left_ndim, right_ndim)
    return parsed if fits and not has_diagonal else None


def _sizes_agree(product: _Contraction) -> bool:
    """einsum stretches a size of one, and sums over a letter that only one operand has."""
    x_sizes = dict(zip(product.x_letters, example(product.x).shape, strict=True))
    weight_sizes = dict(zip(product.weight_letters, example(product.weight).shape, strict=True))
    shared = x_sizes.keys() & weight_sizes.keys()
    if (x_sizes.keys() ^ weight_sizes.keys()) - set(product.output_letters):
        return False
    return all(nodes.same_sizes([x_sizes[letter]], [weight_sizes[letter]]) for letter in shared)


def _is_pick(node: fx.Node) -> bool:
    """Whether a node is `stack[numbers]`."""
    if name_of(node) != "getitem" or getattr(example(node.args[0]), "ndim", 0) != 3:
        return False
    numbers = example(node.args[1])
    is_index = isinstance(numbers, Tensor) and numbers.dtype in (torch.int32, torch.int64)
    return is_index and numbers.ndim > 0


def _as_linear(product: _Contraction) -> _Spelling | None:
    x, weight = example(product.x), example(product.weight)
    if _is_pick(product.weight) or not all(map(is_concrete_int, (*weight.shape, *weight.stride()))):
        return None
    sizes = dict(zip(product.weight_letters, map(int, weight.shape), strict=True))
    strides = dict(zip(product.weight_letters, map(int, weight.stride()), strict=True))
    as_stored = sorted(sizes, key=strides.__getitem__, reverse=True)
    inputs = [letter for letter in as_stored if letter in product.x_letters]
    outputs = [letter for letter in as_stored if letter not in inputs]
    tokens = [letter for letter in product.x_letters if letter not in inputs]
    if not (inputs and outputs and weight.numel()) or set(inputs) & set(product.output_letters):
        return None
    for group in (inputs, outputs):  # Each must flatten without a copy.
        long = [letter for letter in group if sizes[letter] > 1]
        if any(strides[a] != strides[b] * sizes[b] for a, b in itertools.pairwise(long)):
            return None
    output_sizes = [sizes[letter] for letter in outputs]

    def multiply() -> tuple[Tensor, Letters]:
        matrix = _ordered(weight, product.weight_letters, outputs + inputs)
        if matrix.ndim > 2:
            matrix = matrix.view(math.prod(output_sizes), -1)
        y = F.linear(_ordered(x, product.x_letters, tokens + inputs).flatten(len(tokens)), matrix)
        return (y.unflatten(-1, output_sizes) if len(outputs) > 1 else y), tokens + outputs

    return multiply


def _matrix_letters(product: _Contraction) -> tuple[str, str] | None:
    """Of a stack's last two letters, that of the outputs and that of the inputs."""
    last_two = product.weight_letters[-2:]
    inputs = [letter for letter in last_two if letter not in product.output_letters]
    outputs = [letter for letter in last_two if letter not in product.x_letters]
    keeps_experts = set(product.weight_letters[:-2]) <= set(product.output_letters)
    return (outputs[0], inputs[0]) if keeps_experts and len(inputs) == len(outputs) == 1 else None


def _as_batch_of_experts(product: _Contraction) -> _Spelling | None:
    """Each expert has its own tokens."""
    x, stack, matrix = example(product.x), example(product.weight), _matrix_letters(product)
    if not (matrix and x.ndim == stack.ndim == 3) or _is_pick(product.weight):
        return None
    expert, (output, input) = product.weight_letters[0], matrix
    if expert not in product.x_letters:
        return None
    (token,) = set(product.x_letters) - {expert, input}

    def multiply() -> tuple[Tensor, Letters]:
        left = _ordered(x, product.x_letters, [expert, token, input])
        right = _ordered(stack, product.weight_letters, [expert, input, output])
        return torch.bmm(left, right), [expert, token, output]

    return multiply


def _as_picked_experts(product: _Contraction, node: fx.Node) -> _Spelling | None:
    """As in gpt-fast: each token has picked the matrices of its experts."""
    matrix, picks = _matrix_letters(product), product.weight_letters[:-2]
    if not (matrix and _is_pick(product.weight) and set(product.x_letters) <= {*picks, matrix[1]}):
        return None
    x, (stack, numbers) = example(product.x), map(example, product.weight.args)
    if not effects.can_repeat(product.weight, node):
        return None
    output, input = matrix
    pick_sizes = [-1, *map(int, numbers.shape[1:])]  # This guards on the experts of a token.

    def multiply() -> tuple[Tensor, Letters]:
        present = [letter for letter in picks if letter in product.x_letters]
        tokens = _ordered(x, product.x_letters, [*present, input])
        for dimension, letter in enumerate(picks):
            tokens = tokens if letter in present else tokens.unsqueeze(dimension)
        tokens = torch.broadcast_tensors(tokens, numbers.unsqueeze(-1))[0].flatten(0, -2)
        picked = stack[numbers.flatten()]
        if product.weight_letters[-1] == input:
            y = torch.bmm(picked, tokens.unsqueeze(2)).squeeze(2)
        else:
            y = torch.bmm(tokens.unsqueeze(1), picked).squeeze(1)
        return y.unflatten(0, pick_sizes), [*picks, output]

    return multiply


def _ordered(tensor: Tensor, letters: Sequence[object], wanted: Sequence[object]) -> Tensor:
    if list(letters) == list(wanted):
        return tensor
    return tensor.permute([letters.index(letter) for letter in wanted])


def _laid_out(y: Tensor, like: Tensor) -> Tensor:
    """Later nodes were traced with the strides of `like`, and a `view` may depend on them."""
    if nodes.same_layout(y, like):
        return y
    dimensions = range(like.ndim)
    in_memory = sorted(dimensions, key=lambda at: size_hint(like.stride()[at]), reverse=True)
    return _ordered(_ordered(y, dimensions, in_memory).contiguous(), in_memory, dimensions)
