"""Exports and runs random checkpoints in the layout of DeepSeek-V4-Flash, at its full size.

    python benchmarks/checkpoint.py [--folder DIR] [depth] [widths] [stages]

depth:  five full-size layers with the check, then all 43 from a sparse checkpoint. Needs 42 GiB of disk.
widths: two layers at the released widths with 12 experts, against transformers, and on a long prompt.
stages: a split model against the whole one, in one process and in two.

Every file is deleted afterwards. Exits with status 1 if a target is missed.
"""

import argparse
import collections
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from rich.console import Console
from rich.table import Table

import mhc_onnx
from harness.processes import Finished, watch

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import random_checkpoint

GIB = 2**30
COMMAND = Path(sys.executable).with_name("mhc-onnx")
PREFILL_TOKENS = 1024
DECODED_TOKENS = 16
ROUNDS = 3

PROMPT = """
import sys, numpy, mhc_onnx
ids = numpy.random.default_rng(0).integers(1000, size=(1, int(sys.argv[2])))
assert numpy.isfinite(mhc_onnx.Decoder(mhc_onnx.Session(sys.argv[1], threads=1)).next_logits(ids)).all()
"""
LOGITS = """
import sys, numpy, mhc_onnx
session = mhc_onnx.Session(sys.argv[1], threads=1)
decoder = mhc_onnx.Decoder(session)
ids = numpy.random.default_rng(0).integers(384, size=(1, 300))
logits = [decoder.step(part) for part in numpy.split(ids, [290, 297, 298, 299], 1)]
if session.rank == 0:
    numpy.save(sys.argv[2], numpy.concatenate(logits, 1).astype("float32"))
"""


class Row(NamedTuple):
    case: str
    measured: str
    target: str = ""
    is_met: bool = True


def export(checkpoint: Path, path: Path, *options: str) -> tuple[dict, Finished]:
    finished = watch([COMMAND, "export", checkpoint, path, "--json", *options])
    return json.loads(finished.output), finished


def memory_row(case: str, finished: Finished) -> Row:
    return Row(
        f"{case}: private memory",
        f"{finished.private_bytes / GIB:.2f} GiB",
        "under 4",
        finished.private_bytes < 4 * GIB,
    )


def phases_row(case: str, report: dict) -> Row:
    return Row(f"{case}: seconds", ", ".join(f"{phase} {seconds:.0f}" for phase, seconds in report["seconds"].items()))


