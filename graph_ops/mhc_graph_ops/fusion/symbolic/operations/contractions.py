"""Operations for matrix products, however they are spelled."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.symbolic.operations.operation import Kind, Labels, NodeReader, Operation
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor, contract, elementwise

__all__ = ["DESCRIBERS"]


def _contraction(operands: Sequence[ir.Value], labels: Sequence[Labels]) -> Operation:
    kind = Kind.PRODUCT if len(operands) > 1 else Kind.SUM
    return Operation(kind, operands, lambda *tensors: contract(tensors, labels[:-1], labels[-1]), labels)


def _matmul(reader: NodeReader) -> Operation:
    left, right = (len(reader.facts.shape(value)) for value in reader.inputs)
    rows = ["i"] if left > 1 else []
    columns = ["j"] if right > 1 else []
    labels: list[Labels] = [
        [*range(2 - left, 0), *rows, "k"],
        [*range(2 - right, 0), "k", *columns],
        [*range(2 - max(left, right), 0), *rows, *columns],
    ]
    return _contraction(reader.inputs, labels)


def _gemm(reader: NodeReader) -> Operation:
    labels = ["ki" if reader.flag("transA") else "ik", "jk" if reader.flag("transB") else "kj"]
    alpha = reader.attribute("alpha", 1.0)
    beta = reader.attribute("beta", 1.0)

    def run(left: SymbolicTensor, right: SymbolicTensor, addend: SymbolicTensor | None = None) -> SymbolicTensor:
        product = contract([left, right], labels, "ij").map(lambda cell: cell.scaled(alpha))
        return product if addend is None else elementwise(lambda a, b: a + b.scaled(beta), product, addend)

    addends = ["ij"[2 - len(reader.facts.shape(value)) :] for value in reader.inputs[2:]]
    return Operation(Kind.PRODUCT, reader.inputs, run, [*labels, *addends, "ij"])


def _conv(reader: NodeReader) -> Operation:
    kernel = reader.facts.shape(reader.inputs[1])[2:]
    if {*kernel, *reader.attribute("strides", ()), reader.attribute("group", 1)} != {1} or any(
        reader.attribute("pads", ())
    ):
        raise NoMatchError("is not a plain 1x1 convolution", reached=Reached.OPERATOR)
    places = range(len(kernel))
    labels: list[Labels] = [["b", "k", *places], ["m", "k", *places], ["m"]]
    result: Labels = ["b", "m", *places]

    def run(data: SymbolicTensor, weight: SymbolicTensor, bias: SymbolicTensor | None = None) -> SymbolicTensor:
        product = contract([data, weight], labels[:2], result)
        return product if bias is None else elementwise(operator.add, product, contract([bias], labels[2:], result))

    return Operation(Kind.PRODUCT, reader.inputs, run, [*labels[: len(reader.inputs)], result])


def _einsum(reader: NodeReader) -> Operation:
    def spell(term: str, rank: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    terms, arrow, result = reader.attribute("equation", "").replace(" ", "").partition("->")
    ranks = [len(reader.facts.shape(value)) for value in reader.inputs]
    labels = list(itertools.starmap(spell, zip(terms.split(","), ranks, strict=True)))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    batch = {label for own in labels for label in own if isinstance(label, int)}
    rank = len(result.replace("...", "")) + (len(batch) if "..." in result else 0)
    return _contraction(reader.inputs, [*labels, spell(result, rank)])


DESCRIBERS: dict[str, Callable[[NodeReader], Operation]] = {
    "Conv": _conv,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
}
