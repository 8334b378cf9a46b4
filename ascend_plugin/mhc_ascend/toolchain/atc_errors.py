"""Finding the cause and the remedy in the output of an ATC that failed.

The line with the error code may say nothing, and the cause then follows it:

    E19999: Internal error!
    E19999[PID: 7] 2026-08-21-15:14:44.123.456 (E19999):  op dtype is not same[FUNC:Verify][FILE:a.cc][LINE:9]
    TraceBack (most recent call last):
           Verifying Equal_3 failed.
"""

from __future__ import annotations

import re

__all__ = ["explain"]

_CODE = re.compile(r"\bE[A-Z\d]\d{4}\b")
_SAYS_NOTHING = re.compile(r"\w{6}: (Internal error|Inner Error)!?|TraceBack .*|\(exit status \d+\)")
_PROCESS_AND_SOURCE = re.compile(r"\[PID: \d+\] ?(\d{4}-[\d:.-]+ )?|\[(FUNC|FILE|LINE):[^\]]*\]")
_QUOTED_LINES = 3
_QUOTED_CHARACTERS = 400

_NO_PLUGIN = (
    "ATC has no plugin for an operator. For a standard one, see the list that `ascend check` prints. For an mHC one, "
    "the plugin did not load: set ASCEND_SLOG_PRINT_TO_STDOUT=1 and add --log=info to `atc_arguments` to see why."
)
_NO_OPERATOR = (
    "The installed operator package lacks an operator. Install the package for this chip from CANN 9.1.0 or later, "
    "or run `mhc-onnx lower` first."
)
_NO_KERNEL = (
    "An operator has no kernel for this chip, type or shape. Check that the chip's operator package is installed. If "
    "it is a standard operator that lacks only the type, add --precision_mode=allow_fp32_to_fp16 to `atc_arguments`, "
    "and compare the outputs."
)
_EXPLANATIONS = {
    "E10001": "An option has a value that ATC does not take. Check `soc`, `input_shapes` and `atc_arguments`.",
    "E10501": _NO_OPERATOR,
    "E13009": "Two nodes share a name after a plugin expanded one of them. Rename the node that ATC mentions.",
    "E13010": _NO_PLUGIN,
    "E16002": _NO_PLUGIN,
    "E16005": "This ATC refuses the model's opset imports. Compile only the copy that `ascend prepare` writes.",
    "E19010": _NO_PLUGIN,
    "EZ0501": _NO_OPERATOR,
    "EZ3002": _NO_KERNEL,
    "EZ3003": _NO_KERNEL,
}


def explain(log: str) -> str:
    """Our plugin's reason if it gave one, then ATC's own words, then what the known error codes mean."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    from_plugin = [line for line in lines if line.startswith("mhc-onnx plugin:")][:1]
    meanings = dict.fromkeys(_EXPLANATIONS[code] for code in _CODE.findall(log) if code in _EXPLANATIONS)
    return " ".join([*from_plugin, f"It said: [{_own_words(lines)}]", *meanings])


def _own_words(lines: list[str]) -> str:
    """The lines from the first error code on. A crash has no code, and its last lines say the most."""
    start = next((index for index, line in enumerate(lines) if _CODE.search(line)), None)
    if start is None:
        quoted = lines[-_QUOTED_LINES:]
    else:
        telling = [line for line in lines[start:] if not _SAYS_NOTHING.fullmatch(line)]
        quoted = telling[:_QUOTED_LINES] or [lines[start]]
    return " / ".join(" ".join(_PROCESS_AND_SOURCE.sub(" ", line).split())[:_QUOTED_CHARACTERS] for line in quoted)
