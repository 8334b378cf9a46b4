"""mhc-onnx generate"""

import argparse
import re
import sys

from mhc_graph_ops.commands.generate import GenerateReport, generate
from mhc_graph_ops.runtime.generation_config import DEFAULT_NEW_TOKENS
from mhc_onnx.cli.options import Commands, add_command
from mhc_onnx.cli.output import as_text, print_json

# Control codes but for tab and newline, and the marks that reorder a line. Joiners stay: emoji and Persian need them.
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def register(commands: Commands) -> None:
    parser = add_command(commands, "generate", _run, "generate text on CPU")
    parser.add_argument("model", metavar="MODEL", help="a file from `export`, or a folder from `split`")
    parser.add_argument("--prompt", metavar="TEXT", required=True)
    parser.add_argument("--no-chat-template", action="store_true", help="continue the prompt as it is")
    parser.add_argument("--tokenizer", metavar="FOLDER", help="default: the one that `export` kept beside the model")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one per core")
    group = parser.add_argument_group("choosing tokens", "The defaults are those of the model's generation config.")
    group.add_argument("--max-new-tokens", type=int, metavar="N", help=f"{DEFAULT_NEW_TOKENS} if it sets no limit")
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
        report = generate(
            args.model,
            args.prompt,
            max_new_tokens=args.max_new_tokens,
            sample=args.sample,
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            repetition_penalty=args.repetition_penalty,
            seed=args.seed,
            chat_template=not args.no_chat_template,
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


def _summary(report: GenerateReport) -> list[str]:
    form = "with" if report.used_chat_template else "without"
    method = "greedy" if report.seed is None else f"sampled with seed {report.seed}"
    decode_rate = report.decode_tokens_per_second
    speed = "" if decode_rate is None else f" at {_rate(decode_rate)}"
    prefill = f"{_tokens(len(report.prompt_tokens))} at {_rate(report.prefill_tokens_per_second)}"
    lines = [f"Prefill: {prefill}, {form} a chat template.", f"Decode: {_tokens(len(report.tokens))}{speed}, {method}."]
    if report.stopped_by == "length":
        lines.append("The text was cut off at the limit. For more, raise --max-new-tokens.")
    if report.not_applied:
        lines.append(f"Not applied, although the generation config asks for it: {', '.join(report.not_applied)}.")
    return lines


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count:,} tokens"


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.2f} tokens/s"
