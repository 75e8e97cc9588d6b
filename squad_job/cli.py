"""The command line: flags in, results on stdout, an exit code out."""

import difflib
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from squad_job import cluster, runtime, watchdog
from squad_job.config import Config
from squad_job.errors import InputError, Interrupted, JobError, Terminated
from squad_job.flags import Parser, make_config

log = logging.getLogger(__name__)

_OVERVIEW = """\
Fine-tune a question-answering model, on one laptop or many GPUs.

  squad-job --model sentence-transformers/all-MiniLM-L6-v2 --train_file my.json
  horovodrun -np 8 python -m squad_job            (the default recipe: ALBERT on SQuAD 2.0)

If a run stops, the same command resumes it.

commands (each has its own --help):
  train      fine-tune, score and export (the default)
  evaluate   score --model on --validation_file or --dataset
  score      print the official metrics of a predictions file
  doctor     check the install, and explain how to mend it
"""


def _started(flags: dict[str, Any]) -> Config:
    """Checks the flags, then starts TensorFlow and meets the other ranks."""
    config = make_config(flags)
    with watchdog.watching(config.stall_timeout, *cluster.launched_as()), watchdog.waiting_for_ranks():
        runtime.start()
    return config


def _train(words: list[str]) -> Any:
    parser = Parser("squad-job", "%(prog)s [COMMAND] [flags]", _OVERVIEW)
    parser.add_settings()
    config = _started(parser.parse(words))
    from squad_job.training.trainer import train

    return train(config)


def _evaluate(words: list[str]) -> Any:
    description = "Score a model, and write the eval_* files to --output_dir."
    parser = Parser("squad-job evaluate", "%(prog)s --model MODEL --validation_file FILE [flags]", description)
    parser.add_settings()
    config = _started(parser.parse(words))
    from squad_job.training.scoring_job import evaluate

    return evaluate(config)


def _score(words: list[str]) -> Any:
    parser = Parser("squad-job score", "%(prog)s DATA PREDICTIONS [flags]", "Print the official metrics as JSON.")
    parser.add_argument("data", metavar="DATA", help="The questions with their true answers.")
    parser.add_argument("predictions", metavar="PREDICTIONS", type=Path, help="A JSON object from id to answer text.")
    parser.add_argument("--null_odds", metavar="FILE", type=Path, help="Adds the best 'no answer' thresholds.")
    flags = parser.parse(words)
    from squad_job.data.reader import read_examples
    from squad_job.evaluation.score_files import score_files

    return score_files(read_examples(flags["data"]), flags["predictions"], flags["null_odds"])


def _doctor(words: list[str]) -> Any:
    Parser("squad-job doctor", "%(prog)s", "Check the install, and give the fix for each problem.").parse(words)
    from squad_job.doctor import examine

    examine()


_COMMANDS: dict[str, Callable[[list[str]], Any]] = {
    "train": _train,
    "evaluate": _evaluate,
    "score": _score,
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


def run_as_program(work: Callable[[], Any]) -> NoReturn:
    """Runs `work` on this rank, prints rank 0's result as JSON, and exits with the code for how it went."""
    runtime.quiet_libraries()
    runtime.tune_cpu()
    runtime.start_log()
    # Outside the training loop, which has its own handlers, there is nothing to save.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(Terminated.exit_code))
    signal.signal(signal.SIGINT, lambda *_: os._exit(Interrupted.exit_code))
    try:
        result = work()
        if result is not None and cluster.launched_as()[0] == 0:
            print(json.dumps(result, indent=2), flush=True)
    except JobError as error:
        _fail(error)
    except BrokenPipeError:  # as under `| head`
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        _crash(error)
    _leave_together(0)


def _fail(error: JobError) -> NoReturn:
    rank, size = cluster.launched_as()
    # Before the ranks have met, an error is in the flags or the install, which all ranks share.
    if not (error.on_all_ranks or size == 1 or not cluster.has_joined()):
        log.error("On rank %d: %s", rank, error)
        _leave_alone(error.exit_code)
    if rank == 0:
        log.log(logging.INFO if isinstance(error, Terminated | Interrupted) else logging.ERROR, "%s", error)
    _leave_together(error.exit_code)


def _crash(error: Exception) -> NoReturn:
    rank, _ = cluster.launched_as()
    if cluster.lost_a_rank(error):
        log.error("Rank %d stops because another rank has died or failed. Run the same command again to resume.", rank)
    else:
        log.error("Rank %d failed. Run the same command again to resume.", rank, exc_info=error)
    _leave_alone(1)


def _leave_together(code: int) -> NoReturn:
    """The launcher kills every rank as soon as one fails, so none leaves before rank 0 has had its say."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    cluster.part()
    sys.exit(code)


def _leave_alone(code: int) -> NoReturn:
    """Skips Horovod's shutdown, which would wait for ranks that are waiting for us."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
