"""Runs whose ranks come and go, against the same run in one process. Dropout is on."""

import signal
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from squad_job.model.files.manifest import damage_in
from tests import faults, tiny
from tests.elastic import fleet as on
from tests.elastic.fleet import Fleet
from tests.harness import wait_until
from tests.tracking import events

EAGER = True


def assert_same_run(job, calm):
    assert [(line["step"], *line) for line in job.metrics()] == [(line["step"], *line) for line in calm.metrics()]
    for tag in ("train_loss", "val_loss", "eval_f1"):
        assert job.series(tag) == pytest.approx(calm.series(tag), abs=1e-4)
    assert [step for step, _ in events.scalars(job.logs)["train_loss"]] == list(calm.series("train_loss"))
    ours, theirs = (load_file(each.output / "model.safetensors") for each in (job, calm))
    # Adam magnifies the rounding of a gradient that is 0 in theory, as those of a few biases are.
    assert np.mean(np.abs(np.concatenate([(ours[name] - theirs[name]).ravel() for name in theirs])) > 1e-5) < 2e-3
    assert job.result("eval_predictions.json") == calm.result("eval_predictions.json")
    assert job.result("train_results.json")["exported_step"] == calm.result("train_results.json")["exported_step"]
    assert damage_in(job.checkpoint(calm.saved_steps()[-1])) is None
    assert not [*job.checkpoints.glob("*.lock"), *job.prefix.rglob("*.partial")]


def changes(job):
    results = job.result("train_results.json")
    return [results[name] for name in ("rank_changes", "ranks_left", "ranks_joined", "ranks")]


def test_from_2_ranks_to_3_to_1_with_rank_0_killed(twins, forking):
    calm, fleet = twins(2, eager=None)
    outcome = fleet.run(fleet.offer_at(2, 3), fleet.kill_at(6, rank=0), fleet.kill_at(9, rank=1)).succeeded()
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [3, 2, 1, 1]
    for phrase in ("At step 4, 127.0.1[0] joined. That cost", "At step 6, ", "is now rank 0", "At step 9, "):
        assert phrase in outcome.stderr
    assert "Resuming" not in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert outcome.stdout.count('"exact"') == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"batching": "packed", "eager": None},
        {"tuned": True, "eager": None, "global_batch_size": 4},
        {"lora_rank": 2, "lora_init": "pissa"},
        {"lora_rank": 2, "batching": "padded"},
        {"badam_switch_steps": 5, "layers": 2},
        {"teacher": True},
    ],
    ids=lambda flags: " ".join(flags),
)
def test_a_new_rank_gets_the_state_of_any_method_and_can_be_the_last(twins, flags, others, tmp_path):
    flags = dict(flags)
    if flags.pop("layers", None):
        flags["model"] = tiny.save_model(tmp_path / "deep", "bert", layers=2)
    calm, fleet = twins(2, **flags | ({"teacher": others[0]} if "teacher" in flags else {}))
    lanes = [on.give_each_rank_two_threads] * ("tuned" in flags)
    fleet.run(fleet.offer_at(2, 3), fleet.kill_at(6, 0), fleet.kill_at(8, 0), *lanes).succeeded()
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [3, 2, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "rank"),
    [
        (faults.in_evaluation, 0),
        (faults.in_evaluation, 1),
        (partial(faults.in_save, 2), 0),
        (partial(faults.in_save, 12), 0),
        (lambda action: partial(on.when_loading_the_best, action), 0),
        (faults.in_export, 0),
    ],
    ids=["evaluation", "another's evaluation", "best", "last save", "loading the best", "export"],
)
def test_a_rank_may_die_in_an_evaluation_a_save_or_the_export(twins, moment, rank):
    best = {"evaluate_frequency": 2, "load_best_model_at_end": True, "metric_for_best_model": "eval_hasans_exact"}
    calm, fleet = twins(2, **best)
    assert calm.result("train_results.json")["exported_step"] == 2
    fleet.run(moment(fleet.once(faults.die, rank))).succeeded()
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [1, 1, 0, 1]


@pytest.mark.slow
def test_rank_0_may_die_while_the_starting_model_is_scored(twins):
    calm, fleet = twins(2)
    fleet.run(faults.while_scoring_the_start(fleet.once(faults.die, 0))).succeeded()
    assert_same_run(fleet.job, calm)
    assert fleet.job.result("train_results.json")["against_start"] == calm.result("train_results.json")["against_start"]


@pytest.mark.slow
def test_a_survivor_that_is_a_step_behind_catches_up_and_logs_it(twins):
    calm, fleet = twins(3)
    assert "At step 5, " in fleet.run(partial(on.leave_rank_0_a_step_behind, 4)).succeeded().stderr
    assert_same_run(fleet.job, calm)


@pytest.mark.slow
def test_rank_0_may_die_as_it_hands_its_state_over(twins):
    calm, fleet = twins(2)
    fleet.run(fleet.offer_at(2, 3), partial(on.when_handing_over, fleet.once(faults.die, 0))).succeeded()
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [1, 1, 1, 2]


