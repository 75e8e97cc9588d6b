"""`submit slurm`: makes an sbatch script that saves before its time limit, and queues itself again."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from squad_job.config.flags import Parser
from squad_job.config.paths import prefix_of, shared_cache_of
from squad_job.data.selection import data_files
from squad_job.errors import InputError
from squad_job.platforms.submission import Submission, count, count_from_0, flags_from, pipe_to, require_match

_require_word = partial(require_match, r"[\w.,:+=@/%|&*\[\]-]+", expected="one word, with no space, quote or $")
_NOTICE_SECONDS = 120

_BODY = """\
# Slurm signals this script shortly before the time limit. srun would kill the ranks, so scancel passes it on.
trap 'stopping=1; scancel --signal=TERM "$SLURM_JOB_ID"' TERM
printed=$(mktemp) || exit
trap 'rm -f "$printed"' EXIT
set -o pipefail
({command} | tee "$printed") &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
code=$?

# srun can exit 0 when it failed to launch the ranks. A run that has finished prints its results, as JSON.
if [[ $code == 0 ]] && ! grep -q '[]}}]$' "$printed"; then
  echo "error: srun ended, but the run did not finish. Fix what srun reports above, and submit it again." >&2
  code=1
fi

# A job that someone has cancelled gets the same signal, but is no longer RUNNING.
if [[ -v stopping && $code != 0 && $(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID") == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""


def add_flags(parser: Parser) -> None:
    add = parser.add
    add("--gpus_per_node", type=count_from_0, default=8, metavar="N", help="0 trains on CPUs. (default: %(default)s)")
    add("--ranks_per_node", type=count, metavar="N", help="(default: one for each GPU, or 1)")
    add("--cpus_per_rank", type=count, metavar="N")
    add("--time", default="04:00:00", metavar="TIME", help="Of one turn, in sbatch's form. (default: %(default)s)")
    add("--partition", metavar="NAME")
    add("--account", metavar="NAME")
    add("--mpi", default="pmix", metavar="PLUGIN", help="One of `srun --mpi=list`. (default: %(default)s)")
    add("--sbatch", action="append", default=[], metavar="NAME=VALUE", help="Any other sbatch option, such as mem=0.")


def submit(job: Submission, flags: dict[str, Any]) -> Any:
    script = make_script(job, flags)
    if job.dry_run:
        sys.stdout.write(script)
        return None
    return {"job_id": pipe_to(["sbatch", "--parsable"], script).split(";")[0]}


def make_script(job: Submission, flags: dict[str, Any]) -> str:
    gpus = flags["gpus_per_node"]
    ranks = flags["ranks_per_node"] or gpus or 1
    if 0 < gpus < ranks:
        raise InputError(f"--ranks_per_node {ranks} is more than --gpus_per_node {gpus}. Start one rank for each GPU.")
    _require_time_to_train(flags["time"])
    named = {"job_name": job.job_name or job.label(63), "partition": flags["partition"], "account": flags["account"]}
    options = [
        *(f"{name.replace('_', '-')}={_require_word(value, name)}" for name, value in named.items() if value),
        f"nodes={job.nodes}",
        f"ntasks-per-node={ranks}",
        *([f"gpus-per-node={gpus}"] if gpus else []),
        *([f"cpus-per-task={flags['cpus_per_rank']}"] if flags["cpus_per_rank"] else []),
        f"time={flags['time']}",
        f"signal=B:TERM@{_NOTICE_SECONDS}",
        "requeue",
        "open-mode=append",
        *(_require_word(option.lstrip("-"), "sbatch") for option in flags["sbatch"]),
    ]
    srun = ["srun", f"--mpi={flags['mpi']}", "--kill-on-bad-exit"]
    srun += [f"--cpus-per-task={flags['cpus_per_rank']}"] if flags["cpus_per_rank"] else []
    model_caches = _model_caches(job.environment) if job.image else {}
    if job.image:  # through NVIDIA's Pyxis, whose containers are read-only unless the site says otherwise
        mounts = ",".join(f"{place}:{place}" for place in _mounted(job, model_caches.values()))
        srun += ["--container-writable"]
        srun += [f"--container-image={job.image}", f"--container-mounts={mounts}", f"--container-workdir={Path.cwd()}"]
    program = [shlex.join(srun), shlex.join(["python" if job.image else sys.executable, "-m", "squad_job"])]
    program += map(_quoted, flags_from({"disable_tqdm": True} | job.settings))
    lines = [
        "#!/usr/bin/env bash",
        *(f"#SBATCH --{option}" for option in options),
        "",
        f"cd {_quoted(str(Path.cwd()))} || exit",
    ]
    lines += [f"export {name}={_quoted(value)}" for name, value in (job.environment | model_caches).items()]
    lines += [f"mkdir -p {_quoted(folder)} || exit" for folder in model_caches.values()]
    return "\n".join([*lines, _BODY.format(command=" \\\n  ".join(program))])


def _quoted(word: str) -> str:
    """Quotes a word for bash on one line, as sbatch refuses a script with a carriage return in it."""
    return shlex.quote(word).replace("\n", "'$'\\n''").replace("\r", "'$'\\r''")


def _model_caches(given: dict[str, str]) -> dict[str, str]:
    """Returns the user's Hub folders, which hold their token. Without them, each requeue would download the model."""
    variables = os.environ | given
    home = Path(variables.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    chosen = {"HF_HOME": variables.get("HF_HOME") or home, "HF_HUB_CACHE": variables.get("HF_HUB_CACHE")}
    return {name: str(Path(folder).expanduser().absolute()) for name, folder in chosen.items() if folder}


def _mounted(job: Submission, model_caches: Iterable[str]) -> list[str]:
    """Lists the folders to mount, as anything else in a container vanishes with it."""
    config = job.config
    written: list[Any] = [".", prefix_of(config), config.output_dir, config.checkpoint_dir, config.logging_dir]
    if not shared_cache_of(config):
        written.append(config.cache_dir)
    read = [config.model_name_or_path, config.tokenizer_name, config.resume_from_checkpoint, *config.teacher]
    existing = [name for name in (*read, *data_files(config)) if name and Path(name).exists()]
    paths = [Path(name).expanduser().absolute() for name in (*written, *existing) if name]
    places = dict.fromkeys(str(next(p for p in (path, *path.parents) if p.is_dir())) for path in paths)
    places |= dict.fromkeys(model_caches)
    if "/" in places:
        raise InputError("One of the job's folders has no parent here to mount in the container. Make it first.")
    if unfit := [place for place in places if re.search(r"[,:\n]", place)]:
        raise InputError(f"Pyxis cannot mount {unfit[0]!r}. Use a path with no comma, colon or line break.")
    return list(places)


def _require_time_to_train(time: str) -> None:
    require_match(r"([0-9]+-)?[0-9]+(:[0-9]{1,2}){0,2}", time, "time", "MINUTES, HOURS:MM:SS or DAYS-HOURS")
    parts = [int(part) for part in re.split("[-:]", time)]
    units = (86400, 3600, 60, 1) if "-" in time else (3600, 60, 1) if len(parts) == 3 else (60, 1)
    # Slurm may send the notice up to a minute early.
    if 0 < sum(part * unit for part, unit in zip(parts, units, strict=False)) < 2 * _NOTICE_SECONDS:
        raise InputError(
            f"--time {time} ends in the notice to save, so the job would requeue for ever. Give 4 minutes or more."
        )
