"""How the `ascend` commands print their reports."""

from __future__ import annotations

import argparse
import collections
import re
import shlex
from typing import TYPE_CHECKING

from mhc_onnx.cli.grouping import Row, grouped, join_names, print_rows
from mhc_onnx.cli.options import with_flags
from mhc_onnx.cli.output import counted, format_bytes, print_line, print_table, print_unfolded

if TYPE_CHECKING:
    from mhc_onnx import ascend

__all__ = ["print_check", "print_compilation", "print_selftest"]

_MOST_REMARKS = 4


def print_check(report: ascend.Report, args: argparse.Namespace) -> None:
    has_reasons = any(node.problems for node in report.nodes)
    headers = ["node", "operator", report.chip.name, *(["why"] if has_reasons else [])]
    rows = [
        Row(node.name or "(unnamed)", _cells(node, args.verbose)[: len(headers) - 1], _is_unfused(node))
        for node in report.nodes
    ]
    print_rows(headers, rows, verbose=args.verbose, max_lines=8)
    refused = [node for node in report.nodes if node.outcome == "no kernel"]
    _print_remarks([*_remedies(refused, args.verbose), *report.obstacles], args)
    _print_remarks([f"Warning: {warning}" for warning in _warnings(report, args.verbose)], args)
    print_line(_verdict(report, len(refused)) + _unchecked(report))


def _is_unfused(node: ascend.Verdict) -> bool:
    return node.outcome in ("no kernel", "lowered")


def _cells(node: ascend.Verdict, verbose: bool) -> list[object]:
    reasons = [_limit(problem) if verbose else f"{problem.what} is {problem.value}" for problem in node.problems]
    return [node.op_type, node.outcome, reasons]


def _limit(problem: ascend.Problem) -> str:
    return f"{problem.what} is {problem.value}; allowed: {problem.allowed}"


def _remedies(refused: list[ascend.Verdict], verbose: bool) -> list[str]:
    """Each remedy once, with all that it mends."""
    mended: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for problem in (problem for node in refused for problem in node.problems):
        source = f", by {problem.source}" if verbose else ""
        mended[problem.remedy][f"({_limit(problem)}{source})"] = None
    return [f"Remedy {join_names(list(causes), verbose=verbose)}: {remedy}" for remedy, causes in mended.items()]


def _warnings(report: ascend.Report, verbose: bool) -> list[str]:
    warnings = []
    if report.without_plugin:
        counts = join_names([f"{name} ({count})" for name, count in report.without_plugin.items()], verbose=verbose)
        warnings.append(f"no ATC plugin is known for {counts}. Your release may still have one.")
    warnings += report.warnings
    for old, new in report.renamed_inputs.items():
        warnings.append(f"ATC's options cannot carry the name '{old}'; in the ATC copy that input is '{new}'.")
    return warnings


def _print_remarks(remarks: list[str], args: argparse.Namespace) -> None:
    """Remarks that differ only in a quoted name are printed once."""
    groups = [[remark] for remark in remarks] if args.verbose else grouped(remarks, _without_names)
    shown = groups if args.verbose else groups[:_MOST_REMARKS]
    for first, *rest in shown:
        print_line(with_flags(first, args) + (f" ({len(rest):,} more like this.)" if rest else ""))
    if hidden := sum(map(len, groups[len(shown) :])):
        print_line(f"... and {hidden:,} more. --verbose shows them all.")


def _without_names(remark: str) -> str:
    return re.sub(r"(?<!\w)'[^']*'(?!\w)", "", remark)


