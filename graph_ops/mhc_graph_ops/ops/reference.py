"""The operators in float64 NumPy. Arguments and results are in the nodes' port order; nothing is rounded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mhc_graph_ops.ops import schema

__all__ = ["evaluate", "post", "pre", "pre_sinkhorn", "pre_sinkhorn_premix", "sinkhorn"]

Array = np.ndarray


def _wide(array: Array) -> Array:
    return np.asarray(array, np.float64)


def _sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))


def _log_softmax(logits: Array, axis: int) -> Array:
    shifted = logits - logits.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _gates(x: Array, phi: Array, alpha: Array, bias: Array, hc_eps: float, norm_eps: float) -> tuple[Array, ...]:
    """h_pre, h_post and the square logits of h_res."""
    *tokens, n, d = x.shape
    flat = _wide(x).reshape(*tokens, n * d)
    rms = np.sqrt((flat**2).mean(-1, keepdims=True) + norm_eps)
    logits = flat @ _wide(phi).T / rms * np.repeat(_wide(alpha), [n, n, n * n]) + _wide(bias)
    read, write, mix = np.split(logits, [n, 2 * n], axis=-1)
    return _sigmoid(read) + hc_eps, 2 * _sigmoid(write), mix.reshape(*tokens, n, n)


def _read(x: Array, weights: Array) -> Array:
    return (_wide(weights)[..., None] * _wide(x)).sum(-2)


def sinkhorn(logits: Array, num_iters: int = 20, hc_eps: float = 1e-6) -> Array:
    """Square logits to a flat h_res: a row softmax, then columns and rows in turn, ending with columns."""
    *tokens, n, _ = logits.shape
    if not hc_eps:  # the same passes, in a form where nothing can underflow
        for axis in (-1, -2) * num_iters:
            logits = _log_softmax(logits, axis)
        return np.exp(logits).reshape(*tokens, n * n)
    matrix = np.exp(_log_softmax(logits, -1)) + hc_eps
    for axis in ((-1, -2) * num_iters)[1:]:
        matrix = matrix / (matrix.sum(axis, keepdims=True) + hc_eps)
    return matrix.reshape(*tokens, n * n)


def pre(
    x: Array, phi: Array, alpha: Array, bias: Array, *, hc_eps: float = 1e-6, norm_eps: float = 1e-6
) -> tuple[Array, Array, Array]:
    h_pre, h_post, logits = _gates(x, phi, alpha, bias, hc_eps, norm_eps)
    return _read(x, h_pre), h_post, logits


def pre_sinkhorn(
    x: Array,
    phi: Array,
    alpha: Array,
    bias: Array,
    *,
    num_iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Array, Array, Array]:
    h_in, h_post, logits = pre(x, phi, alpha, bias, hc_eps=hc_eps, norm_eps=norm_eps)
    return h_in, h_post, sinkhorn(logits, num_iters, hc_eps)


def pre_sinkhorn_premix(
    x: Array,
    phi: Array,
    alpha: Array,
    bias: Array,
    premix: Array,
    *,
    num_iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Array, Array, Array, Array]:
    h_pre, h_post, logits = _gates(x, phi, alpha, bias, hc_eps, norm_eps)
    return _read(x, premix), h_post, sinkhorn(logits, num_iters, hc_eps), h_pre


def post(x: Array, h_res: Array, h_out: Array, h_post: Array) -> Array:
    """y[i] = h_post[i] * h_out + sum over j of h_res[j, i] * x[j]."""
    return _wide(h_post)[..., None] * _wide(h_out)[..., None, :] + _wide(h_res).swapaxes(-1, -2) @ _wide(x)


def evaluate(operator: schema.Operator, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> tuple[Array, ...]:
    """What a node gives for these inputs and attributes."""
    if operator is schema.POST:
        return (post(*inputs),)
    formulas = {schema.PRE: pre, schema.PRE_SINKHORN: pre_sinkhorn, schema.PRE_SINKHORN_PREMIX: pre_sinkhorn_premix}
    formula: Any = formulas[operator]
    return formula(*inputs, **{name: value for name, value in attributes.items() if name != "hc_mult"})
