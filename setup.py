"""Has pip build the CPU's kernels. All else about the package is in setup.cfg."""

import runpy
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext

FOLDER = Path("squad_job/model/kernels/cpu")


class BuildKernels(build_ext):
    def run(self) -> None:
        builder = runpy.run_path(str(FOLDER / "build.py"))
        root = Path() if self.editable_mode else Path(self.build_lib)
        try:
            builder["build"](root / FOLDER / builder["BUILT"].name)
        except builder["BuildError"] as error:
            self.warn(f"The job will run without the CPU's kernels, and so more slowly. {error}")


class WithKernels(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(distclass=WithKernels, cmdclass={"build_ext": BuildKernels})
