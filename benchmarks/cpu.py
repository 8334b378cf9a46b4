"""Times our kernels through onnxruntime and PyTorch, beside their peers and the hardware's floor.

    python benchmarks/cpu.py [GROUP ...] [--width 4096] [--rounds 30] [--no-peers] [--plot FILE] [--earlier COMMIT]

Each row is one interleaved run. docs/performance.md explains the method.
"""

import argparse
import ctypes
import dataclasses
import functools
import itertools
import logging
import os
import re
import statistics
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch
from torch import bfloat16, float16, float32

import mhc_onnx
from harness import chart, in_torch
from harness.earlier import library_at
from harness.floors import floor, limits
from harness.peers import peers
from harness.sessions import Call, chain, ours, post_then_pre, through_session
from harness.timing import CORES, contenders, interleave, stopwatch
from harness.workloads import Workload
from mhc_graph_ops.ops.schema import POST
from mhc_graph_ops.ops.schema import PRE_SINKHORN as PRE
from mhc_graph_ops.progress import progress
from mhc_onnx.cli.output import print_table

PAIRS = 86  # DeepSeek-V4-Flash has 43 layers of two
POOL_SPIN_SECONDS = 0.05  # after a run, onnxruntime's idle threads keep their cores busy for a while
SAME_SPEED = 0.97  # two timings of the same code differ by a few percent
LIBC = ctypes.CDLL(None)


@dataclasses.dataclass(frozen=True)
class Row:
    case: str
    seconds: float
    share: float | None = None  # the floor's time over ours
    peer: str = ""
    speedup: float | None = None  # the fastest peer's time over ours
    remark: str = ""
    target: str = ""
    met: bool | None = None

    def cells(self) -> list[str]:
        return [
            self.case,
            f"{self.seconds * 1e6:,.1f}",
            f"{self.share:.0%}" if self.share else "",
            f"{self.speedup:.1f}x {self.peer}" if self.speedup else self.remark,
            self.target,
            {True: "met", False: "missed", None: ""}[self.met],
        ]