def size_of(files: Iterator[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def depth(folder: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        checkpoint = random_checkpoint.write(Path(name, "five"), random_checkpoint.released_config(5))
        five, finished = export(checkpoint, Path(name, "five.onnx"), "--dtype", "bfloat16")
        ratio = size_of(Path(name).glob("five.onnx*")) / size_of(checkpoint.iterdir())
    yield memory_row("5 layers, bfloat16, exported and checked", finished)
    yield Row("5 layers: output over input", f"{ratio:.3f}", "at most 1.1", ratio <= 1.1)
    yield phases_row("5 layers", five)

    checkpoint = random_checkpoint.write(folder / "all", random_checkpoint.released_config(), holes=True)
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a")).save(str(checkpoint / "tokenizer.json"))
    for dtype in ("float32", "bfloat16"):
        path = folder / f"{dtype}.onnx"
        whole, finished = export(checkpoint, path, "--dtype", dtype, "--no-check")
        ratio = whole["seconds"]["tracing"] / five["seconds"]["tracing"]
        counts = list(collections.Counter(site["op_type"] for site in whole["sites"]).values())
        yield memory_row(f"43 layers, {dtype}, exported", finished)
        yield Row("43 layers: tracing, over that of 5", f"{ratio:.2f}", "at most 1.5", ratio <= 1.5)
        yield Row("43 layers: Pre and Post nodes", str(counts), "[86, 86]", counts == [86, 86])
        yield phases_row("43 layers", whole)
        yield memory_row(
            f"43 layers, {dtype}, generating",
            watch([COMMAND, "generate", path, "--prompt", "a", "--max-new-tokens", 4]),
        )


def widths(folder: Path) -> Iterator[Row]:
    import torch
    import transformers

    torch.set_num_threads(1)
    config = random_checkpoint.released_config(2, n_routed_experts=12, compress_ratios=[4, 128], num_hash_layers=0)
    checkpoint = random_checkpoint.write(folder / "fp4", config)
    export(checkpoint, folder / "fp4.onnx", "--dtype", "float32", "--no-check")
    short, long = (watch([sys.executable, "-c", PROMPT, folder / "fp4.onnx", length]) for length in (2048, 16384))
    for kind in ("private", "resident"):
        before, after = (getattr(run, f"{kind}_bytes") / GIB for run in (short, long))
        measured = f"{after / before:.2f} ({after:.2f} and {before:.2f} GiB)"
        yield Row(f"16,384 tokens over 2,048: {kind} memory", measured, "at most 1.5", after / before <= 1.5)

    settings = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, quantization_config=settings
    )
    model.save_pretrained(folder / "float32")
    export(folder / "float32", folder / "float32.onnx", "--dtype", "float32", "--no-check")

    def theirs(implementation: str) -> Callable[[np.ndarray], np.ndarray]:
        model.set_experts_implementation(implementation)
        cache = transformers.DynamicCache(config=model.config)
        return torch.no_grad()(
            lambda ids: model(torch.from_numpy(ids), cache=cache, logits_to_keep=1).logits[:, 0].numpy()
        )

    sessions = {name: mhc_onnx.Session(folder / f"{name}.onnx", threads=1) for name in ("fp4", "float32")}
    peers = {name: lambda name=name: theirs(name) for name in ("eager", "grouped_mm")}
    ours = {name: lambda name=name: mhc_onnx.Decoder(sessions[name]).next_logits for name in sessions}
    times = race(peers | ours)
    for name in ours:
        for phase, target in (("prefill", 1.3), ("decode", 1.5)):
            best = min(times[peer, phase] for peer in peers)
            ratio = best / times[name, phase]
            measured = f"{ratio:.2f}x ({times[name, phase]:.3f} s against {best:.3f} s)"
            yield Row(f"{phase}, experts stored in {name}", measured, f"{target}x", ratio >= target)


def race(starters: dict[str, Callable[[], Callable[[np.ndarray], np.ndarray]]]) -> dict[tuple[str, str], float]:
    """The best CPU seconds of each for the prefill, and for one token after it. All must give the same logits."""
    ids = np.random.default_rng(0).integers(1000, size=(1, PREFILL_TOKENS + DECODED_TOKENS))
    steps = np.split(ids, range(PREFILL_TOKENS, ids.shape[1]), 1)
    times: dict[tuple[str, str], float] = collections.defaultdict(lambda: np.inf)
    last = {}
    for _ in range(ROUNDS):
        for name, start_text in starters.items():
            advance = start_text()
            seconds = []
            for step in steps:
                start = time.process_time()
                last[name] = advance(step)
                seconds.append(time.process_time() - start)
            times[name, "prefill"] = min(times[name, "prefill"], seconds[0])
            times[name, "decode"] = min(times[name, "decode"], float(np.median(seconds[1:])))
    expected, *others = last.values()
    for logits in others:
        np.testing.assert_allclose(logits, expected, atol=1e-3 * np.abs(expected).max())
    return times


def stages(folder: Path) -> Iterator[Row]:
    checkpoint = random_checkpoint.write(folder / "small", random_checkpoint.small_config())
    export(checkpoint, folder / "whole.onnx")
    mhc_onnx.split(folder / "whole.onnx", folder / "stages", stages=2)
    script = folder / "logits.py"
    script.write_text(LOGITS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    watch([sys.executable, script, folder / "whole.onnx", folder / "whole.npy"])
    for case, launcher in (("one process", [sys.executable]), ("two processes", torchrun)):
        watch([*launcher, script, folder / "stages", folder / f"{case}.npy"])
        difference = np.abs(np.load(folder / f"{case}.npy") - np.load(folder / "whole.npy")).max()
        yield Row(f"2 stages in {case}: largest difference", f"{difference:g}", "0", difference == 0)


CASES = {"depth": depth, "widths": widths, "stages": stages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--folder", type=Path, help="where the files go meanwhile (default: the temporary folder)")
    args = parser.parse_args()
    table = Table("case", "measured", "target", "")
    is_met = True
    for case in [CASES[name] for name in args.cases or CASES]:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            for row in case(Path(folder)):
                print(row, file=sys.stderr, flush=True)
                table.add_row(row.case, row.measured, row.target, "" if row.is_met else "MISSED")
                is_met &= row.is_met
    Console(width=140).print(table)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
