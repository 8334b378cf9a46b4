import contextlib
import io
import json
from typing import NamedTuple

from mhc_onnx.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def _call_on_one_stack_block(function, *args):
    """Python keeps frames in blocks of 16 KiB, and maps and unmaps one whenever a call crosses a block's end.

    That takes an eighth of the time of torch's deep traces. This frame claims 1 MiB, so it gets a block of 2 MiB, and
    the frames above it fit in the rest.
    """
    return function(*args)


_call_on_one_stack_block.__code__ = _call_on_one_stack_block.__code__.replace(co_stacksize=2**17)


def mhc_onnx_command(*args):
    """Runs the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = _call_on_one_stack_block(main, [str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())
