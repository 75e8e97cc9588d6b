"""`prepare`: puts all that a run would download or tokenize under its prefix."""

import logging
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.data import s3
from squad_job.data.selection import data_files
from squad_job.files import require_writable
from squad_job.model.source import ModelSource
from squad_job.places import cache_dir_of, prefix_of
from squad_job.training.workbench import Workbench

log = logging.getLogger(__name__)


def prepare(config: Config) -> dict[str, Any]:
    """Run again, it fetches what has changed on the Hub or on S3."""
    prefix, cache_dir = prefix_of(config), cache_dir_of(config)
    require_writable(cache_dir, "--cache_dir" if config.cache_dir else "--fsx_prefix")
    model = ModelSource.find(config.model_name_or_path, config.model_revision)
    folder = model.copy_to(cache_dir, config.model_revision, weights=True)
    if config.tokenizer_name and config.tokenizer_name != model.name and not Path(config.tokenizer_name).is_dir():
        ModelSource.find(config.tokenizer_name, marker="tokenizer_config.json").copy_to(cache_dir, None, weights=False)
    for url in filter(s3.is_url, data_files(config)):
        s3.keep_copy(url, prefix)
    for teacher in config.teacher:
        ModelSource.find(teacher).copy_to(cache_dir, None, weights=True)
    bench = Workbench(config)
    data = bench.prepare(lambda: bench.select(training=True))

    for name in (config.model_name_or_path, config.tokenizer_name, *config.teacher, *data_files(config)):
        if name and Path(name).exists() and not Path(name).resolve().is_relative_to(prefix.resolve()):
            log.warning("%s is not under %s, and is not copied. The job's hosts must see it too.", name, prefix)
    assert data.train
    return {
        "fsx_prefix": str(prefix),
        "model": str(folder),
        "revision": model.revision,
        "train_windows": len(data.train.windows),
        "validation_windows": sum(len(questions.windows) for questions in data.held_out),
    }
