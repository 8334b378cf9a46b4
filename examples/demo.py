"""Takes a small checkpoint in DeepSeek-V4-Flash's released layout to text on CPU, and to ATC's command line.

    python examples/demo.py [FOLDER] [--soc CHIP]

The weights are random, so the text is nonsense. ATC runs only where CANN is installed, and no NPU is needed.
Exits with status 1 if a check fails.
"""

import argparse
import logging
import shutil
import sys
from collections import Counter
from pathlib import Path

import tokenizers

import mhc_onnx
import random_checkpoint
from mhc_onnx.torch import export_checkpoint

PROMPT = "ka ri mon"


def write_checkpoint(folder):
    """Two layers, one with a sliding window and one with compressed attention too, and a tokenizer of syllables."""
    syllables = [first + vowel + last for first in "bdfgklmnprstvz" for vowel in "aeiou" for last in ("", *"lmns")]
    words = ["<begin>", "<end>", *syllables]
    config = random_checkpoint.small_config(2, compress_ratios=[0, 128], num_hash_layers=1, vocab_size=len(words))
    random_checkpoint.write(folder, config)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def generate(model):
    report = mhc_onnx.generate(model, PROMPT, max_new_tokens=12)
    print(f"{model} continues {PROMPT!r} with {report.text.strip()!r}.")
    return report.tokens


def compile_for_ascend(model, soc):
    """Without CANN, a dry run checks the model against the chip and gives the commands that would compile it."""
    has_cann = shutil.which("atc") is not None
    result = mhc_onnx.ascend.compile(model, model.with_suffix(".om"), soc, max_length=256, dry_run=not has_cann)
    for (op_type, outcome), count in Counter((node.op_type, node.outcome) for node in result.check.nodes).items():
        print(f"{count} {op_type} on {soc}: {outcome}.")
    if not result.passed:
        sys.exit(f"The model did not pass. For the check's report, run: mhc-onnx ascend check {model} --soc {soc}")
    if has_cann:
        print(f"Wrote {result.output}.")
    else:
        print("CANN is not installed here, so ATC was not run. These commands would compile the model:")
        print(*result.steps, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/demo"), help="default: build/demo")
    parser.add_argument("--soc", default="Ascend910B3", help="default: Ascend910B3")
    args = parser.parse_args()
    checkpoint = args.folder / "checkpoint"
    model = args.folder / "model.onnx"
    stages = args.folder / "stages"
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("mhc_onnx").setLevel(logging.INFO)  # shows the progress

    print(f"1. Writing a random checkpoint with FP4 experts and FP8 attention to {checkpoint}.")
    write_checkpoint(checkpoint)

    print("\n2. Exporting it, and checking each layer against transformers.")
    report = export_checkpoint(checkpoint, model)  # raises if the check fails
    print(f"{model} has {report.nodes:,} nodes, of which {len(report.sites)} are mHC nodes.")
    tokens = generate(model)

    print("\n3. Splitting it into two stages, which must give the same text.")
    mhc_onnx.split(model, stages, stages=2)
    if generate(stages) != tokens:
        sys.exit("The stages gave another text.")

    print("\n4. Compiling it for Ascend.")
    compile_for_ascend(model, args.soc)


if __name__ == "__main__":
    main()
