"""Gives the benchmarks the last release's code, to run in turns with this checkout's and on the same libraries."""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent.parent
RELEASE, _COMMIT = "Release 1.1.0", "a9c001e"


@cache
def release_checkout() -> Path | None:
    """Unpacks the release from git into `build/`. Returns None where git does not have it, as in a shallow clone."""
    folder = HERE / "build" / _COMMIT
    if not folder.is_dir():
        archive = subprocess.run(["git", "archive", _COMMIT, "squad_job", "benchmarks"], cwd=HERE, capture_output=True)
        if archive.returncode:
            print(f"{RELEASE} is left out, as this checkout lacks the commit {_COMMIT}", file=sys.stderr)
            return None
        folder.parent.mkdir(exist_ok=True)
        subprocess.run(
            ["tar", "-x", "-C", new := tempfile.mkdtemp(dir=folder.parent)], input=archive.stdout, check=True
        )
        Path(new).rename(folder)
    return folder
