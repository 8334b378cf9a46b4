"""Our CPU kernels without torch's dispatcher, where nothing would notice. For one token it takes longer than they do.

Pre and Post both read x, so autograd would add up two gradients of that size in a pass of its own. To spare that, Pre
has a hidden output, the relay, which is shaped like x and holds nothing. The Post that gets the same x and Pre's h_post
gives its gradient to the relay instead, and Pre's kernel adds it to its own as it writes.
"""

import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from mhc_exporters.compat import is_transformed, is_watched
from mhc_exporters.ops import native
from mhc_exporters.ops.cpu_kernels import PLAIN_TYPES, differentiate
from mhc_graph_ops.ops import schema

__all__ = ["run_eagerly"]

_Description = tuple[type, bool, bool, torch.Size, torch.dtype]
_describe = attrgetter("__class__", "is_cpu", "requires_grad", "shape", "dtype")

_RELAYS = WeakIdKeyDictionary()  # by h_post, until a Post takes it


def run_eagerly(operator: schema.Operator, inputs: Sequence[Tensor], attributes: native.Attributes) -> Any:
    """A tuple of the outputs, or None where the call must go through the dispatcher."""
    if torch.compiler.is_compiling() or type(inputs[0]) not in PLAIN_TYPES or is_watched() or is_transformed():
        return None
    try:
        plan, needs_gradient = _find_plan(operator, attributes, *map(_describe, inputs))
    except (AttributeError, TypeError):  # the dispatcher names an argument of the wrong kind
        return None
    if plan is None:
        return None
    if not (needs_gradient and torch.is_grad_enabled()):
        return plan.run_forward(inputs)
    if operator is schema.POST:
        return (_Post.apply(_take_relay(inputs[0], inputs[-1]), *inputs),)
    *outputs, relay = _Pre.apply(operator, attributes, *inputs)
    _RELAYS[outputs[1]] = relay
    return tuple(outputs)


@functools.lru_cache(maxsize=1024)
def _find_plan(
    operator: schema.Operator, attributes: native.Attributes, *inputs: _Description
) -> tuple[native.Plan | None, bool]:
    classes, are_on_cpu, need_gradients, shapes, types = zip(*inputs, strict=True)
    if not (set(classes) <= set(PLAIN_TYPES) and all(are_on_cpu) and types[0] in native.STREAM_TYPES):
        return None, False
    return native.make_plan(operator, attributes, False, *zip(shapes, types, strict=True)), any(need_gradients)


def _take_relay(x: Tensor, h_post: Tensor) -> Tensor | None:
    """Only if Post's gradients would reach that Pre anyway, and Pre's would reach this x."""
    relay = _RELAYS.pop(h_post, None)
    pre = h_post.grad_fn
    if relay is None or pre is None or pre is not relay.grad_fn or not x.requires_grad:
        return None
    edge = get_gradient_edge(x)
    return relay if pre.next_functions[0] == (edge.node, edge.output_nr) else None


class _Pre(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: schema.Operator, attributes: native.Attributes, *inputs: Tensor) -> Any:
        results = native.forward(operator, inputs, attributes)
        outputs = results[: len(operator.outputs)]
        ctx.save_for_backward(*inputs, *results[len(outputs) :])
        ctx.set_materialize_grads(False)  # or an unused relay would get zeros of x's size
        ctx.operator = operator
        ctx.attributes = attributes
        x = inputs[0]
        return *outputs, x.new_empty_strided(x.shape, [0] * x.dim())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        saved = ctx.saved_tensors
        *given, relayed = gradients
        if any(gradient is None for gradient in given):
            spares = native.empty_results(ctx.operator, saved[0], keeps=False)
            given = [spare.zero_() if found is None else found for found, spare in zip(given, spares, strict=True)]
        return None, None, *differentiate(ctx.operator, saved, ctx.attributes, given, ctx.needs_input_grad[2:], relayed)


class _Post(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, relay: Tensor | None, *inputs: Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        return native.forward(schema.POST, inputs, ())[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        has_relay, *wanted = ctx.needs_input_grad
        grad_x, *others = differentiate(schema.POST, ctx.saved_tensors, (), gradients, wanted)
        return (grad_x, None, *others) if has_relay else (None, grad_x, *others)
