"""mhc-onnx generate"""

from __future__ import annotations

import argparse
import re
import sys

import mhc_onnx
from mhc_onnx.cli.options import Commands, add_command, add_threads
from mhc_onnx.cli.output import as_text, counted, print_json

# Control codes but for tab and newline, and the marks that reorder a line. Joiners stay: emoji and Persian need them.
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def register(commands: Commands) -> None:
    example = 'generate model.onnx --prompt "Why is the sky blue?"'
    parser = add_command(commands, "generate", _run, "generate text, on CPU or from an .om on NPUs", example=example)
    parser.add_argument("model", metavar="MODEL", help="the output of `export`, `split` or `ascend compile`")
    parser.add_argument("--prompt", metavar="TEXT", required=True)
    parser.add_argument(
        "--no-chat-template", dest="chat_template", action="store_false", help="continue the prompt as it is"
    )
    parser.add_argument("--tokenizer", metavar="FOLDER", help="default: the one that `export` kept beside the model")
    add_threads(parser)
    group = parser.add_argument_group("choosing tokens", "The defaults are those of the model's generation config.")
    group.add_argument("--max-new-tokens", type=int, metavar="N", help="the most tokens to generate")
    mode = group.add_mutually_exclusive_group()
    mode.add_argument("--greedy", dest="sample", action="store_const", const=False, help="take the likeliest token")
    mode.add_argument("--sample", action="store_const", const=True, help="draw at random; the next three imply it")
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    group.add_argument("--top-k", type=int, metavar="K", help="0 keeps every token")
    group.add_argument("--top-p", type=float, metavar="P", help="1 keeps every token")
    group.add_argument("--repetition-penalty", type=float, metavar="R", help="1 is none")
    group.add_argument("--seed", type=int, metavar="N", help="default: a new one, which is reported")


class _TextPrinter:
    def __init__(self) -> None:
        self._is_mid_line = False

    def write(self, piece: str) -> None:
        text = _CONTROL_CODE.sub(lambda code: as_text(code[0]), piece)
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
        self._is_mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self._is_mid_line:
            self.write("\n")


def _run(args: argparse.Namespace) -> int:
    printer = _TextPrinter()
    try:
        report = mhc_onnx.generate(
            args.model,
            args.prompt,
            max_new_tokens=args.max_new_tokens,
            sample=args.sample,
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            repetition_penalty=args.repetition_penalty,
            seed=args.seed,
            chat_template=args.chat_template,
            tokenizer=args.tokenizer,
            threads=args.threads,
            on_text=None if args.json else printer.write,
        )
    finally:
        printer.end_line()
    if report.rank != 0:
        return 0
    if args.json:
        print_json(report)
    else:
        print(*_summary(report), sep="\n", file=sys.stderr)  # stdout is for the text alone
    return 0


def _summary(report: mhc_onnx.GenerateReport) -> list[str]:
    form = "with" if report.used_chat_template else "without"
    method = "greedy" if report.seed is None else f"sampled with seed {report.seed}"
    decode_rate = report.decode_tokens_per_second
    speed = "" if decode_rate is None else f" at {_rate(decode_rate)}"
    prefill = f"{counted(len(report.prompt_tokens), 'token')} at {_rate(report.prefill_tokens_per_second)}"
    decode = f"{counted(len(report.tokens), 'token')}{speed}"
    lines = [f"Prefill: {prefill}, {form} a chat template.", f"Decode: {decode}, {method}."]
    if report.stopped_by == "length":
        lines.append("The text was cut off at the limit. For more, raise --max-new-tokens.")
    if report.stopped_by == "full_cache":
        lines.append("The model's cache is full. For more, compile it with a larger --max-length.")
    if report.not_applied:
        lines.append(f"Not applied, although the generation config asks for it: {', '.join(report.not_applied)}.")
    return lines


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.2f} tokens/s"
