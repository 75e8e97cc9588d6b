"""`search`: finds the best hyperparameters."""

import logging
import shlex
from dataclasses import fields
from pathlib import Path

from squad_job.config.flags import Parser
from squad_job.config.given import given_settings, make_config, read_settings_file, require_training
from squad_job.runs.overrides import UserOverrides

log = logging.getLogger(__name__)


def run(argv: list[str]) -> None:
    description = "Search hyperparameters, with train's flags, and write best_config.json to --output_dir."
    parser = Parser("squad-job search", description=description)
    parser.begin_section("Search")
    add = parser.add
    add("--space", metavar="FILE", type=Path, help="YAML or JSON. (default: rate, batch size, epochs and warmup)")
    add("--n_trials", metavar="N", type=int, default=10, help="(default: %(default)s)")
    add("--metric", metavar="TAG", help="(default: --metric_for_best_model)")
    add("--direction", metavar="maximize|minimize", help="(default: maximize all but a loss)")
    add("--backend", metavar="optuna|ray", default="optuna", help="(default: %(default)s)")
    add(
        "--trial_scheduler",
        metavar="asha|pbt",
        default="asha",
        help="Successive halving, or population-based training.",
    )
    add("--ranks_per_trial", metavar="N", type=int, help="(default: 1)")
    parser.add_settings()
    require_training(flags := parser.parse(argv))
    config = make_config(flags)
    from squad_job.search.conclusion import BEST_CONFIG, table
    from squad_job.search.study import SearchPlan, run_search

    flags["space"] = read_settings_file(flags["space"], "--space") if flags["space"] else None
    plan = SearchPlan(**{declared.name: flags[declared.name] for declared in fields(SearchPlan)})
    result = run_search(config, plan, UserOverrides(), fixed=given_settings(flags))
    print(table(result), flush=True)
    best = shlex.quote(str(Path(result["output_dir"], BEST_CONFIG)))
    ranks = f"horovodrun -np {plan.ranks_per_trial} " if (plan.ranks_per_trial or 1) > 1 else ""
    log.info("To train with the best settings: %ssquad-job --config %s", ranks, best)
