"""Expresses the cells of a traced site in terms of the outputs of its new Pre node."""

from __future__ import annotations

from mhc_graph_ops.fusion.recognise.gates import ReadAndWrite, sigmoid_in
from mhc_graph_ops.fusion.recognise.match import Signature
from mhc_graph_ops.fusion.symbolic.algebra import Poly

__all__ = ["PreOutputs"]


class PreOutputs:
    """Starts with h_in, h_post and h_pre. The caller adds h_res, which differs between the nodes."""

    def __init__(self, signature: Signature, gates: ReadAndWrite) -> None:
        self._atoms: dict[int, Poly] = {}
        self._cells: list[tuple[Poly, Poly]] = []
        new = {name: tensor.flat() for name, tensor in signature.outputs.items()}
        self.add_cell(gates.h_in, new["h_in"][0].scaled(gates.h_in_scale))
        for gate, h_post in zip(gates.write, new["h_post"], strict=False):
            self.add_atom(sigmoid_in(gate), h_post.scaled(0.5))
        for gate, h_pre in zip(gates.read, new.get("h_pre", ()), strict=False):
            self.add_cell(gate, h_pre)

    def add_atom(self, fingerprint: int, new: Poly) -> None:
        """Wherever this atom stands alone, `new` takes its place: 0.7 * sigmoid + 1 is 0.35 * h_post + 1."""
        self._atoms[fingerprint] = new

    def add_cell(self, old: Poly, new: Poly) -> None:
        self._cells.append((old, new))

    def express(self, cell: Poly) -> Poly | None:
        sole = cell.sole_atom()
        if sole is not None and sole[0] in self._atoms:
            atom, coefficient = sole
            return self._atoms[atom].scaled(coefficient) + Poly.number(cell.offset)
        return next((new for old, new in self._cells if old.terms == cell.terms), None)
