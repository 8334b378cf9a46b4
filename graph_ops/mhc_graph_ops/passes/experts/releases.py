"""Which onnxruntime releases run the operators that experts are written with."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.passes.experts import calls, moe_form, qmoe_form

__all__ = ["require_runtime"]

# Found by running the wheels. Earlier ones refuse the nodes on loading. The Loop forms run on 1.20.
_FIRST_WITH_FP4 = (1, 32)
_FIRST_WITH_MOE = (1, 23, 1)


def require_runtime(model: ir.Model, version: tuple[int, ...]) -> None:
    """Raises MhcError if onnxruntime `version`, such as (1, 22), cannot run the model's experts on CPU."""
    needs: list[tuple[tuple[int, ...], str]] = []
    for node in all_nodes(model):
        if (node.domain, node.op_type) == (qmoe_form.DOMAIN, "QMoE") and qmoe_form.has_fp4_weights(node):
            needs.append((_FIRST_WITH_FP4, "FP4"))
        elif (node.domain, node.op_type) == (calls.DOMAIN, moe_form.NAME):
            needs.append((_FIRST_WITH_MOE, "float32"))
    first, kind = max(needs, default=((), ""))
    if version < first[: len(version)]:
        raise MhcError(
            f"The model's {kind} experts need onnxruntime {_dotted(first)} or later, and this is {_dotted(version)}. "
            "Upgrade it, or expand the experts to standard operators with `mhc-onnx lower`."
        )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
