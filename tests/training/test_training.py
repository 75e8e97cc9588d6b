import os
import signal

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from squad_job.config.groups import WindowSettings
from squad_job.data.order import Stream
from squad_job.data.reading.reader import read_examples
from squad_job.data.tokens import TextEncoder
from squad_job.tasks.extractive.windows import make_windows
from tests import faults, harness, tiny
from tests.harness import python

EXACT = {"weight_decay": 0.01, "total_steps": 10, "per_gpu_batch_size": 12}


@pytest.fixture(scope="module")
def one_rank(new_job):
    job = new_job(tuned=True, **EXACT, validate_frequency=4, evaluate_frequency=6, max_answer_length=5)
    job.run().succeeded()
    return job


def assert_same_course(job, other):
    for tag in ("train_loss", "grad_norm"):
        assert len(job.series(tag)) == 10
        assert job.series(tag) == pytest.approx(other.series(tag), abs=1e-4)


def compiling_padded(dump):
    """Returns the variables that make a CPU compile `padded` as a GPU does, and write the programs to a folder."""
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={dump}"
    return {"SQUAD_JOB_COMPILE_PADDED": "1", "XLA_FLAGS": flags, "TF_XLA_FLAGS": ""}  # A cached one is not written.


@pytest.mark.parametrize("layerwise", [1, 0.5])
def test_training_follows_a_plain_pytorch_loop(new_job, layerwise):
    settings = {"dropout": 0, "weight_decay": 0.5, "adam_epsilon": 1e-12, "warmup_steps": 2, "learning_rate": 3e-3}
    job = new_job(tuned=layerwise == 1, **EXACT | settings)
    job.run(max_eval_samples=1, layerwise_lr_decay=layerwise).succeeded()

    from transformers import get_linear_schedule_with_warmup

    model = tiny.torch_model("bert", layers=1)
    groups = [
        {"params": [weight], "weight_decay": 0.5 * (weight.ndim > 1), "lr": 3e-3 * layerwise**depth}
        for depth, part in enumerate([model.qa_outputs, model.bert.encoder, model.bert.embeddings])
        for weight in part.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, eps=1e-12)
    schedule = get_linear_schedule_with_warmup(optimizer, 2, 10)
    windows = make_windows(
        read_examples(tiny.TRAIN),
        TextEncoder(tiny.tokenizer()),
        WindowSettings(max_seq_length=96, doc_stride=32, max_query_length=64),
    )
    for step in range(1, 11):
        loss = 0
        for index in Stream.of(windows, 42).update(step - 1, 12):
            ids, types = (torch.tensor(row).long()[None] for row in windows.ids_and_types(index))
            labels = {f"{end}_positions": torch.tensor([int(windows.rows[end][index])]) for end in ("start", "end")}
            loss += model(ids, token_type_ids=types, **labels).loss / 12
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        logged = job.metrics()[step - 1]
        assert [logged["train_loss"], logged["grad_norm"]] == pytest.approx([loss.item(), norm.item()], abs=1e-4)
        assert logged["learning_rate"] == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    assert max(job.series("grad_norm").values()) > 1, "clipping was never tried"


def test_two_ranks_started_from_different_weights_train_the_same_model_as_one(new_job, one_rank):
    job = new_job(**EXACT | {"per_gpu_batch_size": 6, "max_answer_length": 5})
    outcome = job.run(ranks=2, prepare=[faults.start_from_other_weights, faults.print_final_weights]).succeeded()
    assert_same_course(job, one_rank)
    first, second = (line for line in outcome.stdout.splitlines() if line.startswith("weights"))
    assert first == second
    assert job.result("eval_predictions.json") == one_rank.result("eval_predictions.json")
    assert outcome.stderrs[1] == ""


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["flat", "packed"])
def test_a_global_batch_of_12_resumes_on_5_ranks_along_the_same_curve(new_job, one_rank, batching):
    job = new_job(tuned=True, **EXACT, batching=batching)
    assert job.run(prepare=[faults.at_update(3, faults.send(signal.SIGTERM))]).codes == [143]
    assert (
        "12 windows (ranks 5 x batch up to 2 x accumulation 2)"
        in job.run(ranks=5, per_gpu_batch_size=2).succeeded().stderr
    )
    assert_same_course(job, one_rank)
    assert job.result("run_config.json")["global_batch_size"] == 12


