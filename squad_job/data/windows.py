"""Holds the windows that an encoder reads: each a question with a stretch of its context."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from squad_job.data.tokens import Frame

# The label of a window whose question nobody has answered, or has an answer that the context lacks.
NO_LABEL = -1
# `question` and `context` point into Windows.tokens. `start` and `end` are positions in the window; 0 is "not here".
WINDOW_ROW = np.dtype(
    [
        ("example", np.int32),
        ("question", np.int64),
        ("question_length", np.int32),
        ("context", np.int64),
        ("context_length", np.int32),
        ("start", np.int32),
        ("end", np.int32),
    ]
)


@dataclass(frozen=True)
class Windows:
    """Holds tokenized windows. Each context is stored once, and a row points at a question and a slice of that."""

    tokens: np.ndarray  # [tokens]: all contexts, then all questions
    spans: np.ndarray  # [context tokens, 2]: character offsets
    rows: np.ndarray  # [windows] of WINDOW_ROW, in the order of the examples
    answer_lengths: np.ndarray  # [examples]: of the first answer in tokens, and 0 for none
    answers_in_no_window: np.ndarray  # the examples whose answers an edge cuts in every window
    cut_questions: np.ndarray  # the examples whose question lost its end
    frame: Frame

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.asarray(self.rows["question_length"] + self.rows["context_length"] + self.frame.size)

    @property
    def are_negative(self) -> np.ndarray:
        """Tells for each window whether it is known to hold no answer."""
        return np.asarray(self.rows["start"] == 0)

    def by_example(self) -> list[range]:
        """Returns the range of each example's windows."""
        bounds = np.searchsorted(self.rows["example"], np.arange(len(self.answer_lengths) + 1)).tolist()
        return list(map(range, bounds, bounds[1:]))

    def loss_terms(self, chosen: np.ndarray) -> int:
        return len(chosen)

    def ids_and_types(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        _, question, question_length, context, context_length, _, _ = self.rows[index].item()
        parts = (
            self.frame.before,
            self.tokens[question : question + question_length],
            self.frame.between,
            self.tokens[context : context + context_length],
            self.frame.after,
        )
        ids = np.concatenate(parts, dtype=np.int32, casting="unsafe")
        return ids, np.repeat(self.frame.types, [len(part) for part in parts])

    def context_of(self, index: int) -> tuple[int, np.ndarray]:
        """Returns the position of the window's first context token, and its context's character spans [tokens, 2]."""
        _, _, question_length, context, context_length, _, _ = self.rows[index].item()
        return context_position(self.frame, question_length), self.spans[context : context + context_length]


def context_position(frame: Frame, question_length: int) -> int:
    return len(frame.before) + question_length + len(frame.between)
