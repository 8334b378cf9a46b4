"""What fusion found, as `fuse`, `inspect` and `export` print it."""

from __future__ import annotations

import argparse
import collections
from collections.abc import Sequence

import mhc_onnx
from mhc_onnx.cli.grouping import Note, print_notes
from mhc_onnx.cli.options import with_flags

__all__ = ["count_operators", "print_findings"]


def count_operators(op_types: Sequence[str]) -> str:
    """Such as "86 MhcPreSinkhorn and 86 MhcPost"."""
    return " and ".join(f"{count:,} {op_type}" for op_type, count in collections.Counter(op_types).items())


def print_findings(findings: Sequence[mhc_onnx.Finding], args: argparse.Namespace) -> None:
    """Prints the sites that were not fused exactly, and why."""
    errors = [finding.worst_error or 0.0 for finding in findings if finding.verdict == "approximated"]
    notes = []
    for finding in findings:
        reason = with_flags(finding.reason, args)
        if finding.verdict == "left":
            notes.append(Note(f"Left alone: {finding.op_type} at node", finding.node, reason))
        elif finding.verdict == "approximated":
            # Each site has its own error, which would keep equal sites apart.
            error = finding.worst_error if args.verbose else max(errors)
            notes.append(Note("Approximated:", finding.node, f"{reason} Worst error found: {error:.1e}.", False))
    print_notes(notes, verbose=args.verbose)
