"""Which products in a graph have the form of a linear or of experts, and why others do not."""

import torch
from torch import Tensor, fx

from fp8_fx.model.records import Reason
from fp8_fx.ops.products import Product, product_of
from fp8_fx.passes import nodes
from fp8_fx.passes.nodes import example, name_of
from fp8_fx.passes.origins import Origins

AS_LINEAR = "Write it as F.linear(x, weight, bias)."
_AS_GROUPED = (
    "Use grouped_mm; in transformers, call model.set_experts_implementation('grouped_mm')."
)


def product_at(node: fx.Node) -> Product:
    return product_of(name_of(node), node.args, node.kwargs)


def read_product(node: fx.Node, origins: Origins) -> Product | Reason:
    name = name_of(node)
    product = product_at(node)
    if not product.plain:
        why = "the call has `alpha`, `beta`, `out`, `out_dtype` or a grouped `bias`"
        return Reason(why, AS_LINEAR)
    if name != "linear" and not origins.get(product.operand):
        if not _picks_experts(product.x):
            return Reason("the weight is the left operand of the product", AS_LINEAR)
        product = Product(product.operand, product.x, flipped=False)
    if name != "linear" and origins.get(product.x):
        return Reason("the product is of two weights", "Compute it once, outside the model.")

    x, operand, sources = example(product.x), product.operand, origins.get(product.operand, ())
    if not sources and getattr(example(operand), "ndim", 2) == 2:
        why = "the weight is an input or an activation, not a parameter or buffer"
        return Reason(why, "Register it as a parameter or a buffer.")
    # Of the operand, and of the weight that it comes from.
    dimensions = [example(value).ndim for value in (operand, *sources[:1])]
    is_whole = bool(sources) and nodes.same_sizes(
        *([example(x).numel()] for x in (operand, sources[0]))
    )
    if dimensions[0] == 2 and (dimensions == [2, 2] or is_whole) and "grouped" not in name:
        return product
    if dimensions == [3, 3] and product.ends is not None and x.ndim == 2:
        return product
    batched = x.ndim == 3 and nodes.same_sizes(x.shape[:1], example(operand).shape[:1])
    if dimensions == [3, 3] and batched:
        if not _picks_experts(operand):
            return product
        if nodes.same_sizes([x.shape[1 if product.flipped else 2]], [1]):
            return product._replace(operand=operand.args[0], owners=operand.args[1])  # type: ignore[arg-type]
    why = "the weight is neither one matrix nor a stack of experts in a grouped or batched product"
    return Reason(why, _AS_GROUPED)


def picks_rows(node: fx.Node) -> bool:
    """Whether a node is `table[numbers]`."""
    numbers = example(node.args[1]) if name_of(node) == "getitem" else None
    if not isinstance(numbers, Tensor):
        return False
    return numbers.ndim == 1 and numbers.dtype in (torch.int32, torch.int64)


def _picks_experts(node: fx.Node) -> bool:
    return picks_rows(node) and example(node).ndim == 3