def _verdict(report: ascend.Report, refused: int) -> str:
    chip = f"{report.chip.name} ({report.chip.family})"
    if not report.nodes:
        outcome = "No obstacle was found in the standard operators" if report.passed else "Failed"
        return f"{outcome}: there is no mHC node to check for {chip}."
    lowered = sum(node.outcome == "lowered" for node in report.nodes)
    fused = len(report.nodes) - refused - lowered
    if report.passed and not fused:
        return f"Passed, but no mHC node reaches a kernel on {chip}: all {lowered:,} will be lowered."
    rest = f", and {lowered:,} will be lowered" if lowered else ""
    others = ", but see the obstacles above" if report.obstacles else ""
    outcome = "Passed" if report.passed else "Failed"
    return f"{outcome}: {fused:,} of {len(report.nodes):,} mHC nodes reach a kernel on {chip}{rest}{others}."


def _unchecked(report: ascend.Report) -> str:
    count = sum(report.without_plugin.values())
    return f" {counted(count, 'node')} could not be checked, for want of a known plugin." if count else ""


def print_compilation(result: ascend.Compilation, args: argparse.Namespace) -> None:
    print_check(result.check, args)
    if result.memory:
        largest = max(result.memory, key=lambda estimate: estimate.total)
        subject = "The largest stage" if len(result.memory) > 1 else "It"
        room = "" if largest.device is None else f" of the NPU's {format_bytes(largest.device)}"
        print_line(f"{subject} needs about {format_bytes(largest.total)}{room}.")
    for step in result.steps:
        print_unfolded(step)
    if result.output is not None:
        _print_output(result, args.verbose)
    if result.test_data is not None:
        _print_test_data(result.test_data, args)


def _print_output(result: ascend.Compilation, verbose: bool) -> None:
    if verbose:
        print_unfolded(f"Ran {shlex.join(result.command)}")
    host = f" It runs only on {result.host} hosts." if result.host else ""
    print_line(f"Wrote '{result.output}', which holds {_count(result.fused_operators)}.{host}")
    if not result.passed:
        print_line(f"Failed: it should hold {_count(result.expected_operators)}. ATC's output is beside the model.")


def _count(operators: dict[str, int]) -> str:
    return " and ".join(f"{count:,} {name}" for name, count in operators.items()) or "no fused operator"


def _print_test_data(data: ascend.ReferenceData, args: argparse.Namespace) -> None:
    moved = "" if data.earlier is None else f" The files of an earlier run are now in '{data.earlier}'."
    print_line(f"Wrote test data in '{args.test_data}'.{moved}")
    if data.ais_bench is None:
        print_line(f"{data.why_no_ais_bench} Use `mhc-onnx compare` on the model and its compiled form instead.")
    else:
        print_unfolded(f"On the NPU, run {shlex.join(data.ais_bench)}")


def print_selftest(report: ascend.SelftestReport, args: argparse.Namespace) -> None:
    print_line(", ".join([report.chip.name, *(f"{name} {version}" for name, version in report.versions.items())]))
    if report.plugin_problem is not None:
        print_line(f"Failed: {report.plugin_problem}")
        return
    print_line("The plugin builds and loads.")
    print_table(["operator", "type", "compiles", "agrees with CPU", "largest error"], map(_trial_row, report.trials))
    failed = [trial for trial in report.trials if trial.problem is not None]
    for first, *rest in grouped(failed, lambda trial: trial.problem):
        others = f" and {len(rest)} more" if rest else ""
        print_line(with_flags(f"{first.operator} in {first.type}{others}: {first.problem}", args))
    if report.why_not_run is not None:
        print_line(f"Nothing was run: {report.why_not_run}")
    if failed:
        print_line(f"Failed: {len(failed)} of {counted(len(report.trials), 'trial')}. Please report all of the above.")
    else:
        print_line(f"Passed{'' if report.why_not_run is None else ', as far as compiling'}.")


def _trial_row(trial: ascend.NodeTrial) -> list[str]:
    answers = {True: "yes", False: "NO", None: "not run"}
    error = f"{max(trial.errors.values()):.1e}" if trial.errors else ""
    return [trial.operator, trial.type, answers[trial.compiled], answers[trial.agrees], error]
