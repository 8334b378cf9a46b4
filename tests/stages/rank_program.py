"""What each of two ranks does under torchrun. It saves what it saw as rank0.pickle or rank1.pickle."""

import os
import pickle
from pathlib import Path

import numpy as np

from mhc_onnx import Decoder, MhcError, Session
from support.cli import mhc_onnx_command
from support.staged_models import decode, first_feeds, token_ids

RANK = int(os.environ["RANK"])


def error_of(call, *args):
    try:
        call(*args)
    except MhcError as error:
        return str(error)
    return None


def own_text(session):
    return session.run(["logits"], first_feeds(token_ids(seed=RANK)))[0]


def main():
    seen = {}
    # Before any process group exists.
    seen["file"] = own_text(Session("float32.onnx"))
    seen["undistributed"] = own_text(Session("float32", distributed=False))

    session = Session("float32")
    feeds = first_feeds(token_ids())
    seen["rank"] = session.rank
    seen["broadcast"] = session.broadcast(10 + RANK)
    seen["names"] = [value.name for value in session.get_inputs() + session.get_outputs()]
    seen["defaults"] = [value.name for value in session.get_overridable_initializers()]
    seen["different inputs"] = error_of(own_text, session)
    seen["missing input"] = error_of(session.run, None, {} if RANK == 1 else feeds)
    for layer in (0, 3):
        seen[f"bad cache {layer}"] = error_of(session.run, None, feeds | {f"past_key_values.{layer}.key": np.zeros(1)})
    seen["wrong count"] = error_of(Session, "three")
    seen["broken stage"] = error_of(Session, "broken")

    # After all those errors, the ranks must still be in step.
    seen["float32"] = decode(Decoder(session, batch_size=2))
    seen["bfloat16"] = decode(Decoder(Session("bfloat16"), batch_size=2))
    seen["run"] = mhc_onnx_command("run", "float32", "-o", f"run{RANK}.npz")

    if RANK == 0:
        seen["peer gone"] = error_of(session.run, None, feeds)
    Path(f"rank{RANK}.pickle").write_bytes(pickle.dumps(seen))


main()
