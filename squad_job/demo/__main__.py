"""Teaches a SQuAD model to read a harbour office's shorthand. Flags override the settings."""

import sys

from squad_job.cli.program import run_as_program, started
from squad_job.config import Config
from squad_job.config.flags import Parser
from squad_job.config.given import given_settings, overridden
from squad_job.data.examples import Example
from squad_job.demo.harbour import FOR_TRAINING, HELD_OUT, QUESTIONS, make_examples
from squad_job.runtime.launch import launched_as

_SETTINGS = {
    "model_name_or_path": "distilbert/distilbert-base-cased-distilled-squad",
    "run_name": "demo",
    "restart": True,
    "version_2_with_negative": True,
    "num_train_epochs": 1,
    "per_gpu_batch_size": 8,
    "learning_rate": 1e-4,
    "logging_steps": 5,
}
_NOTE = "MV Kestrel: nxt Lisbon, disch barley, ETD 18:35, ex Hamburg, ld granite, ETA 6:15. Amend nxt Belfast."
_ASKED = [Example(code, QUESTIONS[code], _NOTE, labelled=False) for code in ("LOA", "nxt", "ld")]


def _demo() -> None:
    parser = Parser("python -m squad_job.demo", "%(prog)s [flags]", __doc__)
    parser.add_settings()
    given = given_settings(parser.parse(sys.argv[1:]))
    config = started(Config(**overridden(_SETTINGS, given)))
    from squad_job.api import Trainer

    trainer = Trainer(
        config,
        train_examples=None if given.keys() & {"dataset", "train_file"} else make_examples(FOR_TRAINING, notes=240),
        eval_examples=None if given.keys() & {"dataset", "validation_file"} else make_examples(HELD_OUT, notes=40),
    )
    before, first_answers = trainer.evaluate(), trainer.predict(_ASKED)
    after, last_answers = trainer.train(), trainer.predict(_ASKED)
    if launched_as()[0] != 0:
        return
    print(f"{before['total']:<4}held-out questions{'EM':>14}{'F1':>7}")
    for label, scores, best in (
        ("before fine-tuning", before, ""),
        ("with its best threshold", before, "best_"),
        ("after fine-tuning", after, ""),
    ):
        exact, f1 = (scores.get(best + name, scores[name]) for name in ("exact", "f1"))
        print(f"{label:29}{exact:7.1f}{f1:7.1f}")
    print(f"\n{_NOTE}")
    for example, *answers in zip(_ASKED, first_answers, last_answers, strict=True):
        first, last = (each["answer"] or "(no answer)" for each in answers)
        print(f"{example.question}\n  before: {first}\n  after:  {last}")


run_as_program(_demo)
