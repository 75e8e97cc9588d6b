"""Declares and checks the flags of the commands that hand their work to another module.

Each imports that module only once its flags have passed, so --help and a typo take no time.
"""

import importlib
import logging
import os
import shlex
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from squad_job.cli.program import on_rank_zero_with_workers, require_one_process, started, started_to_answer
from squad_job.config import Config
from squad_job.config.flags import Parser
from squad_job.config.given import (
    given_settings,
    is_on,
    make_config,
    read_settings_file,
    require_model_to_answer,
    require_training,
)
from squad_job.config.groups import READING_SETTINGS, TRAINING_SETTINGS, UseSettings
from squad_job.config.roles import require_one_model
from squad_job.errors import GotWorse, InputError, clipped, count_of
from squad_job.runs.overrides import UserOverrides
from squad_job.runtime.plugins import import_extra
from squad_job.version import VERSION

log = logging.getLogger(__name__)

_MODEL_SETTINGS = ("model_name_or_path", "model_revision", "tokenizer_name")
_WINDOW_SETTINGS = ("max_seq_length", "doc_stride", "max_query_length", "max_answer_length")
_PLATFORMS = ("sagemaker", "kubernetes", "slurm")
_PREDICT_FLAGS = (
    {"input"},
    {"question", "context"},
    *({each, "context_file"} for each in ("input", "question", "question_file")),
)
_GENERATOR_PROMPT, _MOST_GENERATED = "Please generate a question about this passage.", 1000
_SERVE_VARIABLE = "SQUAD_JOB_SERVE_FLAGS"  # A SageMaker endpoint's container gets an environment, but no arguments.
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
  compare    say whether one run or model beats another by more than noise
  predict    answer one question, or a file of them
  draft      turn documents into a sheet of labels to correct
  serve      answer questions over HTTP, and on a page
  export     convert a model to ONNX, in float32 or int8
  inspect    show what a file of questions holds, and what is repaired in it
  score      print the official metrics of a predictions file
  search     find the best hyperparameters
  prepare    fetch the model and the data, for hosts with no internet
  submit     start the job on sagemaker, kubernetes or slurm
  doctor     check the install, and explain how to fix it

