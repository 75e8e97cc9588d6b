import pytest

from tests import faults, tiny
from tests.harness import assert_same_tensors, without_timings

PISSA, BADAM = {"lora_rank": 2, "lora_init": "pissa"}, {"badam_switch_steps": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        PISSA | {"precision": "bf16"},
        BADAM | {"precision": "fp16"},
        {"lora_rank": 2, "batching": "packed", "precision": "fp16"},
        BADAM | {"batching": "packed", "gradient_accumulation_steps": 2},
        PISSA | {"batching": "padded", "load_best_model_at_end": True, "eval_steps": 2},
    ],
    ids=str,
)
def test_a_taught_student_resumes_bit_for_bit_on_two_ranks_in_mid_block(new_job, others, tmp_path, flags):
    flags = flags | {"model": tiny.save_model(tmp_path, "bert"), "teacher": others[0], "checkpoint_frequency": 3}
    whole, killed = new_job(**flags), new_job(**flags)
    whole.run(ranks=2).succeeded()
    killed.run(ranks=2, prepare=[faults.at_update(7, faults.die)])
    outcome = killed.run(ranks=2, prepare=[faults.print_final_weights]).succeeded()

    assert "Resuming from step 6" in outcome.stderr
    assert len({line for line in outcome.stdout.splitlines() if line.startswith("weights")}) == 1
    assert list(map(without_timings, killed.metrics())) == list(map(without_timings, whole.metrics()))
    for path in whole.output.rglob("*.safetensors"):
        assert_same_tensors(path, killed.output / path.relative_to(whole.output))
