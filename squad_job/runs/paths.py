"""Decides where a run's files go and what the run is called by default, and recognises the job's own files."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from squad_job.config import Config
from squad_job.config.groups import PathSettings
from squad_job.config.paths import SQUAD_FOLDER, TFDS_FOLDER, cache_dir_of, given_or, identity_of, prefix_of, slug
from squad_job.config.roles import settings_with_role, with_length_defaults
from squad_job.model.files.record import RECORD
from squad_job.runtime.files import fingerprint, require_writable

DRAFT, DRAFT_DROPPED = "draft.csv", "draft_dropped.csv"
_RESULT = re.compile(
    r"draft(-\d+|_dropped)?\.csv|eval_private_draft\.json|"
    r"(eval_private_)?calibration\.json|predict_(table\.csv|answers\.jsonl)|(predict|eval|generated)(_.+)?_"
    r"((predictions|null_odds|results|marks)\.json|predictions\.jsonl|report\.html|review(-\d+)?\.csv|review\.json)"
)
_KINDS = ("models", "checkpoints", "logs")  # of folder under the prefix


@dataclass(frozen=True)
class RunPaths:
    run_name: str
    output_dir: Path
    checkpoint_dir: Path
    logging_dir: Path

    @classmethod
    def of(cls, settings: PathSettings, model_type: str, run_name: str) -> "RunPaths":
        prefix, family = prefix_of(settings), f"{model_type}-squad"
        return cls(
            run_name,
            given_or(settings.output_dir, prefix / "models" / family / run_name),
            given_or(settings.checkpoint_dir, prefix / "checkpoints" / family),
            given_or(settings.logging_dir, prefix / "logs" / family / run_name),
        )


def default_run_name(config: Config) -> str:
    """Names a run by its model, data and settings. The ranks, and how one splits its batch, do not change the name."""
    files = config.train_file or config.validation_file
    decisive = settings_with_role(config, "course") | settings_with_role(config, "variant")
    decisive |= {
        "model": [
            identity_of(config.model_name_or_path),
            config.model_revision,
            config.tokenizer_name and identity_of(config.tokenizer_name),
        ],
        "data": [identity_of(name) for name in files] or config.dataset,
        "teacher": tuple(map(identity_of, config.teacher)),
        "held_out": bool(config.train_file and not config.validation_file),
        "rank_batch": config.global_batch_size or config.per_gpu_batch_size * config.gradient_accumulation_steps,
    }
    # Defaults are left out, so that a setting added in a later release renames no run.
    defaults = vars(with_length_defaults(Config()))
    changed = {name: value for name, value in decisive.items() if name not in defaults or defaults[name] != value}
    data = Path(files[0]).stem if files else config.dataset
    return f"{slug(Path(config.model_name_or_path).name)}-{slug(data)}-{fingerprint(changed)[:8]}"


def fold_name(run_name: str, number: int) -> str:
    return f"{run_name}-fold{number}"


def results_folder(config: Config, command: str, model_type: str) -> Path:
    """Returns the output folder of `evaluate`, `predict` or `draft`, which make no run."""
    naming = replace(config, model_name_or_path="ensemble") if config.ensemble else config
    folder = RunPaths.of(config, model_type, config.run_name or f"{command}-{default_run_name(naming)}").output_dir
    require_writable(folder, "--output_dir")
    return folder


def input_folders(settings: PathSettings) -> list[Path]:
    """Lists the folders in which the job keeps its cache and the data that it has downloaded."""
    return [cache_dir_of(settings), prefix_of(settings) / SQUAD_FOLDER, prefix_of(settings) / TFDS_FOLDER]


def is_own_output(path: Path, settings: PathSettings) -> bool:
    """Tells whether this is a file of results, a model's folder, or the job's checkpoints, logs or cache."""
    path, prefix = path.resolve(), prefix_of(settings).resolve()
    if not path.is_dir():
        return bool(_RESULT.fullmatch(path.name))
    given = [Path(name).expanduser() for name in (settings.checkpoint_dir, settings.logging_dir) if name]
    folders = [*given, *input_folders(settings), prefix / "searches"]
    is_by_default = path.parent.parent == prefix and path.name.endswith("-squad") and path.parent.name in _KINDS
    return is_by_default or path in {folder.resolve() for folder in folders} or (path / RECORD).is_file()