@pytest.mark.slow
def test_a_new_rank_that_outlives_all_who_had_the_state_does_not_train_afresh(twins):
    calm, fleet = twins(1)
    outcome = fleet.run(fleet.offer_at(2, 2), partial(on.when_handing_over, fleet.once(faults.die, 0)))
    assert outcome.codes == [1]
    assert "No rank with the run's state is left" in outcome.stderr
    assert "Resuming from step 4" in fleet.job.run().succeeded().stderr
    assert_same_run(fleet.job, calm)


@pytest.mark.slow
def test_a_host_that_is_listed_while_rank_0_starts_is_used(twins):
    calm, fleet = twins(1)
    fleet.run(fleet.once(partial(on.offer_and_linger, fleet, 2))).succeeded()
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [1, 0, 1, 2]


@pytest.mark.slow
def test_a_crash_that_every_successor_repeats_ends_the_job(new_job):
    fleet = Fleet(new_job(total_steps=1, max_eval_samples=1), 2)
    again = ["--blacklist-cooldown-range", 1, 1]
    outcome = fleet.run(faults.in_export(faults.raise_an_error), fewest=2, launcher=again)
    assert outcome.codes == [1]
    assert "Ranks have left 5 times at step 1" in outcome.stderr


@pytest.mark.slow
@pytest.mark.parametrize("notice", ["signal", "discovery"])
def test_rank_0_leaves_in_good_order_when_its_machine_is_given_notice(twins, notice):
    calm, fleet = twins(2)
    signalled = faults.at_update(4, fleet.once(faults.send(signal.SIGTERM)))
    outcome = fleet.run(signalled if notice == "signal" else fleet.offer_at(4, on.all_but_this_host)).succeeded()
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [1, 1, 0, 1]
    assert "error: " not in outcome.stderr


@pytest.mark.slow
def test_a_job_of_one_rank_grows_and_the_stop_file_stops_all_of_it(twins):
    calm, fleet = twins(1)
    stop = partial(faults.touch_and_let_it_be_seen, fleet.job.checkpoints / "run.stop")
    outcome = fleet.run(fleet.offer_at(2, 2), faults.at_update(5, stop))
    assert "Stopped and saved at step 7" in outcome.stderr
    assert outcome.stdout.count("exit with status code 143") == 2
    assert "Resuming from step 7" in fleet.run().succeeded().stderr
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [1, 0, 1, 2]
    assert "This run has finished" in fleet.run().succeeded().stderr


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_below_min_np_the_job_saves_and_waits_and_then_exits_1(twins, rank):
    calm, fleet = twins(2)
    outcome = fleet.run(fleet.kill_at(5, rank), fewest=2, launcher=["--elastic-timeout", 15])
    assert outcome.codes == [1]
    assert "Saving step 5, while the job waits" in outcome.stderr
    assert fleet.job.saved_steps() == [5]
    assert "Resuming from step 5" in fleet.job.run().succeeded().stderr
    assert_same_run(fleet.job, calm)


@pytest.mark.slow
def test_a_job_that_waits_below_min_np_goes_on_when_a_host_comes(twins):
    calm, fleet = twins(2)
    running = fleet.start(fleet.kill_at(5, 0), fewest=2)
    wait_until(lambda: "Saving step 5" in running.stderr or running.process.poll() is not None)
    fleet.offer(3)
    running.wait().succeeded()
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [1, 1, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        (partial(on.add_words, "--train_file", str(tiny.DEV)), "the training data (--train_file) was"),
        (partial(on.add_words, "--logging_steps", "2"), "--logging_steps was 1, and is now 2"),
        (partial(on.add_words, "--no_such_flag"), "--no_such_flag"),
        (on.be_another_release, "has squad_job 0.0.1, unlike rank 0"),
        (faults.die, "The ranks could not meet"),
    ],
    ids=["data", "settings", "flags", "release", "never comes"],
)
def test_a_new_rank_that_does_not_fit_is_refused_and_the_run_goes_on(twins, fault, phrase):
    calm, fleet = twins(2)
    outcome = fleet.run(fleet.offer_at(2, 3), on.on_host(2, fault), launcher=["--gloo-timeout-seconds", 20]).succeeded()
    assert phrase in outcome.stderr
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [0, 0, 0, 2]


@pytest.mark.slow
def test_bad_input_that_all_ranks_share_is_one_message(new_job):
    outcome = Fleet(new_job(), 2).run(train_file="missing.json")
    assert outcome.stderr.count("error: ") == 1
    assert outcome.stdout.count("exit with status code 2") == 2


def test_a_run_that_was_never_elastic_counts_no_change_of_ranks(new_job):
    (job := new_job(total_steps=1, max_eval_samples=1)).run().succeeded()
    assert changes(job) == [0, 0, 0, 1]
