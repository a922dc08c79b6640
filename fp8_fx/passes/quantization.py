"""Show quantization to Inductor, which fuses it into the norm or activation before it.

y = fp8_fx.linear(x, ...)   ->   codes, scale = fp8_fx.quantize(x)
                                 y = fp8_fx.linear(codes, ..., x_scale=scale)
"""

from torch import fx

from fp8_fx import ops
from fp8_fx.formats.format import FLOATS
from fp8_fx.kernels.devices import gpu_of
from fp8_fx.passes import calls, effects, nodes


def expose_quantization(graph: fx.Graph) -> None:
    # The codes and the scale of each input, under each bound.
    done: dict[tuple[fx.Node, object], list[fx.Node]] = {}
    for call in calls.calls(graph):
        x = calls.arguments(call).x
        value, bound = nodes.example(x), call.kwargs.get("scale_ub")
        # A gradient must reach `x` itself, and Inductor casts to e4m3 only where Triton can.
        if (
            calls.scheme_of(call) != "rowwise"  # `fp8_fx.quantize` makes no other codes.
            or calls.experts_of(call)
            or value.dtype not in FLOATS
            or any(map(nodes.needs_grad, call.users))
            or gpu_of(value.device).capability < 89
        ):
            continue
        key = (x, bound)
        if key not in done or not effects.can_move(done[key][1], call):
            with value.fake_mode:
                pair = nodes.insert(call, ops.quantize, x, bound, value=ops.quantize(value, bound))
            done[key] = [nodes.insert_item(call, pair, index) for index in range(2)]
        codes, scale = done[key]
        calls.update(call, x=codes)
        call.kwargs = {"dtype": value.dtype, **call.kwargs, "x_scale": scale}
        calls.note(call, "quantization")
