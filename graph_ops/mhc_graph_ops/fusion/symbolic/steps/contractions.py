"""Steps for matrix products, however they are spelled."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.symbolic.steps.step import Call, Kind, Labels, Step
from mhc_graph_ops.fusion.symbolic.tensors import Tensor, contract, elementwise

__all__ = ["BUILDERS"]


def _contraction(operands: Sequence[ir.Value], labels: Sequence[Labels]) -> Step:
    kind = Kind.PRODUCT if len(operands) > 1 else Kind.SUM
    return Step(kind, operands, lambda *tensors: contract(tensors, labels[:-1], labels[-1]), labels)


def _matmul(call: Call) -> Step:
    left, right = (len(call.facts.shape(value)) for value in call.inputs)
    rows, columns = ["i"] * (left > 1), ["j"] * (right > 1)
    labels: list[Labels] = [
        [*range(2 - left, 0), *rows, "k"],
        [*range(2 - right, 0), "k", *columns],
        [*range(2 - max(left, right), 0), *rows, *columns],
    ]
    return _contraction(call.inputs, labels)


def _gemm(call: Call) -> Step:
    labels = ["ki" if call.flag("transA") else "ik", "jk" if call.flag("transB") else "kj"]
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)

    def run(left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
        product = contract([left, right], labels, "ij").map(lambda cell: cell.scaled(alpha))
        return product if addend is None else elementwise(lambda a, b: a + b.scaled(beta), product, addend)

    addends = ["ij"[2 - len(call.facts.shape(value)) :] for value in call.inputs[2:]]
    return Step(Kind.PRODUCT, call.inputs, run, [*labels, *addends, "ij"])


def _conv(call: Call) -> Step:
    kernel = call.facts.shape(call.inputs[1])[2:]
    if {*kernel, *call.attribute("strides", ()), call.attribute("group", 1)} != {1} or any(call.attribute("pads", ())):
        raise NoMatchError("is not a plain 1x1 convolution", progress=Progress.OPERATOR)
    places = range(len(kernel))
    labels: list[Labels] = [["b", "k", *places], ["m", "k", *places], ["m"]]
    result: Labels = ["b", "m", *places]

    def run(data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = contract([data, weight], labels[:2], result)
        return product if bias is None else elementwise(operator.add, product, contract([bias], labels[2:], result))

    return Step(Kind.PRODUCT, call.inputs, run, [*labels[: len(call.inputs)], result])


def _einsum(call: Call) -> Step:
    def spell(term: str, rank: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    terms, arrow, result = call.attribute("equation").replace(" ", "").partition("->")
    ranks = [len(call.facts.shape(value)) for value in call.inputs]
    labels = list(itertools.starmap(spell, zip(terms.split(","), ranks, strict=True)))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    batch = {label for own in labels for label in own if isinstance(label, int)}
    rank = len(result.replace("...", "")) + (len(batch) if "..." in result else 0)
    return _contraction(call.inputs, [*labels, spell(result, rank)])


BUILDERS: dict[str, Callable[[Call], Step]] = {
    "Conv": _conv,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
}
