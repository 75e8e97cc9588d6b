"""Compiles the C++ ops, once for each instruction set that this kind of processor may have.

`pip install` runs this file before anything else is installed, so it imports only the standard library.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("src")
BUILT = Path(__file__).with_name("built")
_AVX2 = ["-march=x86-64", "-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
# Compiler flags, by machine type and instruction set. Every processor of a type runs its first set, the baseline.
INSTRUCTION_SETS = {
    "x86_64": {
        "sse2": ["-march=x86-64"],
        "avx2": _AVX2,
        "avx512": _AVX512,
        "avx512bf16": [*_AVX512, "-mavx512bf16"],
    },
    "aarch64": {"neon": ["-march=armv8-a"]},
}
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-pthread"]


class BuildError(Exception):
    """The C++ ops cannot be built on this machine."""


def instruction_sets() -> dict[str, list[str]]:
    """Returns this machine type's instruction sets with their compiler flags, the slowest first."""
    return INSTRUCTION_SETS.get(platform.machine(), {}) if sys.platform == "linux" else {}


def op_prefix(instruction_set: str) -> str:
    return f"SquadJob{instruction_set.title()}"


def folder_name() -> str:
    """Names the libraries' folder by the machine type and a hash of the source, so that no stale one is loaded."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for path in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]):
        digest.update(path.read_bytes())
    return f"{platform.machine()}-{digest.hexdigest()[:12]}"


def build(parent: Path = BUILT) -> Path:
    """Builds the libraries unless they already load, removes this machine's older ones, and returns their folder."""
    if not instruction_sets():
        raise BuildError(f"They are for Linux on x86-64 or 64-bit Arm, not {sys.platform} on {platform.machine()}.")
    folder = parent / folder_name()
    parent.mkdir(parents=True, exist_ok=True)
    if not _loads(folder):
        with tempfile.TemporaryDirectory(dir=parent) as work, ThreadPoolExecutor() as threads:
            (new := Path(work, "new")).mkdir()
            list(threads.map(lambda name: _compile(name, new / f"{name}.so"), instruction_sets()))
            if not _loads(folder):  # Another process may have built it meanwhile.
                shutil.rmtree(folder, ignore_errors=True)
                new.rename(folder)
    for older in set(parent.glob(f"{platform.machine()}-*")) - {folder}:
        shutil.rmtree(older, ignore_errors=True)
    return folder


def _loads(folder: Path) -> bool:
    """Returns whether the baseline library loads. One that was built with a later libc does not, and is rebuilt."""
    try:
        ctypes.CDLL(str(folder.absolute() / f"{next(iter(instruction_sets()))}.so"))
    except OSError:
        return False
    return True


def _compile(instruction_set: str, target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise BuildError(f"The compiler {compiler[0]} is not installed. On Debian or Ubuntu: apt-get install g++")
    own = [*instruction_sets()[instruction_set], f'-DOP_PREFIX="{op_prefix(instruction_set)}"']
    library = ["-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-Bsymbolic", "-o", str(target)]
    # As one unit, the standard headers are parsed only once.
    unit = "".join(f'#include "{path.name}"\n' for path in sorted(SOURCES.glob("*.cc")))
    command = [*compiler, *FLAGS, *own, *library, "-I", str(SOURCES), "-x", "c++", "-", "-ldl"]
    result = subprocess.run(command, input=unit, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(
            f"{compiler[0]} failed. They need GCC 11 or Clang 14, or a later one.\n{result.stderr[-4000:]}"
        )


if __name__ == "__main__":
    try:
        print(build())
    except (BuildError, OSError) as error:
        sys.exit(f"The CPU's kernels were not built. {error}")