The usual flags are --model, --validation_file, --batch_size, --learning_rate.
"""


def train(argv: list[str]) -> dict[str, float]:
    parser = Parser("squad-job", "%(prog)s [COMMAND] [flags]", _OVERVIEW)
    parser.add("--version", action="version", version=f"%(prog)s {VERSION}")
    parser.add_settings()
    require_training(flags := parser.parse(argv))
    config = started(make_config(flags))
    for unused in (each.name for each in fields(UseSettings) if getattr(config, each.name) is not None):
        log.warning("--%s does not change training or its scores. Give it to evaluate, predict or serve.", unused)
    from squad_job.plan import RunRequest
    from squad_job.train import train as run_training
    from squad_job.working_model import WorkingModel

    return run_training(RunRequest(config, ends_the_process=True), WorkingModel(config))


def evaluate(argv: list[str]) -> dict[str, Any]:
    description = "Score a model, and write the eval_* files and calibration.json to --output_dir."
    parser = Parser("squad-job evaluate", "%(prog)s --model MODEL --validation_file FILE [flags]", description)
    _add_context_file(parser, "Answer each question from these documents, and not from its own context.")
    parser.add_settings(unlisted=TRAINING_SETTINGS | {"top_k"})
    _require_documents_to_retrieve(flags := parser.parse(argv))
    if flags["context_file"] and given_settings(flags).get("add_unanswerable"):
        raise InputError("--add_unanswerable gives questions other contexts, which --context_file ignores. Drop one.")
    config = replace(started_to_answer(flags), top_k=None)
    from squad_job.cli import answering

    return on_rank_zero_with_workers(config, partial(answering.evaluate, config, flags["context_file"]))


def _add_context_file(parser: Parser, purpose: str) -> None:
    formats = "They are PDF, DOCX, HTML, Markdown or text files, or folders of them."
    parser.add("--context_file", metavar="FILE", nargs="+", action="extend", help=f"{purpose} {formats}")


def _require_documents_to_retrieve(flags: dict[str, Any]) -> None:
    if given_settings(flags).get("retrieve") and not flags["context_file"]:
        raise InputError("--retrieve searches the documents of --context_file. Give that too, or drop it.")


def predict(argv: list[str]) -> Any:
    usage = (
        "%(prog)s --model MODEL (--input FILE | --question TEXT --context TEXT | "
        "(--input FILE | --question TEXT | --question_file FILE) --context_file FILE...) [flags]"
    )
    parser = Parser("squad-job predict", usage, "Answer one question on stdout, or a file of them in --output_dir.")
    parser.add("--input", metavar="FILE", help="Questions in any format. Their answers are ignored.")
    parser.add("--question", metavar="TEXT", help="One question.")
    table_help = "Questions, one on each line. Each is put to each --context_file, for predict_table.csv."
    parser.add("--question_file", metavar="FILE", help=table_help)
    parser.add("--context", metavar="TEXT", help="The text that holds its answer.")
    _add_context_file(parser, "Answer from these documents.")
    parser.add_settings(unlisted=TRAINING_SETTINGS)
    flags = parser.parse(argv)
    given = {name for names in _PREDICT_FLAGS for name in names if flags[name] is not None}
    if given not in _PREDICT_FLAGS:
        raise InputError(
            "Give --input FILE alone, or --question with --context, or --context_file with one of --input, --question "
            "and --question_file."
        )
    _require_documents_to_retrieve(flags)
    config = started_to_answer(flags)
    from squad_job.cli.answering import answer_file, answer_one, make_table

    answer = answer_file if "input" in given else make_table if "question_file" in given else answer_one
    return on_rank_zero_with_workers(config, partial(answer, config, flags))


def draft(argv: list[str]) -> dict[str, Any]:
    usage = "%(prog)s --model MODEL --context_file FILE... (--question_file FILE | --generator MODEL) --output_dir DIR"
    description = "Write draft.csv: questions about your documents with the model's answers, to correct and train on."
    parser = Parser("squad-job draft", usage, description)
    _add_context_file(parser, "The documents to label.")
    parser.add("--question_file", metavar="FILE", help="Questions, one on each line. Each is put to each document.")
    parser.add("--generator", metavar="MODEL", help="A generative model, to write a question about each passage.")
    asking = "What the generator is told after each passage. (default: %(default)s)"
    parser.add("--generator_prompt", metavar="TEXT", default=_GENERATOR_PROMPT, help=asking)
    most = "The most questions that the generator writes. (default: %(default)s)"
    parser.add("--max_questions", metavar="N", type=int, default=_MOST_GENERATED, help=most)
    parser.add_settings(unlisted=TRAINING_SETTINGS | {"top_k"})
    flags = parser.parse(argv)
    if not flags["context_file"] or bool(flags["question_file"]) == bool(flags["generator"]):
        raise InputError("Give --context_file your documents, and one of --question_file and --generator.")
    if flags["max_questions"] < 1:
        raise InputError(f"--max_questions is {flags['max_questions']}, but it must be above 0.")
    if not given_settings(flags).get("output_dir"):
        raise InputError("Give --output_dir a folder for the sheet.")
    require_one_model(config := started_to_answer(flags))
    from squad_job.cli import drafting

    return on_rank_zero_with_workers(config, partial(drafting.draft, replace(config, top_k=None), flags))


def serve(argv: list[str]) -> None:
    description = (
        "Serve POST /invocations, GET /ping, /info and /metrics, and a page at /. It has no TLS.\n"
        "If the variable SQUAD_JOB_API_KEY is set, all but /ping and the page need that key.\n"
        f"The variable {_SERVE_VARIABLE} may hold further flags, which those given here override."
    )
    parser = Parser("squad-job serve", "%(prog)s --model MODEL [flags]", description)
    _add_context_file(parser, "Answer a question that has no context from these documents.")
    parser.add("--host", default="127.0.0.1", help="The address to listen on. (default: %(default)s)")
    parser.add(
        "--allowed_hosts",
        metavar="NAME",
        nargs="+",
        help="Names that a request's Host may have beside localhost, such as a proxy's. (default: any, unless --host "
        "is a loopback address)",
    )
    for flag, default, meaning in (
        ("port", 8080, "The port to listen on; 0 takes a free one."),
        ("max_body_bytes", 1_000_000, "A larger request is refused with 413."),
        ("max_tokens", 500_000, "A request that would have the model process more tokens is refused with 413."),
        ("max_queue", 64, "Requests that may wait for the model. A further one gets 503 at once."),
    ):
        parser.add(f"--{flag}", metavar="N", type=int, default=default, help=f"{meaning} (default: {default})")
    parser.add_settings(unlisted=TRAINING_SETTINGS)
    try:
        from_environment = shlex.split(os.environ.get(_SERVE_VARIABLE, ""))
    except ValueError as error:
        raise InputError(f"Cannot read {_SERVE_VARIABLE} ({error}). Quote its flags as a shell would.") from None
    flags = parser.parse([*from_environment, *argv])
    flags["context_file"] = parser.parse(argv)["context_file"] or flags["context_file"]  # It would add the two up.
    for flag in ("max_body_bytes", "max_tokens", "max_queue"):
        if flags[flag] < 1:
            raise InputError(f"--{flag} is {flags[flag]}, but it must be above 0.")
    _require_documents_to_retrieve(flags)
    require_one_process("serve")
    for module in ("starlette", "uvicorn", "prometheus_client"):
        import_extra(module, "serve", "The serve command")
    from squad_job.inference.serving.app import run_server

    run_server(flags, partial(started_to_answer, flags))


def export(argv: list[str]) -> dict[str, Any]:
    usage = "%(prog)s --model MODEL --output_dir DIR [--quantize] [--validation_file FILE] [flags]"
    description = "Write a model as ONNX, and check it against the model. With --validation_file, score both."
    parser = Parser("squad-job export", usage, description)
    parser.add_switch("quantize", "Store the weights as int8: a quarter of the size, and faster on a CPU.")
    parser.add_settings(unlisted=TRAINING_SETTINGS | {"top_k", "min_confidence"})
    require_model_to_answer(flags := parser.parse(argv))
    given, int8 = given_settings(flags), is_on(flags, "quantize")
    if not given.get("output_dir"):
        raise InputError("Give --output_dir a folder for the export.")
    require_one_process("export")
    if given.get("min_confidence"):
        raise InputError("An export does not keep --min_confidence. Give it to predict, serve or Predictor.")
    config = replace(started(make_config(flags)), precision="fp32", batching="auto")
    from squad_job.inference.onnx.exporting import export_onnx

    return export_onnx(config, int8=int8, scored=bool(config.validation_file or "dataset" in flags))


def inspect(argv: list[str]) -> dict[str, Any] | None:
    description = "Print what a file of questions holds, as JSON. --model adds its windows."
    parser = Parser("squad-job inspect", "%(prog)s FILE [flags]", description)
    parser.add("file", metavar="FILE", help="A path or an s3:// URL.")
    parser.add_switch("dump", "Print the questions instead, as JSON Lines.")
    parser.add_settings(only=(*_MODEL_SETTINGS, *READING_SETTINGS, "strict", *_WINDOW_SETTINGS))
    config = make_config(flags := parser.parse(argv))
    from squad_job.cli.inspecting import inspect_file

    return inspect_file(config, flags)


def search(argv: list[str]) -> None:
    description = "Search hyperparameters, with train's flags, and write best_config.json to --output_dir."
    parser = Parser("squad-job search", description=description)
    parser.begin_section("Search")
    add = parser.add
    add("--space", metavar="FILE", type=Path, help="YAML or JSON. (default: rate, batch size, epochs and warmup)")
    add("--n_trials", metavar="N", type=int, default=10, help="(default: %(default)s)")
    add("--metric", metavar="TAG", help="(default: --metric_for_best_model)")
    add("--direction", metavar="maximize|minimize", help="(default: maximize all but a loss)")
    add("--backend", metavar="optuna|ray", default="optuna", help="(default: %(default)s)")
    schedulers = "Successive halving, or population-based training."
    add("--trial_scheduler", metavar="asha|pbt", default="asha", help=schedulers)
    add("--ranks_per_trial", metavar="N", type=int, help="(default: 1)")
    parser.add_settings()
    require_training(flags := parser.parse(argv))
    config = make_config(flags)
    from squad_job.search.conclusion import BEST_CONFIG, table
    from squad_job.search.study import SearchPlan, run_search

    flags["space"] = read_settings_file(flags["space"], "--space") if flags["space"] else None
    plan = SearchPlan(**{declared.name: flags[declared.name] for declared in fields(SearchPlan)})
    result = run_search(config, plan, UserOverrides(), fixed=given_settings(flags))
    print(table(result), flush=True)
    best = shlex.quote(str(Path(result["output_dir"], BEST_CONFIG)))
    ranks = f"horovodrun -np {plan.ranks_per_trial} " if (plan.ranks_per_trial or 1) > 1 else ""
    log.info("To train with the best settings: %ssquad-job --config %s", ranks, best)


def prepare(argv: list[str]) -> dict[str, Any]:
    description = "Put the model, the data and the windows under --fsx_prefix. It takes train's flags, and no GPU."
    parser = Parser("squad-job prepare", description=description)
    parser.add_settings()
    flags = parser.parse(argv)
    require_one_process("prepare")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    config = started(make_config(flags))
    from squad_job.cli.preparing import prepare_run

    return prepare_run(config)


def submit(argv: list[str]) -> Any:
    description = "Start the job there, with train's flags."
    if not argv or argv[0] not in _PLATFORMS:
        chooser = Parser("squad-job submit", "%(prog)s PLATFORM [flags]", description)
        chooser.add("platform", choices=_PLATFORMS, help="Each has its own --help.")
        chooser.parse(argv[:1])
    from squad_job.platforms.submission import Submission, add_common_flags

    platform = importlib.import_module(f"squad_job.platforms.{argv[0]}")
    parser = Parser(f"squad-job submit {argv[0]}", description=description)
    parser.begin_section("Platform")
    add_common_flags(parser)
    platform.add_flags(parser)
    parser.add_settings()
    require_training(flags := parser.parse(argv[1:]))
    return platform.submit(Submission.of(flags), flags)


def compare(argv: list[str]) -> dict[str, Any]:
    description = "Print B's EM and F1 minus A's with 95% intervals, the questions that changed, and the settings."
    usage = "%(prog)s A B [--validation_file FILE [flags]] [--set NAME] [--fail_if_worse]"
    parser = Parser("squad-job compare", usage, description)
    parser.add("a", metavar="A", help="An output folder of train or evaluate. With --validation_file, a model.")
    parser.add("b", metavar="B", help="Another, scored on the same questions.")
    parser.add("--set", metavar="NAME", help="Which set to compare, of those that were given as NAME=FILE.")
    parser.add_switch("fail_if_worse", "Exit with code 3 if B's F1 is below A's by more than noise.")
    listed = {"validation_file", "output_dir", "max_eval_samples", *READING_SETTINGS}
    parser.add_settings(unlisted={each.name for each in fields(Config)} - listed)
    flags = parser.parse(argv)
    given = given_settings(flags)
    from squad_job.evaluation.score_sheet import FEWEST_CONTEXTS, can_tell, direction_of
    from squad_job.runs.compare_scores import compare_folders

    if given.get("validation_file"):
        comparison = _compare_models(flags, given)
    elif given:
        raise InputError(f"--{next(iter(given))} is for scoring two models. Give --validation_file too, or drop it.")
    else:
        comparison = compare_folders(Path(flags["a"]).expanduser(), Path(flags["b"]).expanduser(), flags["set"])
    worse = comparison["worse"]
    log.info("%s", comparison["verdict"])
    most = f" Those that fell most have the ids {', '.join(map(clipped, worse[:10]))}." if worse else ""
    log.info(
        "B does worse on %s, and better on %d.%s", count_of(len(worse), "question"), len(comparison["better"]), most
    )
    if is_on(flags, "fail_if_worse") and not can_tell(comparison):
        raise InputError(
            f"--fail_if_worse needs questions about {FEWEST_CONTEXTS} contexts that neither model was trained on, and "
            "would pass any model with fewer. Give a --validation_file that has them."
        )
    if is_on(flags, "fail_if_worse") and direction_of(comparison) < 0:
        raise GotWorse("B is worse than A by more than noise.", comparison)
    return comparison


def _compare_models(flags: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Evaluates A and then B, each into a folder of its own, and compares those."""
    if clash := {"ensemble", "run_name", "model_name_or_path"} & given.keys():
        raise InputError(f"compare scores the models A and B, each into a folder of its own. Drop --{min(clash)}.")
    configs = []
    for side in "ab":
        place = {"output_dir": str(Path(given["output_dir"], side))} if given.get("output_dir") else {}
        configs.append(replace(started_to_answer(flags | place | {"model_name_or_path": flags[side]}), top_k=None))
    from squad_job.cli.answering import compare_models

    return on_rank_zero_with_workers(configs[0], partial(compare_models, configs, flags["set"]))


