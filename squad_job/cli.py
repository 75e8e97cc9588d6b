"""The command line: flags in, results on stdout, an exit code out."""

import difflib
import importlib
import logging
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from squad_job.cluster import launched_as
from squad_job.config import TRAINING_SETTINGS
from squad_job.errors import InputError
from squad_job.flags import (
    Parser,
    given_settings,
    is_on,
    make_config,
    read_settings_file,
    require_model_to_answer,
    require_training,
)
from squad_job.program import run_as_program, started
from squad_job.version import VERSION

log = logging.getLogger(__name__)

# With the usage line, it fills a screen of 80 by 24.
_OVERVIEW = """\
Fine-tune a question-answering model, on one laptop or many GPUs.

  squad-job --train_file my.csv --output_dir my-model    (or --dataset squadv1)
  squad-job predict --model my-model --question "Who?" --context "..."
  horovodrun -np 8 python -m squad_job                   (ALBERT on SQuAD 2.0)

my.csv has the columns question, context and answer. If a run stops, the same
command resumes it. The usual flags are --model, --validation_file,
--num_train_epochs, --batch_size and --learning_rate. All are listed below.

commands (each has its own --help):
  train      fine-tune, score and export (the default)
  evaluate   score --model on --validation_file or --dataset
  predict    answer one question, or a file of them
  inspect    show what a file of questions holds, and what is repaired in it
  score      print the official metrics of a predictions file
  search     find the best hyperparameters
  prepare    fetch the model and the data, for hosts with no internet
  submit     start the job on sagemaker, kubernetes or slurm
  doctor     check the install, and explain how to mend it
"""

_PLATFORMS = ("sagemaker", "kubernetes", "slurm")
_READING_SETTINGS = ("question_column", "context_column", "answer_column", "id_column", "encoding")
_MODEL_SETTINGS = ("model_name_or_path", "model_revision", "tokenizer_name")
_WINDOW_SETTINGS = ("max_seq_length", "doc_stride", "max_query_length", "max_answer_length")


def _train(words: list[str]) -> Any:
    parser = Parser("squad-job", "%(prog)s [COMMAND] [flags]", _OVERVIEW)
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    parser.add_settings()
    require_training(flags := parser.parse(words))
    config = started(flags)
    from squad_job.trainer import Trainer
    from squad_job.training.identity import ResumeRules

    return Trainer(config)._train(ResumeRules(ends_the_process=True))


def _evaluate(words: list[str]) -> Any:
    description = "Score a model, and write the eval_* files to --output_dir."
    parser = Parser("squad-job evaluate", "%(prog)s --model MODEL --validation_file FILE [flags]", description)
    parser.add_settings(unlisted=TRAINING_SETTINGS)
    require_model_to_answer(flags := parser.parse(words))
    config = started(flags)
    from squad_job.commands.answering import evaluate

    return evaluate(config)


def _score(words: list[str]) -> Any:
    parser = Parser("squad-job score", "%(prog)s DATA PREDICTIONS [flags]", "Print the official metrics as JSON.")
    parser.add_argument("data", metavar="DATA", help="The questions with their true answers.")
    parser.add_argument("predictions", metavar="PREDICTIONS", type=Path, help="A JSON object from id to answer text.")
    parser.add_argument("--null_odds", metavar="FILE", type=Path, help="Adds the best 'no answer' thresholds.")
    parser.add_settings(only=(*_READING_SETTINGS, "language"))
    flags = parser.parse(words)
    config = make_config(flags)
    from squad_job.data.reader import Labels, ReadOptions, read_file
    from squad_job.evaluation.score_files import score_files

    reading = read_file(flags["data"], ReadOptions.of(config, Labels.SCORING))
    examples = reading.labelled_examples()
    return score_files(examples, flags["predictions"], flags["null_odds"], config.language, reading.markers)


def _predict(words: list[str]) -> Any:
    usage = "%(prog)s --model MODEL (--input FILE | --question TEXT (--context TEXT | --context_file FILE)) [flags]"
    parser = Parser("squad-job predict", usage, "Answer one question on stdout, or a file of them in --output_dir.")
    asked, about = parser.add_mutually_exclusive_group(required=True), parser.add_mutually_exclusive_group()
    asked.add_argument("--input", metavar="FILE", help="Questions in any format. Their answers are ignored.")
    asked.add_argument("--question", metavar="TEXT", help="One question.")
    about.add_argument("--context", metavar="TEXT", help="The text that holds its answer.")
    about.add_argument("--context_file", metavar="FILE", help="That text, as a plain file.")
    parser.add_settings(unlisted=TRAINING_SETTINGS)
    flags = parser.parse(words)
    has_context = flags["context"] is not None or flags["context_file"] is not None
    if has_context == (flags["input"] is not None):
        raise InputError("--question needs --context or --context_file, and --input takes neither.")
    require_model_to_answer(flags)
    config = started(flags)
    from squad_job.commands.answering import predict_file, predict_one
    from squad_job.data.reader import read_one_question

    if has_context:
        return predict_one(
            config,
            lambda: read_one_question(flags["question"], flags["context"], flags["context_file"], config.encoding),
        )
    return predict_file(config, flags["input"])


