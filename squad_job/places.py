"""Where a run's files go, and what the run is called."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from squad_job.config import Config, settings_with_role, with_length_defaults
from squad_job.files import fingerprint

RECORD = "squad_job.json"  # in a checkpoint and in an output folder
WEIGHTS = "model.safetensors"
SQUAD_FOLDER, TFDS_FOLDER = "squad_data", "tensorflow_datasets"  # under the prefix


def sagemaker_root() -> Path:
    return Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))


def is_synced_by_sagemaker(folder: Path) -> bool:
    """Its channels, FSx among them, are under `input`."""
    folder, root = folder.absolute(), sagemaker_root()
    return folder.is_relative_to(root) and not folder.is_relative_to(root / "input")


def prefix_of(config: Config) -> Path:
    if config.fsx_prefix:
        return Path(config.fsx_prefix).expanduser()
    channel = os.environ.get("SM_CHANNEL_TRAINING", "/opt/ml/input/data/training")
    return next((path for path in (Path(channel), Path("/fsx")) if path.is_dir()), Path("runs"))


def cache_dir_of(config: Config) -> Path:
    """A cache on S3 has a copy on the disk, which is what the ranks memory-map."""
    return _chosen(None if shared_cache_of(config) else config.cache_dir, prefix_of(config) / "cache")


def readable_caches_of(config: Config) -> list[Path]:
    """The prefix's own cache is read even where another is written to, as the prefix may be read-only."""
    return list(dict.fromkeys([cache_dir_of(config), prefix_of(config) / "cache"]))


def shared_cache_of(config: Config) -> str | None:
    return config.cache_dir if (config.cache_dir or "").startswith("s3://") else None


@dataclass(frozen=True)
class Places:
    run_name: str
    output_dir: Path
    checkpoint_dir: Path
    logging_dir: Path

    @classmethod
    def of(cls, config: Config, model_type: str, run_name: str) -> "Places":
        prefix, family = prefix_of(config), f"{model_type}-squad"
        return cls(
            run_name,
            _chosen(config.output_dir, prefix / "models" / family / run_name),
            _chosen(config.checkpoint_dir, prefix / "checkpoints" / family),
            _chosen(config.logging_dir, prefix / "logs" / family / run_name),
        )


def default_run_name(config: Config) -> str:
    """The same for any number of ranks, and for any split of one rank's share between batch and accumulation."""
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
        "rank_batch": config.per_gpu_batch_size * config.gradient_accumulation_steps,
    }
    # Defaults are left out, so that a setting added in a later release renames no run.
    defaults = vars(with_length_defaults(Config()))
    changed = {name: value for name, value in decisive.items() if name not in defaults or defaults[name] != value}
    data = Path(files[0]).stem if files else config.dataset
    return f"{slug(Path(config.model_name_or_path).name)}-{slug(data)}-{fingerprint(changed)[:8]}"


def _chosen(given: str | None, default: Path) -> Path:
    return Path(given).expanduser() if given else default


def identity_of(name: str) -> str:
    """A path is the same however it is spelled. Links stay unresolved: clusters mount one disk in many ways."""
    return os.path.abspath(name) if os.path.exists(name) else name  # noqa: PTH100, PTH110


def slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("._-")[:24] or "x"
