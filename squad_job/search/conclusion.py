"""Reports a search's result: its best config, and the table of its trials."""

import json
from typing import Any

from squad_job.errors import InputError, JobError
from squad_job.runtime.files import write_json
from squad_job.search.space import PER_TRIAL_SETTINGS
from squad_job.search.trial import Search

BEST_CONFIG = "best_config.json"
_REPORTED_FIELDS = ("number", "state", "value", "params", "error")


def conclude(search: Search) -> dict[str, Any]:
    trials = search.trials()
    finished = [trial for trial in trials if trial.state == "finished"]
    if not finished:
        failed = [trial for trial in trials if trial.error]
        kind = InputError if failed and all(trial.exit_code == 2 for trial in failed) else JobError
        reason = f" Trial {failed[-1].number}: {failed[-1].error}" if failed else ""
        raise kind(
            f"No trial finished.{reason} The logs are in {search.folder / 'trials'}. Fix it, and pass --restart."
        )
    best = (max if search.maximise else min)(finished, key=lambda trial: trial.value or 0)
    settings = search.settings_with(best.params)
    best_config = {name: value for name, value in settings.items() if name not in PER_TRIAL_SETTINGS}
    write_json(search.folder / BEST_CONFIG, best_config)
    return {
        "metric": search.metric,
        "best_trial": best.number,
        "best_value": best.value,
        "best_config": best_config,
        "trials": [{name: getattr(trial, name) for name in _REPORTED_FIELDS} for trial in trials],
        "output_dir": str(search.folder),
    }


def table(result: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4g}"
        return "" if value is None else json.dumps(value, ensure_ascii=False)

    rows = [["trial", "state", result["metric"], *result["trials"][0]["params"]]]
    for trial in result["trials"]:
        state = "best" if trial["number"] == result["best_trial"] else trial["state"]
        rows.append([str(trial["number"]), state, shown(trial["value"]), *map(shown, trial["params"].values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
