"""Adds mHC to a pretrained model, trains it a little, saves and reloads it, exports it, and generates with the export.

python examples/retrofit.py [MODEL] [FOLDER]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mhc_onnx
from mhc_onnx.retrofit import add_mhc
from mhc_onnx.torch import export_checkpoint

PROMPT = "The capital of France is"
TEXT = f"{PROMPT} Paris. The river Seine runs through it, and then north-west to the sea."
STEPS = 4


def stream_spread(model, tokens):
    """How far the streams that enter the last layer are from their mean, as a share of that mean's size."""
    with torch.no_grad():
        streams = model(tokens, output_hidden_states=True).hidden_states[-2]
    mean = streams.mean(-2, keepdim=True).expand_as(streams)
    return ((streams - mean).norm() / mean.norm()).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("folder", nargs="?", type=Path, default=Path("with_mhc"))
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    model.requires_grad_(False)  # so that only the new weights are trained
    original = model(tokens).logits

    add_mhc(model)
    change = (model(tokens).logits - original).abs().max() / original.abs().max()
    print(f"Largest change in a logit, over the largest logit: {change:.1e}")
    print(f"Spread of the streams at the start: {stream_spread(model, tokens):.1e}")

    optimiser = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for step in range(STEPS):
        loss = model(tokens, labels=tokens).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        print(f"Loss at step {step}: {loss.item():.3f}")
    print(f"Spread of the streams after training: {stream_spread(model, tokens):.1e}")

    model.save_pretrained(options.folder)
    tokenizer.save_pretrained(options.folder)
    model = AutoModelForCausalLM.from_pretrained(options.folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt.input_ids.shape[1] :]
    print(f"PyTorch says: {tokenizer.decode(reply, skip_special_tokens=True)!r}")

    export_checkpoint(options.folder, options.folder / "model.onnx")
    report = mhc_onnx.generate(
        options.folder / "model.onnx", PROMPT, max_new_tokens=8, sample=False, chat_template=False
    )
    print(f"The export says: {report.text!r}")


if __name__ == "__main__":
    main()
