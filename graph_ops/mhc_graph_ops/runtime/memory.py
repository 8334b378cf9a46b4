"""Keeping large weights in their files. The system then pages them in and out, and a model may exceed the memory.

onnxruntime maps external weights, but by default makes two kinds of private copy: it packs each matrix for its
kernels, and it folds the Cast that widens a 16-bit weight.
"""

from __future__ import annotations

import os
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from mhc_graph_ops.graph.traversal import all_nodes, all_tensors

__all__ = ["keep_weights_mapped", "memory_limit"]

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_MOST_BYTES_TO_PACK = 2**30
_SHARE_OF_MEMORY_FOR_WIDENING = 0.25


def keep_weights_mapped(
    model: ir.Model, options: ort.SessionOptions, low_memory: bool | None, share: float
) -> list[str]:
    """Takes a widened model, which may use `share` of the memory. Sets `options`; returns the optimisers to skip."""
    external_bytes = sum(tensor.nbytes for tensor in all_tensors(model) if isinstance(tensor, ir.ExternalTensor))
    if low_memory is False or (low_memory is None and external_bytes <= share * _MOST_BYTES_TO_PACK):
        return []
    options.add_session_config_entry("session.disable_prepacking", "1")
    if low_memory is None and _widened_bytes(model) <= share * _SHARE_OF_MEMORY_FOR_WIDENING * memory_limit():
        return []
    _list_widening_first(model.graph)
    options.enable_mem_pattern = False
    return ["ConstantFolding"]


def _widens_a_weight(node: ir.Node) -> bool:
    source = node.inputs[0] if node.op_type == "Cast" else None
    return source is not None and source.is_initializer()


def _widened_bytes(model: ir.Model) -> int:
    weights = {node.inputs[0] for node in all_nodes(model) if _widens_a_weight(node)}
    return sum(
        4 * weight.const_value.size for weight in weights if weight is not None and weight.const_value is not None
    )


def _list_widening_first(graph: ir.Graph) -> None:
    """Makes each weight be widened just before it is used.

    onnxruntime works back from the outputs, and of a node's inputs it computes first the one that is listed last. A
    Cast that stands next to its MatMul would therefore run before the whole model below it, and so would all others.
    """
    casts = list(filter(_widens_a_weight, graph))
    others = [node for node in graph if not _widens_a_weight(node)]
    graph.remove([*casts, *others])
    graph.extend([*casts, *others])


def memory_limit() -> int:
    """In bytes, within the container's limit if there is one."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    return physical if limit == "max" else min(physical, int(limit))
