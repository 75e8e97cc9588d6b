"""Does the work of the `prepare` command, for hosts that will have no internet."""

import logging
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.paths import cache_dir_of, prefix_of, require_writable_cache
from squad_job.data import s3
from squad_job.data.question_sets import Questions, QuestionSets
from squad_job.data.selection import data_files, select_examples
from squad_job.errors import explaining_os_errors
from squad_job.inference.caveats import with_caveats
from squad_job.model.files.finding import ModelFiles
from squad_job.model.source import open_source
from squad_job.resolving import resolve_for_training, task_for
from squad_job.runs.lineage import Lineage

log = logging.getLogger(__name__)


@explaining_os_errors()
def prepare_run(config: Config) -> dict[str, Any]:
    """Downloads and tokenizes all that a run needs. A second call fetches what has changed on the Hub or on S3."""
    prefix, cache_dir = prefix_of(config), cache_dir_of(config)
    require_writable_cache(config)
    model = ModelFiles.find(config.model_name_or_path, config.model_revision)
    folder = model.copy_to(cache_dir, config.model_revision, weights=True)
    if config.tokenizer_name and config.tokenizer_name != model.name and not Path(config.tokenizer_name).is_dir():
        ModelFiles.find(config.tokenizer_name, marker="tokenizer_config.json").copy_to(cache_dir, None, weights=False)
    for url in filter(s3.is_url, data_files(config)):
        s3.keep_copy(url, prefix)
    for teacher in config.teacher:
        ModelFiles.find(teacher).copy_to(cache_dir, None, weights=True)

    source = open_source(config)
    task_class = task_for(config, source)
    task_class.require_scorers()
    lineage = Lineage.of(config, source)
    selection = select_examples(config, training=True, labels=task_class.labels, trained_on=lineage.trained_on)
    task = task_class(source, resolve_for_training(config, source, selection, lineage))
    questions = Questions(
        lambda: selection, QuestionSets.of(selection), config, task.windowing, task.training_windowing
    )
    questions.start_tokenizing()
    data = with_caveats(questions.open(questions.wait()), task, lineage.trained_on)

    for name in (config.model_name_or_path, config.tokenizer_name, *config.teacher, *data_files(config)):
        if name and Path(name).exists() and not Path(name).resolve().is_relative_to(prefix.resolve()):
            log.warning("%s is not under %s, and is not copied. The job's hosts must see it too.", name, prefix)
    if any(example.document for examples in selection.whole_files for example in examples):
        log.warning("The documents that the questions name are not copied. The job's hosts must be able to read them.")
    assert data.train
    return {
        "fsx_prefix": str(prefix),
        "model": str(folder),
        "revision": model.revision,
        "train_windows": len(data.train.windows),
        "validation_windows": sum(len(each.windows) for each in data.held_out),
    }
