"""What a checkpoint's generation_config.json asks for."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.text_files import read_settings
from mhc_graph_ops.runtime.sampling import Sampling, require_count

__all__ = ["DEFAULT_NEW_TOKENS", "GenerationConfig"]

# transformers stops after 20, which cuts off most answers.
DEFAULT_NEW_TOKENS = 256

# Settings that would change transformers' text and are not applied here, each with the value that turns it off.
_NOT_APPLIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}
_NOT_APPLIED_IN_SAMPLING: dict[str, object] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
}


class GenerationConfig:
    """Reads the file in `folder`. Without one, every setting has its default."""

    def __init__(self, folder: Path) -> None:
        path = folder / "generation_config.json"
        self._settings = read_settings(path)
        given = {field.name for field in dataclasses.fields(Sampling)} & self._settings.keys()
        ends = self._settings.get("eos_token_id", [])
        self.end_tokens: list[int] = ends if isinstance(ends, list) else [ends]
        # -1 is how vLLM turns top_k off, and some checkpoints have it.
        if self._settings.get("top_k") == -1:
            self._settings["top_k"] = 0
        try:
            self._sampling = Sampling(**{name: self._settings[name] for name in given})
            for token in self.end_tokens:
                require_count("eos_token_id", token, least=0)
            for name in ("max_new_tokens", "max_length"):
                require_count(name, self._settings.get(name, 1), least=1)
            if self._settings.get("do_sample", False) not in (False, True):
                raise MhcError(f"do_sample is {self._settings['do_sample']!r}; it must be true or false.")
        except MhcError as error:
            raise MhcError(f"In '{path}', {error} Correct the file.") from error

    def sampling(
        self,
        sample: bool | None,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        repetition_penalty: float | None,
    ) -> Sampling:
        """The file's settings, with those that are not None in their place."""
        chosen = Sampling(
            temperature=self._sampling.temperature if temperature is None else temperature,
            top_k=self._sampling.top_k if top_k is None else top_k,
            top_p=self._sampling.top_p if top_p is None else top_p,
            repetition_penalty=self._sampling.repetition_penalty if repetition_penalty is None else repetition_penalty,
        )
        implies_sampling = bool(temperature) or top_k is not None or top_p is not None
        if sample is False and implies_sampling:
            raise MhcError("Greedy generation has no use for a temperature, top-k or top-p. Ask for one or the other.")
        if sample is None and not implies_sampling:
            return chosen if self._settings.get("do_sample") else dataclasses.replace(chosen, temperature=0.0)
        if sample is False:
            return dataclasses.replace(chosen, temperature=0.0)
        # The caller asks to sample, which a temperature of 0 in the file must not undo.
        return dataclasses.replace(chosen, temperature=1.0) if chosen.is_greedy and temperature is None else chosen

    def max_new_tokens(self, prompt_length: int) -> int:
        if "max_new_tokens" in self._settings or "max_length" not in self._settings:
            return self._settings.get("max_new_tokens", DEFAULT_NEW_TOKENS)
        max_length = self._settings["max_length"]
        if prompt_length >= max_length:
            raise MhcError(
                f"The prompt has {prompt_length} tokens, and the generation config's max_length is {max_length}. "
                "Shorten the prompt, or say how many new tokens you want."
            )
        return max_length - prompt_length

    def not_applied(self, sampling: Sampling) -> list[str]:
        off = _NOT_APPLIED if sampling.is_greedy else _NOT_APPLIED | _NOT_APPLIED_IN_SAMPLING
        return sorted(name for name, value in self._settings.items() if name in off and value != off[name])
