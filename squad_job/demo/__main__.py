"""Teaches a SQuAD v1.1 model, which answers every question, to say "no answer". Flags override the settings."""

import sys
from dataclasses import replace
from pathlib import Path

from squad_job.cli.evaluate import evaluate
from squad_job.cli.program import run_as_program
from squad_job.config.flags import Parser
from squad_job.config.given import make_config
from squad_job.runtime import devices

_SAMPLE = Path(__file__).parent
_SETTINGS = {
    "model_name_or_path": "distilbert/distilbert-base-cased-distilled-squad",
    "train_file": _SAMPLE / "train.json",
    "validation_file": _SAMPLE / "dev.json",
    "run_name": "demo",
    "restart": True,
    "learning_rate": 5e-5,
    "per_device_eval_batch_size": 8,
    "logging_steps": 2,
}


def _demo() -> None:
    parser = Parser("python -m squad_job.demo", "%(prog)s [flags]", __doc__)
    parser.add_settings()
    config = make_config(_SETTINGS | parser.parse(sys.argv[1:]))
    cluster = devices.start()
    from squad_job.trainer import Trainer

    before = evaluate(replace(config, run_name=f"{config.run_name}-before", output_dir=None), cluster)
    after = Trainer(config).train()
    if cluster.is_rank_zero:
        print(f"{before['total']} held-out questions{'EM':>7}{'F1':>7}")
        for label, scores in (("before fine-tuning", before), ("after", after)):
            print(f"{label:21}{scores['exact']:7.1f}{scores['f1']:7.1f}")


run_as_program(_demo)
