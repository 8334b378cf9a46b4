import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

from mhc_graph_ops.runtime.sampling import Sampling


def expected_probabilities(sampling, logits, earlier):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
    ]
    scores = torch.tensor(logits.astype(np.float64))[None]
    return transformers.LogitsProcessorList(steps)(torch.tensor([earlier]), scores).softmax(-1)[0].numpy()


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 1.0])
@pytest.mark.parametrize("top_k", [0, 1, 7, 500])
@pytest.mark.parametrize(("temperature", "penalty"), [(1.0, 1.0), (0.6, 1.4), (2.5, 0.7)])
def test_probabilities_are_those_of_transformers(temperature, penalty, top_k, top_p):
    random = np.random.default_rng(0)
    sampling = Sampling(temperature, top_k, top_p, penalty)
    for _ in range(5):
        logits = random.normal(0, 2, 100).astype(np.float32)
        earlier = random.integers(100, size=60).tolist()
        expected = expected_probabilities(sampling, logits, earlier)
        np.testing.assert_allclose(sampling.probabilities(logits, earlier), expected, rtol=1e-12)


def test_top_k_keeps_every_token_that_ties_as_in_transformers():
    logits = np.array([3, 1, 2, 2, 0], ml_dtypes.bfloat16)
    sampling = Sampling(top_k=2)
    np.testing.assert_allclose(sampling.probabilities(logits, [0]), expected_probabilities(sampling, logits, [0]))


def test_draws_follow_the_probabilities():
    random = np.random.default_rng(0)
    draws = [Sampling(top_k=3).choose(np.log([0.1, 0.4, 0.05, 0.3]), [0], random) for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(draws) / 4000, [0.125, 0.5, 0, 0.375], atol=0.03)


@pytest.mark.filterwarnings("error")
def test_a_tiny_temperature_takes_the_best_token():
    assert Sampling(temperature=1e-320).choose(np.array([1.0, 50.0, -3.0]), [0], np.random.default_rng(0)) == 1
