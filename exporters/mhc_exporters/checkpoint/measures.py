"""The rule for "agrees" on torch tensors of shape [B,S,...]: each token's error, beside its tolerance."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mhc_graph_ops.compare import rule

__all__ = ["Measure", "length_errors", "measure_choice", "measure_gate", "measure_output", "measure_weighted_sum"]


@dataclasses.dataclass(frozen=True)
class Measure:
    value: str  # what was compared, in the report's words
    errors: Tensor  # [B,S]
    tolerances: Tensor

    @classmethod
    def of(cls, value: str, errors: np.ndarray, tolerances: np.ndarray | float) -> Measure:
        """Where a token has several rows, such as groups of experts, the one nearest to failing stands for it."""
        limits = np.broadcast_to(tolerances, errors.shape).reshape(*errors.shape[:2], -1)
        errors = errors.reshape(limits.shape)
        worst = (errors / limits).argmax(2, keepdims=True)
        return cls(value, *(torch.from_numpy(np.take_along_axis(each, worst, 2)[..., 0]) for each in (errors, limits)))


def length_errors(actual: Tensor, expected: Tensor) -> Tensor:
    return torch.from_numpy(rule.length_errors(_tokens(actual), _tokens(expected)))


def measure_output(
    value: str,
    actual: Tensor,
    exact: Tensor,
    rounded: Sequence[Tensor],
    dtype: torch.dtype,
    layer_input: Tensor | None = None,
) -> Measure:
    """`rounded` are from the reference's runs with rounding. `layer_input` is for a residual layer's output."""
    expected = _tokens(exact)
    added_to = None if layer_input is None else _tokens(layer_input)
    errors, *rounding_errors = (rule.token_errors(_tokens(run), expected, added_to) for run in (actual, *rounded))
    return Measure.of(value, errors, rule.tolerances(rule.usual_tolerance(_name(dtype)), rounding_errors))


def measure_weighted_sum(value: str, actual: Tensor, exact: Tensor) -> Measure:
    """For what our nodes compute in float32 and round once to the type of `actual`."""
    errors = rule.length_errors(_tokens(actual), _tokens(exact))
    return Measure.of(value, errors, rule.weighted_sum_tolerance(_name(actual.dtype)))


def measure_gate(value: str, actual: Tensor, exact: Tensor, *, is_sinkhorn: bool = False) -> Iterator[Measure]:
    yield Measure.of(value, rule.gate_errors(_tokens(actual), _tokens(exact)), rule.GATE_TOLERANCE)
    if is_sinkhorn:
        errors = rule.column_sum_errors(_tokens(actual), _tokens(exact))
        yield Measure.of(f"{value}, in its column sums", errors, rule.COLUMN_SUM_TOLERANCE)


def measure_choice(chosen: Tensor, scores: Tensor, rounded: Sequence[Tensor], dtype: torch.dtype) -> Measure:
    """`chosen` is [B,S,groups,k], and the scores are [B,S,groups,candidates]. One that is ruled out scores -inf."""
    exact, *noisy = (run.float().numpy() for run in (scores, *rounded))
    errors = rule.choice_errors(chosen.numpy(), exact)
    return Measure.of("a top-k choice", errors, rule.choice_tolerances(_name(dtype), exact, noisy))


def _tokens(tensor: Tensor) -> np.ndarray:
    return tensor.detach().flatten(2).float().numpy()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
