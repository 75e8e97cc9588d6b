"""`train`, the default command."""

import logging
from dataclasses import fields

from squad_job.cli.program import started
from squad_job.config.flags import Parser
from squad_job.config.given import make_config, require_training
from squad_job.config.groups import UseSettings
from squad_job.version import VERSION

log = logging.getLogger(__name__)

# With the usage line, it fills a screen of 80 by 24.
_OVERVIEW = """\
Fine-tune a question-answering model, on one laptop or many GPUs.

  squad-job --train_file my.csv --output_dir my-model    (or --dataset squadv1)
  squad-job predict --model my-model --question "Who?" --context "..."
  horovodrun -np 8 python -m squad_job                   (ALBERT on SQuAD 2.0)

my.csv has the columns question, context and answer. If a run stops, the same
command resumes it. The commands, each with its own --help, are:
  train      fine-tune, score and save a model (the default)
  evaluate   score --model on --validation_file or --dataset
  compare    say whether one run beats another by more than noise
  predict    answer one question, or a file of them
  serve      answer questions over HTTP, and on a page
  export     convert a model to ONNX, in float32 or int8
  inspect    show what a file of questions holds, and what is repaired in it
  score      print the official metrics of a predictions file
  search     find the best hyperparameters
  prepare    fetch the model and the data, for hosts with no internet
  submit     start the job on sagemaker, kubernetes or slurm
  doctor     check the install, and explain how to fix it

The usual flags are --model, --validation_file, --num_train_epochs, --batch_size
and --learning_rate. All are listed below.
"""


def run(argv: list[str]) -> dict[str, float]:
    parser = Parser("squad-job", "%(prog)s [COMMAND] [flags]", _OVERVIEW)
    parser.add("--version", action="version", version=f"%(prog)s {VERSION}")
    parser.add_settings()
    require_training(flags := parser.parse(argv))
    config = started(make_config(flags))
    for unused in (each.name for each in fields(UseSettings) if getattr(config, each.name) is not None):
        log.warning("--%s does not change training or its scores. Give it to evaluate, predict or serve.", unused)
    from squad_job.plan import RunRequest
    from squad_job.train import train
    from squad_job.working_model import WorkingModel

    return train(RunRequest(config, ends_the_process=True), WorkingModel(config))