def score(argv: list[str]) -> dict[str, float]:
    parser = Parser("squad-job score", "%(prog)s DATA PREDICTIONS [flags]", "Print the official metrics as JSON.")
    parser.add("data", metavar="DATA", help="The questions with their true answers.")
    predictions = "A JSON object from id to answer text. With --multi_span, to a list of texts or {text, probability}."
    parser.add("predictions", metavar="PREDICTIONS", type=Path, help=predictions)
    parser.add("--null_odds", metavar="FILE", type=Path, help="Adds the best 'no answer' thresholds.")
    parser.add_settings(only=(*READING_SETTINGS, "multi_span", "span_threshold"))
    config = make_config(flags := parser.parse(argv))
    if (flags["null_odds"] if config.multi_span else config.span_threshold) is not None:
        raise InputError("--span_threshold is for --multi_span, and --null_odds for single answers. Drop the other's.")
    from squad_job.data.reading.reader import Labels, ReadOptions, read_file
    from squad_job.evaluation.score_files import score_files
    from squad_job.tasks.multi_span.results import score_span_sets

    labels = Labels.SCORING_EVERY_SPAN if config.multi_span else Labels.SCORING
    reading = read_file(flags["data"], ReadOptions.uncached(config, labels))
    examples = reading.labelled_examples()
    if config.multi_span:
        return score_span_sets(examples, flags["predictions"], config.span_threshold, config.language, reading.markers)
    return score_files(examples, flags["predictions"], flags["null_odds"], config.language, reading.markers)
