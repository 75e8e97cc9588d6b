"""What the platforms' `submit` commands share: the job's checked settings, its name, and the common flags."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

from squad_job.config import Config
from squad_job.config.checks import require_fit_for_folds
from squad_job.config.declaration import is_default
from squad_job.config.flags import Parser
from squad_job.config.given import given_settings, is_on
from squad_job.config.groups import require_known_metric
from squad_job.config.roles import require_one_model
from squad_job.errors import InputError, JobError
from squad_job.runs.paths import default_run_name
from squad_job.runtime.files import fingerprint
from squad_job.runtime.secrets import is_secret
from squad_job.training.cadence import Cadence
from squad_job.training.schedule import Schedule


@dataclass(frozen=True)
class Submission:
    config: Config
    settings: dict[str, Any]  # only those that were given, so that the model's saved settings apply to the rest
    environment: dict[str, str]
    nodes: int
    image: str | None
    job_name: str | None
    dry_run: bool

    @classmethod
    def of(cls, flags: dict[str, Any]) -> "Submission":
        given = given_settings(flags)
        config = Config(**given)
        check_job(config)
        values = {name: getattr(config, name) for name in given}
        # An empty value would be dropped from the flags, so one that overrides a default is sent as "none".
        settings = {
            name: "none" if v in (None, ()) else v
            for name, v in values.items()
            if v not in (None, ()) or getattr(Config, name)
        }
        environment = dict(map(_parse_env_entry, flags["env"]))
        return cls(
            config, settings, environment, flags["nodes"], flags["image"], flags["job_name"], is_on(flags, "dry_run")
        )

    def label(self, length: int) -> str:
        """Returns the run's name in characters that every platform allows. The same command gives the same label.

        A flag at its nominal default, such as --learning_rate 3e-5, must not change it: SageMaker keeps a run's
        checkpoints under the label, and an earlier release's would not be found.
        """
        name = self.config.run_name or default_run_name(self.config)
        plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
        plain = plain if plain[:1].isalpha() else f"squad-{plain}"
        return (
            plain
            if plain == name and len(plain) <= length
            else f"{plain[: length - 9].rstrip('-')}-{fingerprint(name)[:8]}"
        )


def add_common_flags(parser: Parser) -> None:
    parser.add("--image", help="The container image.")
    parser.add("--nodes", "--instance_count", type=count, default=1, metavar="N", help="Hosts. (default: 1)")
    parser.add("--job_name", metavar="NAME", help="The platform's name for the job. (default: from the run's)")
    parser.add(
        "--env", nargs="+", action="extend", default=[], metavar="NAME[=VALUE]", help="Variables for every rank."
    )
    parser.add_switch("dry_run", "Print what would be sent, and send nothing.")


def count(text: str, least: int = 1) -> int:
    """Parses a count for argparse, whose error shows this function's name."""
    if int(text) < least:
        raise ValueError
    return int(text)


def count_from_0(text: str) -> int:
    return count(text, 0)


def check_job(config: Config) -> None:
    """Runs every check that needs neither the model nor the data."""
    if config.restart:
        raise InputError(
            "--restart would discard the run's checkpoints each time the platform starts the job again. Choose another "
            "--run_name instead."
        )
    require_one_model(config)
    require_fit_for_folds(config)
    Cadence.of(config)
    require_known_metric(config.metric_for_best_model, "--metric_for_best_model")
    if config.total_steps:
        Schedule.of(config, window_count=1, global_batch=1)
    overlaps = config.task == "extractive" or not is_default(config.doc_stride)
    if overlaps and config.doc_stride >= config.max_seq_length:
        raise InputError(
            f"--doc_stride {config.doc_stride} leaves no room in --max_seq_length {config.max_seq_length}."
        )
    if config.validation_file and not config.train_file:
        raise InputError("--validation_file turns --dataset off, so give --train_file too.")


def flags_from(settings: dict[str, Any]) -> list[str]:
    """Turns settings into `--name=value` arguments, so that no value can be taken for a flag."""
    listed = {name: value if isinstance(value, list | tuple) else [value] for name, value in settings.items()}
    return [f"--{name}={value}" for name, values in listed.items() for value in values]


def require_match(pattern: str, value: str | None, flag: str, expected: str) -> str:
    if value is None:
        raise InputError(f"--{flag} is needed: {expected}.")
    if not re.fullmatch(pattern, value):
        raise InputError(f"--{flag} is {value!r}, but it must be {expected}.")
    return value


def pipe_to(command: list[str], text: str) -> str:
    """Hands `text` to a platform's own client, and returns what that prints."""
    if not shutil.which(command[0]):
        raise InputError(
            f"{command[0]} is not installed here. Run this where it is, or pass it the output of --dry_run."
        )
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="surrogateescape")
    if done.returncode:
        raise JobError(f"{command[0]} refused the job: {done.stderr.strip()}")
    return done.stdout.strip()


def _parse_env_entry(entry: str) -> tuple[str, str]:
    name, equals, value = entry.partition("=")
    require_match(r"[A-Za-z_][A-Za-z0-9_]*", name, "env", "NAME or NAME=VALUE")
    if is_secret(name):
        raise InputError(
            f"--env {name} looks like a secret, and anyone who can see the job could read it. For a private model, run "
            "the prepare command first. Kubernetes takes --secret, and Slurm passes your environment on by itself."
        )
    if not equals and name not in os.environ:
        raise InputError(f"--env {name} is not set here. Export it, or give {name}=VALUE.")
    return name, value if equals else os.environ[name]
