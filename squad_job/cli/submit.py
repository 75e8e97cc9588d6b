"""`submit`: starts the job on a platform."""

import importlib
from typing import Any

from squad_job.config.flags import Parser
from squad_job.config.given import require_training

_PLATFORMS = ("sagemaker", "kubernetes", "slurm")
_DESCRIPTION = "Start the job there, with train's flags."


def run(argv: list[str]) -> Any:
    if not argv or argv[0] not in _PLATFORMS:
        chooser = Parser("squad-job submit", "%(prog)s PLATFORM [flags]", _DESCRIPTION)
        chooser.add("platform", choices=_PLATFORMS, help="Each has its own --help.")
        chooser.parse(argv[:1])
    from squad_job.platforms.submission import Submission, add_common_flags

    platform = importlib.import_module(f"squad_job.platforms.{argv[0]}")
    parser = Parser(f"squad-job submit {argv[0]}", description=_DESCRIPTION)
    parser.begin_section("Platform")
    add_common_flags(parser)
    platform.add_flags(parser)
    parser.add_settings()
    require_training(flags := parser.parse(argv[1:]))
    return platform.submit(Submission.of(flags), flags)
