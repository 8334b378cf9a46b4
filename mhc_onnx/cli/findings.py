"""Fusion on the command line: its options, and its findings as `fuse`, `inspect` and `export` print them."""

from __future__ import annotations

import argparse
import collections
import sys
from collections.abc import Sequence

import mhc_onnx
from mhc_onnx.cli.grouping import Note, print_notes
from mhc_onnx.cli.options import add_strict, with_flags

__all__ = ["add_fusion_options", "count_operators", "print_findings", "strict_status", "summarise_findings"]


def add_fusion_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--approximate", action="store_true", help="also fuse sites whose epsilons are nearly ours")
    parser.add_argument("--inline-functions", action="store_true", help="inline local functions, to reach their sites")
    add_strict(parser)


def count_operators(op_types: Sequence[str]) -> str:
    """Such as "86 MhcPreSinkhorn and 86 MhcPost"."""
    counts = sorted(collections.Counter(op_types).items(), reverse=True)
    return " and ".join(f"{count:,} {op_type}" for op_type, count in counts)


def print_findings(findings: Sequence[mhc_onnx.Finding], args: argparse.Namespace, max_lines: int = 10) -> None:
    """Prints the sites that were not fused exactly, and why."""
    worst_of_all = max((finding.worst_error or 0.0 for finding in findings), default=0.0)
    notes = []
    for finding in findings:
        reason = with_flags(finding.reason, args)
        if finding.verdict == "left":
            notes.append(Note(f"Left alone: {finding.op_type} at node", finding.node, reason))
        elif finding.verdict == "approximated":
            # Each site has its own error, which would keep equal sites apart.
            error = finding.worst_error if args.verbose else worst_of_all
            text = f"{reason} Worst error found: {error:.1e}."
            notes.append(Note("Approximated:", finding.node, text, is_problem=False))
    print_notes(notes, verbose=args.verbose, max_lines=max_lines)


def summarise_findings(findings: Sequence[mhc_onnx.Finding], fused: str, left: str, *, has_nodes: bool) -> str:
    """One sentence, with the verbs `fused` and `left`: "Fused 86 MhcPost, and left 86 MhcPreSinkhorn alone"."""
    if not findings:
        return "There is nothing more to fuse." if has_nodes else "No mHC site was found."
    done = count_operators([finding.op_type for finding in findings if finding.verdict != "left"])
    not_done = count_operators([finding.op_type for finding in findings if finding.verdict == "left"])
    return f"{fused} {done or 'nothing'}" + (f", and {left} {not_done} alone." if not_done else ".")


def strict_status(fully_fused: bool, findings: Sequence[mhc_onnx.Finding], args: argparse.Namespace) -> int:
    if fully_fused or not args.strict:
        return 0
    cause = "not every site is fused" if findings else "the model has no mHC site"
    sys.stdout.flush()  # so that the verdict follows the report in a log
    print(f"FAILED under --strict: {cause}.", file=sys.stderr)
    return 1
