"""Finds the official SQuAD files, and downloads and checks any that is missing."""

import logging
import os
import sys
from pathlib import Path

from squad_job.config.paths import SQUAD_FOLDER
from squad_job.errors import InputError
from squad_job.runtime.files import require_writable, share_like_folder
from squad_job.runtime.log import progress_bar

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