def name(workload: Workload, remark: str = "") -> str:
    parts = ["Pre" if workload.is_pre else "Post", str(workload.dtype).removeprefix("torch."), f"T={workload.tokens}"]
    return " ".join([*parts, remark]).strip()


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@dataclasses.dataclass
class Benchmark:
    """Each method that GROUPS names yields some rows of the table."""

    width: int
    rounds: int
    with_peers: bool
    isa: str = dataclasses.field(default_factory=mhc_onnx.instruction_set)
    skipped_peers: dict[str, str] = dataclasses.field(default_factory=dict)

    def prefill(self) -> Iterator[Row]:
        for operator, targets in ((PRE, [(6, 0.85), (6, 0.85), (4, 0.75)]), (POST, [(3, 0.9), (3, 0.9), (2, 0.9)])):
            for dtype, (speedup, share) in zip((bfloat16, float16, float32), targets, strict=True):
                yield self._against_peers(Workload(operator, dtype, 1024, self.width), speedup, share)

    def decode(self) -> Iterator[Row]:
        for tokens in (1, 16):
            for dtype in (bfloat16, float32):
                yield self._against_peers(Workload(PRE, dtype, tokens, self.width), 1, 0.85)

    def streams(self) -> Iterator[Row]:
        for operator in (PRE, POST):
            for dtype in (bfloat16, float32):
                yield self._against_floor(Workload(operator, dtype, 1024, 5120, streams=8), self.isa, "N=8 D=5120")

    def avx2(self) -> Iterator[Row]:
        for operator in (PRE, POST) if "avx2" in mhc_onnx.available_instruction_sets() else ():
            for dtype in (bfloat16, float32):
                yield self._against_floor(Workload(operator, dtype, 1024, self.width), "avx2", "AVX2")

    def threads(self) -> Iterator[Row]:
        for operator in (PRE, POST) if len(CORES) > 1 else ():
            for tokens in (1, 16, 64, 1024):
                yield self._on_two_threads(Workload(operator, bfloat16, tokens, self.width))

    def phi(self) -> Iterator[Row]:
        for dtype in (bfloat16, float32):
            for tokens in (1, 1024):
                usual = Workload(PRE, dtype, tokens, self.width)
                calls = {"usual": ours(usual), "exact": ours(dataclasses.replace(usual, phi_dtype=bfloat16))}
                seconds = self._time(calls | {"fed": ours(usual, feed_phi=True)})
                for kind, label in (("exact", "bfloat16 phi"), ("fed", "phi fed")):
                    gain = seconds["usual"] / seconds[kind]
                    row = Row(name(usual, label), seconds[kind], remark=f"{gain:.2f}x a constant float32 phi")
                    has_target = kind == "exact" and dtype == bfloat16
                    yield dataclasses.replace(row, target="1.6x", met=gain >= 1.6) if has_target else row

    def pair(self) -> Iterator[Row]:
        for dtype in (bfloat16, float32):
            pre = Workload(PRE, dtype, 1024, self.width)
            seconds = self._time({"pair": post_then_pre(pre), "pre": ours(pre)})
            cost = seconds["pair"] / seconds["pre"]
            remark = f"{cost:.2f} of Pre's time"
            yield Row(f"Post, {name(pre)}", seconds["pair"], remark=remark, target="1.25", met=cost <= 1.25)

    def sizes(self) -> Iterator[Row]:
        for operator in (PRE, POST):
            for tokens, width, base_tokens in ((1023, self.width + 3, 1024), (40000, self.width, 4000)):
                other, base = (
                    Workload(operator, bfloat16, tokens, width),
                    Workload(operator, bfloat16, base_tokens, self.width),
                )
                seconds = self._time({"other": ours(other), "base": ours(base)}, 2 if tokens > 10000 else self.rounds)
                cost = seconds["other"] / (tokens * width) / (seconds["base"] / (base_tokens * self.width))
                yield Row(
                    name(other, f"D={width}"),
                    seconds["other"],
                    remark=f"{cost:.2f} of T={base_tokens}'s time per value",
                )

    def memory(self) -> Iterator[Row]:
        for operator in (PRE, POST):
            growth = []
            for tokens in (1000, 40000):
                workload = Workload(operator, bfloat16, tokens, 512)
                watch = stopwatch(ours(workload))
                LIBC.malloc_trim(0)  # so that scratch memory must come from the system
                Path("/proc/self/clear_refs").write_text("5")  # resets the peak
                before, seconds = resident_bytes("VmRSS"), watch()
                growth.append((resident_bytes("VmHWM") - before) // 1024)
            remark = f"scratch {growth[1]} KiB; {growth[0]} KiB at T=1000"
            # The kernel counts resident pages in batches.
            yield Row(
                name(workload, "D=512"), seconds, remark=remark, target="no growth", met=growth[1] <= growth[0] + 256
            )

    def chain(self) -> Iterator[Row]:
        for tokens in (1, 16, 512):
            pre, post = (Workload(operator, bfloat16, tokens, self.width) for operator in (PRE, POST))
            watches = limits(pre, self.isa, label="pre ", phis=PAIRS) | limits(post, self.isa, label="post ")
            seconds = interleave(watches | {"ours": stopwatch(chain(pre, PAIRS))}, self.rounds if tokens < 512 else 3)
            least = floor(seconds, "pre ") + PAIRS * floor(seconds, "post ")
            remark = f"{seconds['ours'] / PAIRS * 1e6:,.0f} us a pair"
            yield Row(f"{PAIRS} pairs bfloat16 T={tokens}", seconds["ours"], least / seconds["ours"], remark=remark)

    def pytorch(self) -> Iterator[Row]:
        for dtype in (bfloat16, float32):
            yield self._in_torch(Workload(PRE, dtype, 512, self.width), backward=False, least_speedup=3.5)
            yield self._in_torch(Workload(PRE, dtype, 1, self.width), backward=False, least_speedup=3)

    def training(self) -> Iterator[Row]:
        for dtype in (bfloat16, float32):
            pre = Workload(PRE, dtype, 512, self.width)
            row = self._in_torch(pre, backward=True, least_speedup=3)
            yield row
            kept = in_torch.kept_bytes(pre) / pre.inputs[0].nbytes
            yield Row(row.case, row.seconds, remark=f"keeps {kept:.2f} times x", target="1.5", met=kept <= 1.5)

    def token(self) -> Iterator[Row]:
        for operator, most in ((PRE, 1.6), (POST, 3)):
            workload = Workload(operator, bfloat16, 1, self.width)
            seconds = self._time({"run": through_session(workload), "bound": ours(workload)})
            cost = seconds["run"] / seconds["bound"]
            remark = f"{cost:.2f} of IOBinding's time"
            yield Row(name(workload, "Session.run"), seconds["run"], remark=remark, target=f"{most}", met=cost <= most)
        if len(CORES) == 1:
            return
        pre = Workload(PRE, bfloat16, 1, self.width)
        watches = {"one": stopwatch(chain(pre, PAIRS)), "two": stopwatch(chain(pre, PAIRS, threads=2), threads=2)}
        watches |= limits(pre, self.isa, 1, "one ", PAIRS) | limits(pre, self.isa, 2, "two ", PAIRS)
        seconds = interleave(watches, self.rounds, pauses={"two": POOL_SPIN_SECONDS})
        gain = seconds["one"] / seconds["two"]
        remark = f"{gain:.2f}x one thread; a bare read, {floor(seconds, 'one ') / floor(seconds, 'two '):.2f}x"
        case = f"{PAIRS} pairs bfloat16 T=1 2 threads"
        yield Row(case, seconds["two"], remark=remark, target="1.4x", met=gain >= 1.4)

    def against_earlier(self, commit: str) -> Iterator[Row]:
        with library_at(commit) as library:
            for workload, isa, label in self._kernel_cases():
                # Where memory falls in the cache is worth several percent. So the outputs are shared, and each side
                # gets three packed copies of phi.
                node = functools.partial(ours, workload, isa=isa, outputs=workload.empty_outputs())
                sides = {"now": None, "then": library}
                calls = {f"{side} {copy}": node(library=sides[side]) for copy in range(3) for side in sides}
                # A best time may come from one quiet moment that the other side missed, so turns are paired.
                rounds = [self._time(calls, 1) for _ in range(self.rounds)]
                gains = [seconds[f"then {copy}"] / seconds[f"now {copy}"] for seconds in rounds for copy in range(3)]
                gain = statistics.median(gains)
                best = min(seconds["now 0"] for seconds in rounds)
                remark = f"{gain:.2f}x the speed at {commit}"
                yield Row(name(workload, label), best, remark=remark, target="1x", met=gain >= SAME_SPEED)

    def _kernel_cases(self) -> Iterator[tuple[Workload, str, str]]:
        """Each with an instruction set and a label."""
        for operator, dtype in itertools.product((PRE, POST), (bfloat16, float16, float32)):
            large = Workload(operator, dtype, 1024, self.width)
            yield large, self.isa, ""
            if dtype == float16:
                continue
            yield from ((dataclasses.replace(large, tokens=tokens), self.isa, "") for tokens in (1, 16))
            yield Workload(operator, dtype, 1024, 5120, streams=8), self.isa, "N=8 D=5120"
            if "avx2" in mhc_onnx.available_instruction_sets():
                yield large, "avx2", "AVX2"
        for tokens in (1, 1024):
            yield Workload(PRE, bfloat16, tokens, self.width, phi_dtype=bfloat16), self.isa, "bfloat16 phi"

    def _in_torch(self, pre: Workload, backward: bool, least_speedup: float) -> Row:
        watches = {key: stopwatch(call) for key, call in in_torch.contestants(pre, backward, self.with_peers).items()}
        own = {"ours": watches.pop("ours")}
        rivals = contenders(watches)
        post = dataclasses.replace(pre, operator=POST)
        floors = {} if backward else limits(pre, self.isa, label="pre ") | limits(post, self.isa, label="post ")
        seconds = interleave(rivals | own | floors, self.rounds)
        share = None if backward else (floor(seconds, "pre ") + floor(seconds, "post ")) / seconds["ours"]
        case = f"PyTorch {name(pre, 'and back' if backward else '').replace('Pre', 'pair')}"
        if not rivals:
            return Row(case, seconds["ours"], share)
        best = min(rivals, key=seconds.__getitem__)
        speedup = seconds[best] / seconds["ours"]
        peer = best.partition("/")[0]
        return Row(
            case,
            seconds["ours"],
            share,
            peer=peer,
            speedup=speedup,
            target=f"{least_speedup}x",
            met=speedup >= least_speedup,
        )

    def _time(self, calls: dict[str, Call], rounds: int | None = None) -> dict[str, float]:
        return interleave({key: stopwatch(call) for key, call in calls.items()}, rounds or self.rounds)

    def _against_floor(self, workload: Workload, isa: str, label: str) -> Row:
        seconds = interleave(limits(workload, isa) | {"ours": stopwatch(ours(workload, isa=isa))}, self.rounds)
        share = floor(seconds) / seconds["ours"]
        return Row(name(workload, label), seconds["ours"], share, target="70%", met=share >= 0.7)

    def _against_peers(self, workload: Workload, least_speedup: float, least_share: float) -> Row:
        calls, skipped = peers(workload) if self.with_peers else ({}, {})
        self.skipped_peers |= {f"{name(workload)}, {peer}": why for peer, why in skipped.items()}
        rivals = contenders({peer: stopwatch(call) for peer, call in calls.items()})
        seconds = interleave(rivals | limits(workload, self.isa) | {"ours": stopwatch(ours(workload))}, self.rounds)
        share = floor(seconds) / seconds["ours"]
        row = Row(name(workload), seconds["ours"], share, target=f"{least_share:.0%}", met=share >= least_share)
        if not rivals:
            return row
        best = min(rivals, key=seconds.__getitem__)
        speedup = seconds[best] / seconds["ours"]
        target, met = f"{row.target}, {least_speedup}x", row.met and speedup >= least_speedup
        return dataclasses.replace(row, peer=best.partition("/")[0], speedup=speedup, target=target, met=met)

    def _on_two_threads(self, workload: Workload) -> Row:
        # Where a session's phi falls in the cache is worth several percent at one token, so each side gets three.
        alone = {f"alone {copy}": stopwatch(ours(workload)) for copy in range(3)}
        shared = {f"shared {copy}": stopwatch(ours(workload, threads=2), threads=2) for copy in range(3)}
        watches = limits(workload, self.isa, 1, "one ") | limits(workload, self.isa, 2, "two ") | alone | shared
        seconds = interleave(watches, self.rounds, pauses=dict.fromkeys(shared, POOL_SPIN_SECONDS))
        seconds |= {"one": min(seconds[key] for key in alone), "two": min(seconds[key] for key in shared)}
        one, two = (floor(seconds, f"{key} ") / seconds[key] for key in ("one", "two"))
        gain = seconds["one"] / seconds["two"]
        target, met = (f"{one - 0.1:.0%}", two >= one - 0.1) if workload.tokens >= 64 else ("1x", gain >= SAME_SPEED)
        return Row(
            name(workload, "2 threads"), seconds["two"], two, remark=f"{gain:.2f}x one thread", target=target, met=met
        )


GROUPS = (
    "prefill",
    "decode",
    "streams",
    "avx2",
    "threads",
    "phi",
    "pair",
    "sizes",
    "memory",
    "chain",
    "pytorch",
    "training",
    "token",
)


def prepare_process() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    logging.getLogger("torch").setLevel(logging.ERROR)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    # A heap that keeps its pages; otherwise torch pays page faults on each large output and looks far slower.
    for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX, M_TRIM_THRESHOLD
        LIBC.mallopt(option, value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--width", type=int, default=4096, help="D, a multiple of 32")
    parser.add_argument("--rounds", type=int, default=30, help="more steady the figures on a busy machine")
    parser.add_argument("--no-peers", action="store_true", help="compiling the peers takes most of a first run")
    parser.add_argument("--plot", type=Path, help="draw the rows that have peers; needs matplotlib")
    parser.add_argument("--earlier", metavar="COMMIT", help="time the kernels against those of this commit instead")
    options = parser.parse_args()
    if not set(options.groups) <= set(GROUPS):
        parser.error(f"choose groups from {', '.join(GROUPS)}")
    if options.width < 32 or options.width % 32 or options.rounds < 1:
        parser.error("--width must be a positive multiple of 32, and --rounds at least 1")

    prepare_process()
    benchmark, rows = Benchmark(options.width, options.rounds, not options.no_peers), []
    groups = options.groups or (() if options.earlier else GROUPS)
    if options.earlier:
        with progress(f"Timing against {options.earlier}"):
            rows += benchmark.against_earlier(options.earlier)
    with progress("Timing", len(groups)) as advance:
        for group in groups:
            rows += getattr(benchmark, group)()
            advance(1)
    title = f"{benchmark.isa}, N=4, D={options.width}, one thread"
    print(f"{title}, unless a row says otherwise")
    print_table(["case", "microseconds", "of floor", "against", "target", ""], (row.cells() for row in rows))
    for peer, why in benchmark.skipped_peers.items():
        print(f"Not timed: {peer}: {why}", file=sys.stderr)
    bars = {
        row.case: (1 / row.share, row.speedup / row.share, row.peer)
        for row in rows
        if row.share and row.speedup and not row.case.startswith("PyTorch")
    }
    if options.plot and bars:
        chart.draw(bars, title, options.plot)


if __name__ == "__main__":
    main()