def test_more_ranks_than_windows_train_the_same_model(new_job):
    alone, shared = (new_job(global_batch_size=1, total_steps=3, max_eval_samples=2, eager=True) for _ in range(2))
    alone.run().succeeded()
    shared.run(ranks=2).succeeded()
    assert shared.result("train_results.json")["global_batch"] == 1
    harness.assert_same_tensors(shared.output / "model.safetensors", alone.output / "model.safetensors")


@pytest.mark.parametrize(
    "flags",
    [
        {"per_gpu_batch_size": 6, "gradient_accumulation_steps": 2},
        {"batching": "packed"},
        {"batching": "padded", "eager": True},
        pytest.param({"batching": "packed", "skip_xla": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_ways_to_run_train_the_same_model(new_job, one_rank, flags):
    job = new_job(**EXACT | flags)
    job.run(max_eval_samples=1).succeeded()
    assert_same_course(job, one_rank)


@pytest.mark.parametrize("batching", ["flat", pytest.param("packed", marks=pytest.mark.slow)])
def test_three_ranks_with_accumulation_train_the_same_model(new_job, one_rank, batching):
    job = new_job(**EXACT | {"per_gpu_batch_size": 2, "gradient_accumulation_steps": 2, "batching": batching})
    job.run(ranks=3, max_eval_samples=1).succeeded()
    assert_same_course(job, one_rank)


def test_padded_compiled_as_on_a_gpu_trains_the_same_model(new_job, one_rank, tmp_path):
    job = new_job(**EXACT, batching="padded", max_answer_length=5)
    job.run(environment=compiling_padded(tmp_path)).succeeded()
    assert_same_course(job, one_rank)
    assert job.result("eval_predictions.json") == one_rank.result("eval_predictions.json")
    assert len(list(tmp_path.glob("*gradients*.before_optimizations.txt"))) == 1


def test_a_model_that_we_do_not_know_is_compiled_once_and_not_for_each_batch(job, tmp_path):
    mpnet = tiny.save_model(tmp_path / "mpnet", "mpnet", layers=1)
    job.run(model=mpnet, skip_xla=False, environment=compiling_padded(tmp_path)).succeeded()
    for name in ("gradients", "evaluation"):
        assert len(list(tmp_path.glob(f"*{name}*.before_optimizations.txt"))) == 1


def test_an_overflow_on_one_rank_skips_the_step_on_all(job):
    flags = {"precision": "fp16", "gradient_accumulation_steps": 2, "per_gpu_batch_size": 2, "total_steps": 6}
    flags |= {"max_eval_samples": 1}
    prepare = [faults.overflow_rank_1_at_update_3, faults.print_final_weights]
    outcome = job.run(ranks=2, prepare=prepare, checkpoint_frequency=1, save_total_limit=0, **flags).succeeded()

    weights = {step: (job.checkpoint(step) / "model.safetensors").read_bytes() for step in range(2, 6)}
    assert weights[2] != weights[3] == weights[4] != weights[5]
    assert job.series("loss_scale") == {1: 2**15, 2: 2**15, 3: 2**15, 4: 2**14, 5: 2**14, 6: 2**14}
    assert list(job.series("grad_norm")) == [1, 2, 3, 5, 6]
    assert len({line for line in outcome.stdout.splitlines() if line.startswith("weights")}) == 1


def test_a_model_with_no_unpadded_encoder_trains_padded_in_bf16(job, tmp_path):
    mpnet = tiny.save_model(tmp_path / "mpnet", "mpnet", layers=1)
    job.run(model=mpnet, batching="flat").refused("mpnet", "--batching padded")
    job.run(model=mpnet, precision="bf16", max_eval_samples=1, output_dir=job.output).succeeded()
    results = job.result("train_results.json")
    assert (results["batching"], results["precision"]) == ("padded", "bf16")
    before, after = (load_file(folder / "model.safetensors") for folder in (mpnet, job.output))
    assert all((before[name] != after[name]).any() for name in before if "weight" in name)


def test_data_smaller_than_one_batch_is_learnt_on_two_ranks(job, tmp_path):
    path = tiny.write_squad(tmp_path / "one.json", ("The ferry leaves at seven on market days.", ("When?", "seven")))
    scores = job.run(ranks=2, train_file=path, validation_file=path, total_steps=20, learning_rate=1e-2).json
    assert scores == {"exact": 100, "f1": 100, "total": 1}
    assert not (job.output / "eval_null_odds.json").exists()


def test_validation_and_evaluation_come_at_their_frequencies_and_at_the_end(one_rank):
    assert list(one_rank.series("val_loss")) == [4, 8, 10]
    assert list(one_rank.series("eval_f1")) == [6, 10]
    assert [line["step"] for line in one_rank.metrics()] == list(range(1, 11))


def test_the_output_folder_holds_the_model_and_its_results(one_rank):
    names = {path.name for path in one_rank.output.iterdir()}
    assert names >= {"config.json", "model.safetensors", "tokenizer.json", "README.md", "run_config.json"}
    assert len({path.stat().st_mode for path in one_rank.output.iterdir()}) == 1
    training = one_rank.result("train_results.json")
    assert training["train_loss"] == pytest.approx(np.mean(list(one_rank.series("train_loss").values())))
    assert (training["steps"], training["ranks"], training["batching"]) == (10, 1, "flat")
    assert 40 < training["tokens_per_second"] / training["windows_per_second"] <= 96
    best = one_rank.result("eval_nbest_predictions.json")["demo-dev-001"][0]
    assert best.keys() >= {"text", "probability", "start_logit", "end_logit"}
    assert f"| `f1` | {one_rank.result('eval_results.json')['f1']:.4g}" in (one_rank.output / "README.md").read_text()


def test_score_gives_the_runs_own_results(one_rank):
    files = [one_rank.output / f"eval_{name}.json" for name in ("predictions", "null_odds")]
    scores = python("-m", "squad_job", "score", tiny.DEV, files[0], "--null_odds", files[1]).json
    results = one_rank.result("eval_results.json")
    assert scores.keys() == results.keys()
    assert all(scores[key] == results[key] for key in results if not key.startswith("best_"))


@pytest.mark.parametrize("source", ["export", "checkpoint"])
def test_evaluate_inherits_the_runs_settings_and_repeats_its_answers(job, one_rank, source):
    model, ranks = (one_rank.output, 3) if source == "export" else (one_rank.checkpoint(10), 1)
    flags = {"model": model, "max_seq_length": None, "doc_stride": None, "per_device_eval_batch_size": 64}
    sets = [tiny.DEV, f"seen={tiny.TRAIN}"] if ranks == 1 else tiny.DEV
    scores = job.run("evaluate", ranks=ranks, validation_file=sets, **flags).json
    assert job.result("eval_predictions.json") == one_rank.result("eval_predictions.json")
    assert scores["f1"] == one_rank.result("eval_results.json")["f1"]
    assert ranks > 1 or scores["seen_total"] == job.result("eval_seen_results.json")["total"] == 102


def test_a_second_run_does_not_tokenize_again(job, one_rank):
    assert "Tokenizing" not in job.run("evaluate", cache_dir=one_rank.prefix / "cache").succeeded().stderr


def test_hosts_with_different_data_are_refused(job, tmp_path):
    hosts = [tmp_path / "a", tmp_path / "b"]
    for host, text in zip(hosts, (tiny.TRAIN.read_text(), tiny.DEV.read_text()), strict=True):
        host.mkdir()
        (host / "train.json").write_text(text)
    job.run(ranks=2, folders=hosts, fsx_prefix="runs", train_file="train.json").refused("rank 1", "differs")
