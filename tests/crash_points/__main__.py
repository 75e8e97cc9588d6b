"""Makes each file operation of a run's checkpoints and export go wrong, and then runs the same command again.

It must then leave the same files as a run that nothing disturbed. The first scenario has a save for a new best, a
routine save that turns out to be the best, a rotation, the last save and the export. The second exports a finished LoRA
run over its earlier files.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from squad_job.runtime.files import checksum_of
from tests import tiny
from tests.crash_points.hook import go_wrong
from tests.harness import Job, without_timings

FAULTS = ["crash", "full disk", "disk full for a moment"]
_COMMON = {"eager": True, "batch_size": 2, "max_train_samples": 2, "max_eval_samples": 2, "report_to": "none"}
_CADENCE = {"evaluate_frequency": 1, "checkpoint_frequency": 2, "save_total_limit": 1, "load_best_model_at_end": True}
SCENARIOS = {
    "training": _CADENCE | {"total_steps": 3, "warmup_steps": 0, "learning_rate": 3e-3, "end_learning_rate": 3e-3},
    "export": {"total_steps": 1, "lora_rank": 2, "n_best_size": 3},
}
_ADAPTER = "adapter/adapter_model.safetensors"
_TIMED = ("time", "runtime", "train_runtime", "last_step", "timed_windows", "timed_tokens")


def untimed(fields):
    return {key: value for key, value in without_timings(fields).items() if key not in _TIMED}


def comparable(path):
    """A file's content, without what depends on the clock or on chance."""
    if path.name == "manifest.json":  # It has the hash of state.json.
        return sorted(json.loads(path.read_text())["files"])
    if path.suffix == ".safetensors":  # The library writes a header's keys in any order.
        content = path.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        return json.loads(content[8:end]), content[end:]
    if path.name == "eval_private_squad_job.json" and (adapter := path.parent / _ADAPTER).exists():
        # So the adapter's checksum varies too, and must be that of the file beside it.
        return path.read_text().replace(f'"{_ADAPTER}": {checksum_of(adapter)}', _ADAPTER)
    if path.name == "README.md":
        return re.sub(r"(second|runtime)s?: .*", "", path.read_text())
    if path.name in ("state.json", "train_results.json", "metrics.jsonl"):
        texts = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
        return [json.loads(text, object_hook=untimed) for text in texts]
    return path.is_file() and path.read_bytes()


def files_of(job):
    paths = (path for part in ("checkpoints", "models", "logs") for path in (job.prefix / part).rglob("*"))
    return {str(path.relative_to(job.prefix)): comparable(path) for path in paths}


def try_all(folder, model, scenario, fault, pattern):
    """Returns the number of points tried, and what went wrong."""
    prefix, start, listing = folder / "prefix", folder / "start", folder / "operations"
    prefix.mkdir()
    job = Job(prefix, model=model, cache_dir=folder / "cache")
    job.flags |= _COMMON | SCENARIOS[scenario]
    if scenario == "export":
        job.run(n_best_size=2).succeeded()
    shutil.copytree(prefix, start)
    results = job.run(prepare=[partial(go_wrong, prefix, listing)]).json
    expected, problems = files_of(job), []
    if scenario == "training":
        assert (job.saved_steps(), job.result("train_results.json")["exported_step"]) == ([2, 3], 2), job.metrics()
    points = [point for point in listing.read_text().splitlines() if re.search(pattern, point)]
    for point in points:
        shutil.rmtree(prefix)
        shutil.copytree(start, prefix)
        disturbed = job.run(prepare=[partial(go_wrong, prefix, listing, point, fault)])
        again, found = job.run(), None
        if listing.read_text().splitlines()[-1] != point:
            found = "it never came"
        elif disturbed.codes[0] not in ((-9,) if fault == "crash" else (0, 1, 2)) or "Traceback" in disturbed.stderr:
            found = f"it ended with {disturbed.codes}: {disturbed.stderr[-600:]}"
        elif again.codes != [0] or again.json != results:
            found = f"the same command then gave {again.stdout}{again.stderr[-600:]}"
        elif (files := files_of(job)) != expected:
            found = f"these differ: {[name for name in files | expected if files.get(name) != expected.get(name)]}"
        if found:
            problems.append(f"{point}: {found}")
            print(problems[-1], file=sys.stderr, flush=True)
    return len(points), problems


def main():
    parser = argparse.ArgumentParser("python -m tests.crash_points", description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("fault", choices=FAULTS)
    parser.add_argument("--only", default="", help="a regular expression for the points")
    parser.add_argument("--model", help="a tiny BERT of one layer, to save the time that making one takes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        library = Path(name, "watch.so")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("watch.c"), "-ldl"], check=True
        )
        os.environ["LD_PRELOAD"] = str(library)  # for the process that the ranks are forked from
        model = options.model or tiny.save_model(Path(name, "model"), "bert", layers=1)
        points, problems = try_all(Path(name).resolve(), model, options.scenario, options.fault, options.only)
    print(json.dumps({"points": points, "problems": problems}, indent=2))


if __name__ == "__main__":
    main()
