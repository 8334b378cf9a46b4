"""Applies the rule to what another run computed, with no more runs of the reference than it takes.

1. The reference's own run is compared. Most correct pairs end here.
2. The reference follows the other run: it takes over that run's streams after each site, and its top-k choices. An
   error then shows where it arises and does not add up, and a token that changed expert is judged like any other.
3. The reference runs with simulated rounding, to see how far that alone moves each token.
4. If the other run's choices cannot be seen, as on an NPU, the reference decides every near tie the other way.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from mhc_graph_ops.compare import rule
from mhc_graph_ops.compare.choices import Choice, Chosen, find_choices
from mhc_graph_ops.compare.reruns import Rerun
from mhc_graph_ops.compare.subjects import Arrays, Subject
from mhc_graph_ops.io.tensor_files import is_float

__all__ = ["Evidence", "Judgement", "TokenErrors", "judge"]

# One run may round luckily on a sensitive token, and so understate what rounding can do to it.
_RUNS_WITH_ROUNDING = 3
# Deciding all of a token's near ties the other way moves it at least about as far as deciding one of them does.
_NEAR_TIE_FACTOR = 1.5
_MOST_TOKENS_ON_UNSEEN_TIES = 0.5
_MOST_TIES_TRIED_ALONE = 8


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What the other run computed, under the reference's names and in its shapes."""

    values: Arrays
    streams: Collection[str] = ()  # those of `values` that the reference can take over
    choices: Mapping[Choice, Chosen] = dataclasses.field(default_factory=dict)
    # A token is all of its streams, which in a trained model can differ in size a thousandfold.
    token_widths: Mapping[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class TokenErrors:
    errors: np.ndarray
    tolerances: np.ndarray

    @property
    def is_wrong(self) -> np.ndarray:
        return self.errors > self.tolerances


@dataclasses.dataclass(frozen=True)
class Judgement:
    values: dict[str, TokenErrors]
    choices: dict[Choice, TokenErrors]
    near_ties: int = 0  # choices that differ between two runs that agree
    drift: dict[str, TokenErrors] = dataclasses.field(default_factory=dict)  # `values`, before anything was taken over

    @property
    def passed(self) -> bool:
        return not any(found.is_wrong.any() for found in (*self.values.values(), *self.choices.values()))


def judge(reference: Subject, feeds: Arrays, ours: Arrays, evidence: Evidence, dtype: str) -> Judgement:
    """`ours` is the reference's own run. It is emptied if a later run replaces it, to save its memory."""
    changed = {choice: choice.changed_rows(ours, chosen.indices) for choice, chosen in evidence.choices.items()}
    unexplained = {
        choice: rows & _has_equal_scores(choice, ours, evidence.choices[choice]) for choice, rows in changed.items()
    }
    judgement = _Judge(reference, feeds, evidence, dtype, unexplained).settle(ours)
    near_ties = judgement.near_ties + sum(int(rows.sum()) for rows in changed.values())
    return dataclasses.replace(judgement, near_ties=near_ties if judgement.passed else 0)


def _has_equal_scores(choice: Choice, ours: Arrays, chosen: Chosen) -> np.ndarray:
    """In such a row, rounding cannot be why the two runs chose otherwise: they break ties in different ways."""
    if chosen.scores is None:
        return np.array(False)
    return (choice.score_rows(ours[str(choice.scores.name)]) == choice.score_rows(chosen.scores)).all(-1)


class _Judge:
    def __init__(
        self,
        reference: Subject,
        feeds: Arrays,
        evidence: Evidence,
        dtype: str,
        unexplained: Mapping[Choice, np.ndarray],
    ) -> None:
        self._reference = reference
        self._feeds = feeds
        self._evidence = evidence
        self._dtype = dtype
        self._unexplained = unexplained
        self._their_indices = {str(choice.indices.name): chosen.indices for choice, chosen in evidence.choices.items()}
        self._choices = find_choices(reference.model)
        self._wanted = {*evidence.values, *(str(v.name) for c in self._choices for v in (c.scores, c.indices))}
        self._taken_over: Arrays = {}
        self._rounding_errors: dict[str, list[np.ndarray]] = {name: [] for name in evidence.values}
        self._rounded_scores: dict[Choice, list[np.ndarray]] = {choice: [] for choice in self._choices}

    def settle(self, ours: Arrays) -> Judgement:
        judgement = self._against(ours)
        if judgement.passed or not self._reference.can_be_edited:
            return judgement
        drift = judgement.values
        self._follow(ours)
        judgement = self._against(ours)
        if not judgement.passed and self._may_be_rounding(judgement):
            judgement = self._with_rounding(ours)
        if not judgement.passed:
            judgement = self._with_unseen_ties(ours, judgement)
        return dataclasses.replace(judgement, drift=drift)

    def _against(self, ours: Arrays) -> Judgement:
        usual = rule.usual_tolerance(self._dtype)
        values = {
            name: TokenErrors(self._errors(name, theirs, ours), rule.tolerances(usual, self._rounding_errors[name]))
            for name, theirs in self._evidence.values.items()
        }
        choices = {}
        for choice, chosen in self._evidence.choices.items():
            found = self._judge_choice(choice, choice.index_rows(chosen.indices), ours)
            choices[choice] = TokenErrors(np.where(self._unexplained[choice], np.inf, found.errors), found.tolerances)
        return Judgement(values, choices)

    def _follow(self, ours: Arrays) -> None:
        """Replaces `ours` with a run that takes over the other's streams and choices."""
        self._taken_over = {
            name: self._evidence.values[name].astype(ours[name].dtype) for name in self._evidence.streams
        }
        self._taken_over |= self._their_indices
        if self._taken_over:
            ours.clear()
            ours |= self._run(Rerun(self._reference, self._wanted, self._taken_over))

    def _may_be_rounding(self, judgement: Judgement) -> bool:
        found = [*judgement.values.values(), *judgement.choices.values()]
        has_unseen_choices = len(self._evidence.choices) < len(self._choices)
        return has_unseen_choices or any((each.errors[each.is_wrong] <= rule.MOST_EXCUSED).any() for each in found)

    def _with_rounding(self, ours: Arrays) -> Judgement:
        rerun = Rerun(self._reference, self._wanted, self._taken_over, rounding=self._dtype)
        for _ in range(_RUNS_WITH_ROUNDING):
            self._note_rounding(self._run(rerun), ours)
        return self._against(ours)

    def _with_unseen_ties(self, ours: Arrays, judgement: Judgement) -> Judgement:
        """Excuses a token in two cases:

        1. Deciding all near ties the other way moves it as far. That proves little, so most tokens must be right.
        2. Deciding one of them the other way makes it agree. That serves for a single token, as in decoding.
        """
        wrong = {name: found for name, found in judgement.values.items() if found.is_wrong.any()}
        unseen = [choice for choice in self._choices if choice not in self._evidence.choices]
        unseen = [choice for choice in unseen if is_float(ours[str(choice.scores.name)].dtype)]
        tipped = {str(choice.indices.name): self._tipped(choice, ours) for choice in unseen}
        tipped = {name: indices for name, indices in tipped.items() if (indices != ours[name]).any()}
        if not tipped or not wrong:
            return judgement
        rerun = Rerun(self._reference, list(wrong), self._taken_over | {name: ours[name] for name in tipped})
        is_excused = {name: np.zeros_like(found.is_wrong) for name, found in wrong.items()}
        if all(found.is_wrong.mean() <= _MOST_TOKENS_ON_UNSEEN_TIES for found in wrong.values()):
            other_way = rerun.run(self._feeds, tipped) | tipped
            for name, found in wrong.items():
                reach = _NEAR_TIE_FACTOR * self._errors(name, other_way[name], ours)
                is_excused[name] |= found.errors <= found.tolerances + reach
        else:
            for tie in list(tipped)[:_MOST_TIES_TRIED_ALONE]:
                other_way = rerun.run(self._feeds, {tie: tipped[tie]})
                for name, found in wrong.items():
                    is_excused[name] |= self._errors(name, self._evidence.values[name], other_way) <= found.tolerances
        values = {
            name: TokenErrors(np.where(is_excused[name] & found.is_wrong, 0, found.errors), found.tolerances)
            for name, found in wrong.items()
        }
        most_excused = max(int((is_excused[name] & found.is_wrong).sum()) for name, found in wrong.items())
        return Judgement(judgement.values | values, judgement.choices, most_excused)

    def _errors(self, name: str, actual: np.ndarray, ours: Arrays) -> np.ndarray:
        width = self._evidence.token_widths.get(name)
        shape = (-1, width) if width and actual.size else actual.shape
        return rule.token_errors(actual.reshape(shape), ours[name].reshape(shape))

    def _run(self, rerun: Rerun) -> Arrays:
        """A choice that was taken over is judged as a choice, even if it is an output too."""
        return rerun.run(self._feeds) | self._their_indices

    def _note_rounding(self, rounded: Arrays, ours: Arrays) -> None:
        for name, errors in self._rounding_errors.items():
            if rounded[name].shape == ours[name].shape:  # a shape can depend on values
                errors.append(self._errors(name, rounded[name], ours))
        for choice, scores in self._rounded_scores.items():
            name = str(choice.scores.name)
            if rounded[name].shape == ours[name].shape:
                scores.append(choice.score_rows(rounded[name]))

    def _judge_choice(self, choice: Choice, chosen: np.ndarray, ours: Arrays) -> TokenErrors:
        scores = choice.score_rows(ours[str(choice.scores.name)])
        tolerances = rule.choice_tolerances(self._dtype, scores, self._rounded_scores[choice])
        return TokenErrors(rule.choice_errors(chosen, scores, in_order=choice.is_sorted), tolerances)

    def _tipped(self, choice: Choice, ours: Arrays) -> np.ndarray:
        """The choice's indices, with the runner-up in place of the last winner wherever the two nearly tie."""
        indices = ours[str(choice.indices.name)]
        chosen = choice.index_rows(indices)
        count = chosen.shape[-1]
        ranking = np.argsort(-choice.score_rows(ours[str(choice.scores.name)]), kind="stable")
        if not chosen.size or count == ranking.shape[-1]:
            return indices
        other = np.concatenate([ranking[..., : count - 1], ranking[..., count : count + 1]], -1)
        is_near_tie = ~self._judge_choice(choice, other, ours).is_wrong
        return choice.from_index_rows(np.where(is_near_tie[..., None], other, chosen))
