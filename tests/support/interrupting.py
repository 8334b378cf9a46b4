"""Runs a command in a process of its own, and interrupts it just before a chosen step on the file system."""

import contextlib
import fcntl
import functools
import itertools
import multiprocessing
import os
import sys
from signal import Signals
from typing import NamedTuple

from support.cli import mhc_onnx_command

# Each process starts as a copy of one that has imported these.
_PRELOADED = ["mhc_onnx._api", "mhc_onnx.cli", "mhc_onnx.ascend", "pytest", "rich.progress", "rich.table"]


class Interruption(NamedTuple):
    event: str  # one of Python's audit events, such as "os.rename"
    occurrence: int
    signal: Signals | None = None
    commands: tuple[list[str], ...] = ()  # these run from start to end, as other processes could have


def run_interrupted(root, command, interruption):
    """Returns the exit status, and whether the command got as far as that step. It runs in the folder `root`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    was_reached = context.RawValue("b")
    process = context.Process(target=_run, args=(root, command, interruption, was_reached))
    process.start()
    process.join()
    return process.exitcode, bool(was_reached.value)


def _run(root, command, interruption, was_reached):
    os.chdir(root)
    sys.addaudithook(functools.partial(_watch, root, interruption, itertools.count(1), was_reached))
    status = mhc_onnx_command(*command).status
    sys.exit(0 if status == 2 else status)  # a refusal is as good as success, and a traceback gives 1


def _watch(root, interruption, count, was_reached, event, arguments):
    if was_reached.value or event != interruption.event:
        return
    if event == "open" and not os.path.realpath(str(arguments[0])).startswith(str(root)):
        return
    if next(count) < interruption.occurrence:
        return
    was_reached.value = True
    if interruption.signal is not None:
        os.kill(os.getpid(), interruption.signal)
    elif _is_any_locked(root):  # another writer would wait, so it gets its turn at a later step
        was_reached.value = False
    else:
        for command in interruption.commands:
            mhc_onnx_command(*command)


def _is_any_locked(root):
    with contextlib.ExitStack() as stack:
        for folder, _, _ in os.walk(root):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False
