"""Several simulated GPUs, with Horovod's own NCCL code."""

import json
import re
import struct
from functools import partial

import pytest

from squad_job.platforms.rendezvous import rank_environments, rendezvous_server
from tests import faults, tiny
from tests.elastic.fleet import Fleet
from tests.simulated_gpu import fault, probes

QUICK_TO_COMPILE = {"dropout": 0}


def assert_each_rank_sums_on_its_own_gpu(job, ranks, *, allreduces):
    traces = job.traces()
    opened = sorted(sorted({event.detail for event in trace.of("open device")}) for trace in traces)
    assert opened == [[str(rank)] for rank in range(ranks)]
    assert [len(trace.of("ncclAllReduce")) for trace in traces] == [allreduces] * ranks


@pytest.mark.parametrize(
    "flags", [{}, pytest.param({"eager": True}, marks=pytest.mark.slow)], ids=["compiled", "eager"]
)
def test_gradients_and_weights_travel_by_nccl(forked_job, flags):
    job = forked_job(total_steps=3, **QUICK_TO_COMPILE | flags)
    job.run(ranks=2).succeeded()
    assert_each_rank_sums_on_its_own_gpu(job, 2, allreduces=3)
    assert all(trace.of("ncclBroadcast") for trace in job.traces())


def test_the_doctor_tries_its_allreduce_on_the_gpus(forked_job):
    job = forked_job()
    job.flags = {}
    assert "NCCL; an allreduce over 2 ranks on the GPU is right" in job.run("doctor", ranks=2).succeeded().stdout
    assert_each_rank_sums_on_its_own_gpu(job, 2, allreduces=1)


@pytest.mark.parametrize(("end", "seen"), [("abort", r"\d+"), pytest.param("die", "aborted", marks=pytest.mark.slow)])
def test_a_survivor_applies_no_half_summed_gradient_and_repeats_the_step(forked_job, end, seen):
    fleet = Fleet(job := forked_job(**QUICK_TO_COMPILE), 2)
    lost = faults.at_update(4, fleet.once(fault(f"{end} in ncclAllReduce")), rank=1)
    outcome = fleet.run(probes.print_queued_updates, lost).succeeded()
    *_, fifth = max((trace.of("ncclAllReduce") for trace in job.traces()), key=len)
    assert re.fullmatch(seen, fifth.detail)
    assert re.search(r"At step 4, \S+ left", outcome.stderr)
    assert outcome.stdout.count("rank 0 queued 4") == 1


def start_ranks_with_no_launcher(job, *prepare):
    """horovodrun would kill the survivor before it had done any harm."""
    with rendezvous_server([2]) as port:
        started = []
        for rank, variables in enumerate(rank_environments([2], 0, ("127.0.0.1", port), "lo")):
            started.append(
                job.start(prepare=prepare, environment=variables | {"SIMULATED_GPUS": "2"}, log=f"log{rank}")
            )
        return [each.wait() for each in started]


@pytest.mark.parametrize(
    ("action", "kept"),
    [
        pytest.param(int, "[1.0]", id="whole", marks=pytest.mark.slow),
        pytest.param(fault("die in ncclBroadcast"), "[0.0]", id="die"),
        pytest.param(fault("abort in ncclBroadcast"), "[0.0]", id="abort", marks=pytest.mark.slow),
    ],
)
def test_a_rank_keeps_a_broadcast_only_if_it_was_whole(forked_job, action, kept):
    _, receiver = start_ranks_with_no_launcher(forked_job(), partial(probes.broadcast_and_print, action))
    assert receiver.stdout == f"rank 1 has {kept}\n"


@pytest.mark.slow
def test_a_fixed_job_saves_no_step_whose_allreduce_was_aborted(new_job):
    job = new_job(checkpoint_frequency=0, total_steps=5)  # Its only save is at its last step.
    survivor, _ = start_ranks_with_no_launcher(job, faults.at_update(4, fault("abort in ncclAllReduce"), rank=1))
    assert "another rank has died" in survivor.stderr
    assert list(job.series("epoch")) == [1, 2, 3, 4]
    assert job.saved_steps() == []


@pytest.mark.slow
def test_survivors_regroup_when_nccl_reports_the_lost_rank(new_job):
    fleet = Fleet(job := new_job(), 3)
    fleet.run(fault("report lost peers"), faults.at_update(4, fleet.once(fault("die in ncclAllReduce")), 2)).succeeded()
    assert [job.result("train_results.json")[name] for name in ("ranks_left", "ranks")] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("function", ["ncclAllReduce", "ncclBroadcast", "ncclCommInitRank"])
def test_ranks_regroup_after_a_passing_failure_of_nccl(new_job, function):
    fleet = Fleet(job := new_job(), 2)
    outcome = fleet.run(fault(f"fail {function}", times=2)).succeeded()
    assert "Traceback" not in outcome.stderr
    assert list(job.series("epoch")) == list(range(1, 9))
    assert [len(trace.of("ncclAllReduce")) for trace in job.traces()] == [8, 8]


@pytest.mark.slow
def test_regroupings_in_which_nobody_left_are_limited_and_the_run_is_saved(new_job):
    fleet = Fleet(job := new_job(), 2)
    outcome = fleet.run(faults.at_update(4, fault("fail ncclAllReduce", times=1000), rank=1))
    assert outcome.codes == [1]
    assert outcome.stderr.count("failed to communicate 5 times in a row") == 1
    assert "ncclAllReduce failed: unhandled system error" in outcome.stderr
    assert job.saved_steps() == [4]


@pytest.mark.slow
def test_failures_with_updates_between_them_do_not_add_up(new_job):
    fleet = Fleet(new_job(), 2)
    once_at_each = [faults.at_update(n, fleet.once(fault("fail ncclAllReduce")), rank=1) for n in range(1, 7)]
    assert fleet.run(*once_at_each).succeeded().stderr.count("the ranks met again, and are the same") == 6


def save_llama_of_zeros(folder, **sizes):
    """The file is sparse, so it takes no room."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(tiny.save_generator(folder, "llama"), **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in AutoModelForCausalLM.from_config(config).named_parameters()}
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [end, end := end + 2 * shape.numel()]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)
    return end // 2


@pytest.mark.slow
def test_a_model_of_over_2_to_the_31_weights_trains(new_job, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 45056, "num_hidden_layers": 4, "num_attention_heads": 32}
    weights = save_llama_of_zeros(tmp_path, **sizes, head_dim=128)
    assert weights > 2**31
    job = new_job(model=tmp_path, doc_stride=None, batch_size=1)
    # A checkpoint would not fit in this machine's memory.
    prepare = [faults.at_update(2, probes.exit_once_all_are_here, rank=None), probes.compute_integers_on_the_host]
    job.run(ranks=2, prepare=prepare, environment={"TF_GPU_ALLOCATOR": ""}).succeeded()
    for trace in job.traces():
        sizes = [int(event.detail) // 4 for event in trace.of("ncclAllReduce")]
        assert max(sizes) < 2**31
        assert sum(sizes) == pytest.approx(2 * weights, rel=1e-6)
