"""mhc-onnx fuse and mhc-onnx lower"""

from __future__ import annotations

import argparse

import mhc_onnx
from mhc_onnx.cli.findings import add_fusion_options, print_findings, strict_status, summarise_findings
from mhc_onnx.cli.grouping import join_names
from mhc_onnx.cli.options import Commands, add_command
from mhc_onnx.cli.output import format_bytes, print_json, print_line, print_table


def register(commands: Commands) -> None:
    summary = "replace mHC, however it is spelled, with fused nodes"
    parser = add_command(commands, "fuse", _fuse, summary, example="fuse model.onnx fused.onnx --strict")
    _add_files(parser)
    add_fusion_options(parser)

    summary = "replace fused nodes and experts with standard operators"
    _add_files(add_command(commands, "lower", _lower, summary, example="lower fused.onnx standard.onnx"))


def _add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN.onnx", help="an .onnx file, or a folder of stages")
    parser.add_argument("target", metavar="OUT.onnx", help="may be IN.onnx")
    parser.add_argument("--no-check", dest="check", action="store_false", help="write even if onnx.checker objects")


def _fuse(args: argparse.Namespace) -> int:
    report = mhc_onnx.fuse(
        args.source,
        args.target,
        approximate=args.approximate,
        inline_functions=args.inline_functions,
        check=args.check,
    )
    if args.json:
        print_json(report)
    else:
        print_findings(report.findings, args)
        _print_changes(report, args.verbose)
        print_line(summarise_findings(report.findings, "Fused", "left", has_nodes=report.fully_fused))
        print_line(f"Wrote '{args.target}' in {report.seconds:.1f} s.")
    return strict_status(report.fully_fused, report.findings, args)


def _lower(args: argparse.Namespace) -> int:
    report = mhc_onnx.lower(args.source, args.target, check=args.check)
    if args.json:
        print_json(report)
    else:
        _print_changes(report, args.verbose)
        print_line(f"Wrote '{args.target}' in {report.seconds:.1f} s.")
    return 0


def _print_changes(report: mhc_onnx.ConversionReport, verbose: bool) -> None:
    """The operators whose count has changed: ours each in a row, and the others, unless `verbose`, in one."""
    before = report.before
    after = report.after
    names = sorted({*before.operators, *after.operators})
    changed = [name for name in names if before.operators.get(name) != after.operators.get(name)]
    ours = [name for name in changed if name.startswith("Mhc")]
    others = [name for name in changed if name not in ours]
    others.sort(key=lambda name: -abs(before.operators.get(name, 0) - after.operators.get(name, 0)))

    def row(op_types: list[str]) -> list[object]:
        counts = (sum(side.operators.get(name, 0) for name in op_types) for side in (before, after))
        return [join_names(op_types, verbose=False), *(f"{count:,}" for count in counts)]

    rows = [row([name]) for name in (ours + others if verbose else ours)]
    if others and not verbose:
        rows.append(row(others))
    rows.append(["all nodes", f"{before.nodes:,}", f"{after.nodes:,}"])
    rows.append(["weights", format_bytes(before.weight_bytes), format_bytes(after.weight_bytes)])
    rows.append(["opset", before.opset, after.opset])
    print_table(["", "before", "after"], rows)
