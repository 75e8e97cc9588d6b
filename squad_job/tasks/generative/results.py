"""Scores a generative model's answers by EM and F1, and also by BLEU and ROUGE."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from squad_job.evaluation.predictions import Answer, Prediction
from squad_job.evaluation.results import Results
from squad_job.runtime.files import write_json_lines
from squad_job.runtime.plugins import import_extra

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
_ROUGE = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}


@dataclass(frozen=True, kw_only=True)
class GeneratedResults(Results):
    task: str = "generative"
    candidate_fields = ("text", "probability")
    by_question = (*Results.by_question, "prompts")

    prompts: Sequence[str]

    def _task_scores(self) -> dict[str, float]:
        """Computes BLEU and ROUGE over the questions that have an answer."""
        answerable = [example for example in self.examples if example.answers]
        truths = [[answer.text for answer in example.answers] for example in answerable]
        return overlap_scores([self.texts[example.id] for example in answerable], truths) if answerable else {}

    def _write_details(self, folder: Path, prefix: str) -> None:
        lines = (
            {
                "id": example.id,
                "prompt": prompt,
                "label": example.answers[0].text if example.answers else "" if example.labelled else None,
                "predict": self.texts[example.id],
            }
            for example, prompt in zip(self.examples, self.prompts, strict=True)
        )
        _, underscore, set_name = prefix.partition("_")
        write_json_lines(folder / f"generated{underscore}{set_name}_predictions.jsonl", lines)


def prediction_of(texts: Iterable[tuple[str, float]]) -> Prediction:
    """Makes a prediction from a question's generated texts and their log-probabilities, best first."""
    n_best = [Answer(text, None, None, log / 2, log / 2, math.exp(log)) for text, log in texts]
    return Prediction(n_best, -math.inf if n_best[0].text else math.inf)  # No threshold applies.


def import_scorers() -> list[Any]:
    modules = ("sacrebleu", "rouge_score.rouge_scorer")
    return [import_extra(name, "generative", "Scoring generated answers") for name in modules]


def overlap_scores(predictions: list[str], truths: list[list[str]]) -> dict[str, float]:
    """Returns the corpus's BLEU-4, and the mean of each question's best ROUGE F1, in percent."""
    sacrebleu, rouge = import_scorers()
    has_chinese = any(_HAN.search(truth) for own in truths for truth in own)
    bleu = sacrebleu.BLEU(tokenize="zh" if has_chinese else "13a", force=True)
    scorer = rouge.RougeScorer(list(_ROUGE.values()), tokenizer=_AnyScript())
    rows = [scorer.score_multi(own, prediction) for prediction, own in zip(predictions, truths, strict=True)]
    return {"bleu_4": bleu.corpus_score(predictions, list(zip_longest(*truths))).score} | {
        name: 100 * sum(scores[kind].fmeasure for scores in rows) / len(rows) for name, kind in _ROUGE.items()
    }


class _AnyScript:
    """Tokenizes any script, as rouge-score's tokenizer drops all but ASCII. On ASCII, the two give the same words."""

    def tokenize(self, text: str) -> list[str]:
        kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower())
        return _HAN.sub(r" \g<0> ", kept).split()
