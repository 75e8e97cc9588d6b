"""The results of a model that writes its answers: EM and F1, and also BLEU and ROUGE."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

from squad_job.evaluation.decoding import Answer
from squad_job.evaluation.results import Results
from squad_job.runtime.files import write_json, write_json_lines
from squad_job.runtime.plugins import import_extra

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
_ROUGE = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}


@dataclass(frozen=True, kw_only=True)
class GeneratedResults(Results):
    prompts: Sequence[str]
    n_best: Sequence[Sequence[tuple[str, float]]]  # each question's texts with their probabilities, best first

    @cached_property
    def answers(self) -> list[Answer]:
        return [Answer(text, None, None, 0, 0, probability) for (text, probability), *_ in self.n_best]

    def _task_scores(self) -> dict[str, float]:
        """Over the questions that have an answer."""
        answerable = [example for example in self.examples if example.answers]
        truths = [[answer.text for answer in example.answers] for example in answerable]
        return overlap_scores([self.texts[example.id] for example in answerable], truths) if answerable else {}

    def _write_details(self, folder: Path, prefix: str) -> None:
        n_best = {
            example.id: [{"text": text, "probability": probability} for text, probability in own]
            for example, own in zip(self.examples, self.n_best, strict=True)
        }
        write_json(folder / f"{prefix}_nbest_predictions.json", n_best)
        lines = (
            {
                "id": example.id,
                "prompt": prompt,
                "label": example.answers[0].text if example.answers else "" if example.labelled else None,
                "predict": answer.text,
            }
            for example, prompt, answer in zip(self.examples, self.prompts, self.answers, strict=True)
        )
        _, underscore, set_name = prefix.partition("_")
        write_json_lines(folder / f"generated{underscore}{set_name}_predictions.jsonl", lines)


def import_scorers() -> list[Any]:
    return [
        import_extra(name, "generative", "Scoring written answers")
        for name in ("sacrebleu", "rouge_score.rouge_scorer")
    ]


def overlap_scores(predictions: list[str], truths: list[list[str]]) -> dict[str, float]:
    """In percent: the corpus's BLEU-4, and the mean of each question's best ROUGE F1."""
    sacrebleu, rouge = import_scorers()
    has_chinese = any(_HAN.search(truth) for own in truths for truth in own)
    bleu = sacrebleu.BLEU(tokenize="zh" if has_chinese else "13a", force=True)
    scorer = rouge.RougeScorer(list(_ROUGE.values()), tokenizer=_AnyScript())
    marks = [scorer.score_multi(own, prediction) for prediction, own in zip(predictions, truths, strict=True)]
    return {"bleu_4": bleu.corpus_score(predictions, list(zip_longest(*truths))).score} | {
        name: 100 * sum(mark[kind].fmeasure for mark in marks) / len(marks) for name, kind in _ROUGE.items()
    }


class _AnyScript:
    """rouge-score's own tokenizer drops all but ASCII letters and digits. On ASCII, this one gives the same words."""

    def tokenize(self, text: str) -> list[str]:
        kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower())
        return _HAN.sub(r" \g<0> ", kept).split()
