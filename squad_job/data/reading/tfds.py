"""Reads questions from TensorFlow Datasets, as with `--dataset tfds:squad`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from squad_job.config.paths import TFDS_FOLDER
from squad_job.data.reading.reader import Reading, ReadOptions, read_rows
from squad_job.errors import InputError, first_line
from squad_job.runtime.plugins import import_extra

_SPLITS = {"train": ("train",), "dev": ("validation", "dev", "test")}


def read_tfds(dataset: str, split: str, prefix: Path, options: ReadOptions) -> Reading:
    """Reads a split from TFDS_DATA_DIR, else PREFIX/tensorflow_datasets, and prepares it there if it is missing."""
    tfds = import_extra("tensorflow_datasets", "tfds", f"--dataset {dataset}")
    # It would ask Google Cloud Storage about every data set, which takes minutes to fail with no network.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    folder = os.environ.get("TFDS_DATA_DIR") or prefix / TFDS_FOLDER
    try:
        builder = tfds.builder(dataset.removeprefix("tfds:"), data_dir=folder)
        with redirect_stdout(sys.stderr):  # stdout is for results.
            builder.download_and_prepare()
    except Exception as error:  # tfds raises many kinds, and lists every data set that it knows in some.
        reason = first_line(error)[:300]
        raise InputError(
            f"Cannot load {dataset} into {folder} ({reason}). Check the name and the network, or set "
            "TFDS_DATA_DIR to a prepared folder."
        ) from None
    name = next((name for name in _SPLITS[split] if name in builder.info.splits), None)
    if name is None:
        raise InputError(f"{dataset} has no {_SPLITS[split][0]} split, only {', '.join(builder.info.splits)}.")

    examples = builder.as_dataset(split=name, shuffle_files=False).as_numpy_iterator()
    rows = ((f"record {number}", example) for number, example in enumerate(examples, 1))
    return read_rows(f"{dataset} ({name})", list(builder.info.features.keys()), rows, options)
