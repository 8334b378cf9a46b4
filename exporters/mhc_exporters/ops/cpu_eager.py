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

from mhc_exporters.compat import is_transformed, is_watched, viewed_tensor
from mhc_exporters.ops import native
from mhc_exporters.ops.cpu_kernels import PLAIN_TYPES, differentiate
from mhc_graph_ops.ops import schema

__all__ = ["run_eagerly"]

_describe = attrgetter("__class__", "is_cpu", "requires_grad", "shape", "dtype")

_RELAYS = WeakIdKeyDictionary()  # by h_post, until a Post takes it


def run_eagerly(operator: schema.Operator, inputs: Sequence[Tensor], attributes: native.Attributes) -> Any:
    """A tuple of the outputs, or None where the call must go through the dispatcher."""
    if torch.compiler.is_compiling() or type(inputs[0]) not in PLAIN_TYPES or is_watched() or is_transformed():
        return None
    try:
        plan, needs_gradient = _find_plan(operator, *attributes, *map(_describe, inputs))
    except (AttributeError, TypeError):  # the dispatcher names an argument of the wrong kind
        return None
    if plan is None:
        return None
    if not (needs_gradient and torch.is_grad_enabled()) or torch.is_inference_mode_enabled():
        return plan.run_forward(inputs)
    if operator is schema.POST:
        return (_record_post(*inputs),)
    *outputs, relay = _Pre.apply(operator, attributes, *inputs)
    _RELAYS[outputs[1]] = relay
    return tuple(outputs)


@functools.lru_cache(maxsize=1024, typed=True)
def _find_plan(operator: schema.Operator, *arguments: Any) -> tuple[native.Plan | None, bool]:
    """Takes the attributes, and then `_describe` of each input. Also says whether an input needs a gradient."""
    attributes = arguments[: len(operator.defaults)]
    classes, are_on_cpu, need_gradients, shapes, types = zip(*arguments[len(attributes) :], strict=True)
    if not (set(classes) <= set(PLAIN_TYPES) and all(are_on_cpu) and types[0] in native.STREAM_TYPES):
        return None, False
    # Anything else, such as a tensor, could change while its plan is kept.
    pairs = zip(attributes, operator.defaults.values(), strict=True)
    if not all(type(value) in (int, type(default)) for value, default in pairs):
        return None, False
    return native.make_plan(operator, attributes, False, *zip(shapes, types, strict=True)), any(need_gradients)


def _record_post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
    # A checkpoint may be recomputed through the dispatcher, so both ways must save the same shapes.
    if h_res.dim() < x.dim():
        h_res = h_res.unflatten(-1, (x.shape[-2], x.shape[-2]))
    return _Post.apply(_choose_receiver(x, h_post), h_res, h_out, h_post, (x,))


def _choose_receiver(x: Tensor, h_post: Tensor) -> Tensor:
    """The relay, if Post's gradients would reach its Pre anyway, and that Pre's would reach this x. Otherwise x."""
    relay = _RELAYS.pop(h_post, None)
    pre = h_post.grad_fn
    if relay is None or pre is None or pre is not relay.grad_fn:
        return x
    # A view that was made under no_grad claims to require a gradient, and yet leads nowhere.
    if not x.requires_grad or (x.grad_fn is None and viewed_tensor(x) is not x):
        return x
    edge = get_gradient_edge(x)
    return relay if pre.next_functions[0] == (edge.node, edge.output_nr) else x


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
    """The gradient of x goes to `receiver`. x itself comes in a tuple, where autograd does not see it."""

    @staticmethod
    def forward(ctx: Any, receiver: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor, hidden: tuple[Tensor]) -> Any:
        inputs = (*hidden, h_res, h_out, h_post)
        ctx.save_for_backward(*inputs)
        return native.forward(schema.POST, inputs, ())[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return *differentiate(schema.POST, ctx.saved_tensors, (), gradients, ctx.needs_input_grad[:-1]), None
