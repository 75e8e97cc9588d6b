"""Reads the public data sets that --dataset names: SQuAD, which it downloads, and those of TFDS."""

import logging
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from squad_job.config.paths import SQUAD_FOLDER, TFDS_FOLDER
from squad_job.data.reading.reader import Reading, ReadOptions, read_rows
from squad_job.errors import InputError, first_line
from squad_job.runtime.files import require_writable, share_like_folder
from squad_job.runtime.log import progress_bar
from squad_job.runtime.plugins import import_extra

log = logging.getLogger(__name__)

OFFICIAL_SITE = "https://rajpurkar.github.io/SQuAD-explorer/dataset"
MIRROR_VARIABLE = "SQUAD_JOB_DATA_URL"
SHA256 = {
    "train-v1.1.json": "3527663986b8295af4f7fcdff1ba1ff3f72d07d61a20f487cb238a6ef92fd955",
    "dev-v1.1.json": "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9",
    "train-v2.0.json": "68dcfbb971bd3e96d5b46c7177b16c1a4e7d4bdef19fb204502738552dede002",
    "dev-v2.0.json": "80a5225e94905956a6446d296ca1093975c4d3b3260f1d6c8f68bc2ab77182d8",
}
DATASETS = {
    "squadv1": {"train": "train-v1.1.json", "dev": "dev-v1.1.json"},
    "squadv2": {"train": "train-v2.0.json", "dev": "dev-v2.0.json"},
    "debug": {"train": "dev-v2.0.json", "dev": "dev-v2.0.json"},
}
_SPLITS = {"train": ("train",), "dev": ("validation", "dev", "test")}


def named_file(dataset: str, split: str, prefix: Path) -> Path:
    path = prefix / SQUAD_FOLDER / DATASETS[dataset][split]
    if not path.exists():
        _download(path, dataset)
    return path


def _download(path: Path, dataset: str) -> None:
    import pooch

    require_writable(path.parent, "--fsx_prefix")
    log.info("Downloading %s to %s", path.name, path.parent)
    site = os.environ.get(MIRROR_VARIABLE, OFFICIAL_SITE).rstrip("/")
    pooch.get_logger().setLevel(logging.WARNING)
    bar = progress_bar("Downloading", total=1, leave=False, unit_scale=True, disable=not sys.stderr.isatty())
    downloader = pooch.HTTPDownloader(bar, 1 << 16, timeout=60)
    try:
        pooch.retrieve(f"{site}/{path.name}", SHA256[path.name], path.name, path.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        problem = error if isinstance(error, OSError) else "what arrived has the wrong sha256"
        needed = [name for name in dict.fromkeys(DATASETS[dataset].values()) if not path.with_name(name).exists()]
        steps = "".join(f"\n  {OFFICIAL_SITE}/{name} -> {path.with_name(name)}" for name in needed)
        raise InputError(
            f"Could not download {path.name}: {problem}. Fetch the data elsewhere and copy it:{steps}"
        ) from None
    share_like_folder(path)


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
