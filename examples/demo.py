"""Takes a small checkpoint in DeepSeek-V4-Flash's released layout to text on CPU, and to ATC's command line.

    python examples/demo.py [FOLDER] [--soc CHIP]

The weights are random, so the text is nonsense. ATC runs only where CANN is installed, and no NPU is needed.
Exits with status 1 if a check fails.
"""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

import tokenizers

import random_checkpoint
from mhc_onnx import cli


def write_checkpoint(folder):
    """Two layers, one with a sliding window and one with compressed attention too, and a tokenizer of syllables."""
    syllables = [first + vowel + last for first in "bdfgklmnprstvz" for vowel in "aeiou" for last in ("", *"lmns")]
    words = ["<begin>", "<end>", *syllables]
    config = random_checkpoint.small_config(2, compress_ratios=[0, 128], num_hash_layers=1, vocab_size=len(words))
    random_checkpoint.write(folder, config)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def command(*arguments):
    arguments = list(map(str, arguments))
    print(f"\n$ mhc-onnx {shlex.join(arguments)}", flush=True)
    if status := cli.main(arguments):
        sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/demo"), help="default: build/demo")
    parser.add_argument("--soc", default="Ascend910B3", help="default: Ascend910B3")
    args = parser.parse_args()
    checkpoint = args.folder / "checkpoint"
    model = args.folder / "model.onnx"
    stages = args.folder / "stages"

    print(f"Writing a random checkpoint with FP4 experts and FP8 attention to {checkpoint} ...")
    write_checkpoint(checkpoint)
    command("export", checkpoint, model)
    prompt = ("--prompt", "ka ri mon", "--max-new-tokens", 12)
    command("generate", model, *prompt)
    command("split", model, stages, "--stages", 2)
    command("generate", stages, *prompt)

    has_cann = shutil.which("atc") is not None
    dry_run = () if has_cann else ("--dry-run",)
    command("ascend", "compile", model, model.with_suffix(".om"), "--soc", args.soc, *dry_run)
    if not has_cann:
        print("\nCANN is not installed here, so ATC was not run.")


if __name__ == "__main__":
    main()