def _inspect(words: list[str]) -> Any:
    description = "Print what a file of questions holds, as JSON. --model adds its windows."
    parser = Parser("squad-job inspect", "%(prog)s FILE [flags]", description)
    parser.add_argument("file", metavar="FILE", help="A path or an s3:// URL.")
    parser.add_switch("dump", "Print the questions instead, as JSON Lines.")
    parser.add_settings(only=(*_MODEL_SETTINGS, *_READING_SETTINGS, "strict", *_WINDOW_SETTINGS, "language"))
    flags = parser.parse(words)
    config = make_config(flags)
    from squad_job.commands.inspection import summarise
    from squad_job.data.examples import dump_lines
    from squad_job.data.reader import ReadOptions, read_file

    reading = read_file(flags["file"], ReadOptions.of(config))
    if not is_on(flags, "dump"):
        return summarise(reading, config, with_model="model_name_or_path" in flags)
    for line in dump_lines(reading.examples):
        print(line)
    return None


def _search(words: list[str]) -> Any:
    description = "Search hyperparameters, with train's flags, and write best_config.json to --output_dir."
    parser = Parser("squad-job search", "%(prog)s [flags]", description)
    add = parser.add_argument_group("Search").add_argument
    add("--space", metavar="FILE", type=Path, help="YAML or JSON. (default: rate, batch size, epochs and warmup)")
    add("--n_trials", metavar="N", type=int, default=10, help="(default: %(default)s)")
    add("--metric", metavar="TAG", help="(default: --metric_for_best_model)")
    add("--direction", metavar="maximize|minimize", help="(default: maximize all but a loss)")
    add("--backend", metavar="optuna|ray", default="optuna", help="(default: %(default)s)")
    add(
        "--trial_scheduler",
        metavar="asha|pbt",
        default="asha",
        help="Successive halving, or Ray's population-based training.",
    )
    add("--ranks_per_trial", metavar="N", type=int, help="(default: 1)")
    parser.add_settings()
    require_training(flags := parser.parse(words))
    config = make_config(flags)
    from squad_job.search.conclusion import BEST_CONFIG, table
    from squad_job.search.study import SearchPlan, run_search
    from squad_job.training.parts import Parts

    flags["space"] = read_settings_file(flags["space"], "--space") if flags["space"] else None
    plan = SearchPlan(**{declared.name: flags[declared.name] for declared in fields(SearchPlan)})
    result = run_search(config, plan, Parts(), fixed=given_settings(flags))
    print(table(result), flush=True)
    best = shlex.quote(str(Path(result["output_dir"], BEST_CONFIG)))
    ranks = f"horovodrun -np {plan.ranks_per_trial} " if (plan.ranks_per_trial or 1) > 1 else ""
    log.info("To train with the best settings: %ssquad-job --config %s", ranks, best)


def _prepare(words: list[str]) -> Any:
    description = "Put the model, the data and the windows under --fsx_prefix. It takes train's flags, and no GPU."
    parser = Parser("squad-job prepare", "%(prog)s [flags]", description)
    parser.add_settings()
    flags = parser.parse(words)
    if launched_as()[1] > 1:
        raise InputError("prepare is for one process. Run it without a launcher.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    config = started(flags)
    from squad_job.commands.prepare import prepare

    return prepare(config)


def _submit(words: list[str]) -> Any:
    from squad_job.platforms.submission import Submission, add_common_flags

    if not words or words[0] not in _PLATFORMS:
        chooser = Parser("squad-job submit", "%(prog)s PLATFORM [flags]", "Start the job there, with train's flags.")
        chooser.add_argument("platform", choices=_PLATFORMS, help="Each has its own --help.")
        chooser.parse(words[:1])
    platform = importlib.import_module(f"squad_job.platforms.{words[0]}")
    parser = Parser(f"squad-job submit {words[0]}", "%(prog)s [flags]", "Start the job there, with train's flags.")
    group = parser.add_argument_group("Platform")
    add_common_flags(group, parser)
    platform.add_flags(group, parser)
    parser.add_settings()
    require_training(flags := parser.parse(words[1:]))
    return platform.submit(Submission.of(flags), flags)


def _doctor(words: list[str]) -> Any:
    parser = Parser("squad-job doctor", "%(prog)s [flags]", "Check the install, and give the fix for each problem.")
    parser.add_switch("self_test", "Also check the fast paths against the stock model on this device, and time them.")
    parser.add_settings(only=("model_name_or_path",))
    flags = parser.parse(words)
    from squad_job.commands.doctor import examine

    examine()
    if is_on(flags, "self_test"):
        from squad_job.commands.self_test import self_test

        self_test(flags.get("model_name_or_path"))


_COMMANDS: dict[str, Callable[[list[str]], Any]] = {
    "train": _train,
    "evaluate": _evaluate,
    "predict": _predict,
    "inspect": _inspect,
    "score": _score,
    "search": _search,
    "prepare": _prepare,
    "submit": _submit,
    "doctor": _doctor,
}


def main() -> NoReturn:
    run_as_program(lambda: _dispatch(sys.argv[1:]))


def _dispatch(words: list[str]) -> Any:
    if not words or words[0].startswith("-"):
        return _train(words)
    if words[0] not in _COMMANDS:
        nearest = difflib.get_close_matches(words[0], _COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The commands are {', '.join(_COMMANDS)}."
        raise InputError(f"Unknown command {words[0]!r}. {hint}")
    return _COMMANDS[words[0]](words[1:])
