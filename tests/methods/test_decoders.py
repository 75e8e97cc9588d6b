"""The command on Llama's family, with each method, against PyTorch and peft."""

import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from squad_job import Config, Trainer, read_examples
from squad_job.data.order import Stream
from squad_job.runtime import devices
from tests import faults, tiny
from tests.harness import horovodrun, python, without_timings
from tests.tasks.test_generative import generated

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{context}\nQ: {question}"
ANSWERS = ["seven", None, "members", "早上", "the desk", "no"]
CONTEXTS = ["The ferry leaves at seven.", "Members pay at the desk, and the pool is closed on market days."]
ROWS = [{"question": f"Q{n}?", "context": CONTEXTS[n // 3], "answer": each or ""} for n, each in enumerate(ANSWERS)]
LORA = {"lora_rank": 4, "lora_alpha": 8, "lora_targets": "all"}
AS_IN_PYTORCH = {"lr_scheduler_type": "constant", "adam_epsilon": 1e-12, "total_steps": 6}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return tiny.save_generator(folder, "qwen3", tiny.CHAT, "bfloat16", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def chat_job(new_job, base, tmp_path_factory):
    (data := tmp_path_factory.mktemp("data") / "data.json").write_text(json.dumps(ROWS))
    usual = {"model": base, "train_file": data, "validation_file": data, "prompt_template": TEMPLATE}
    usual |= {"doc_stride": None, "max_new_tokens": 6, "batch_size": 4, "learning_rate": 0.02, "warmup_steps": 1}

    def make(**flags):
        job = new_job(**usual | flags)
        job.flags |= {"output_dir": job.output, "checkpoint_dir": job.checkpoints, "logging_dir": job.logs}
        return job

    return make


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def prompt_ids(tokenizer, message):
    return tokenizer.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True)


def loss_at(step, model, tokenizer):
    total, count = 0, 0
    for n in Stream.of(ROWS, 42).update(step - 1, 4):
        prompt = prompt_ids(tokenizer, TEMPLATE.format(**ROWS[n]))
        target = tokenizer(f"{ANSWERS[n] or 'unanswerable'}</s>").input_ids
        loss = model(torch.tensor([prompt + target]), labels=torch.tensor([[-100] * len(prompt) + target])).loss
        total, count = total + loss * len(target), count + len(target)
    return total / count


def answer(model, tokenizer, message, **options):
    ids = torch.tensor([prompt_ids(tokenizer, message)])
    (generated,) = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    text = tokenizer.decode(generated[ids.shape[1] :], skip_special_tokens=True).strip()
    return "" if text == "unanswerable" else text


def assert_follows(job, model, switch_steps=None):
    tokenizer = AutoTokenizer.from_pretrained(job.output)
    for step in range(1, 7):
        turn, since = divmod(step - 1, switch_steps or 6)
        if switch_steps:
            model.requires_grad_(False).model.layers[1 - turn % 2].requires_grad_()
        if not since:
            optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], eps=1e-12)
        optimizer.param_groups[0]["lr"] = 0.02 * (step > 1)  # The first update of a warmup has the rate 0.
        model.zero_grad()
        (loss := loss_at(step, model, tokenizer)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ours = [job.series(tag)[step] for tag in ("train_loss", "grad_norm")]
        assert ours == pytest.approx([loss.item(), norm.item()], rel=2e-4), step


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, {}),
        pytest.param(2, {"tuned": True, "lora_init": "pissa"}, marks=pytest.mark.slow),
        pytest.param(2, {"batching": "packed", "gradient_checkpointing": True, "num_beams": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_lora_follows_peft_and_peft_loads_what_it_learns(chat_job, base, ranks, flags):
    job = chat_job(batch_size=4 // ranks, checkpoint_frequency=1, save_total_limit=0, **LORA | AS_IN_PYTORCH | flags)
    job.run(ranks=ranks).succeeded()
    start = PeftModel.from_pretrained(load(base), job.checkpoint(1), is_trainable=True)
    for name, factor in start.named_parameters():  # In PiSSA's plain form, the second half of each factor is fixed.
        if "lora_" in name:
            learns = (torch.arange(factor.shape["lora_B" in name]) < 4).float()
            factor.register_hook(lambda g, learns=learns if "lora_B" in name else learns[:, None]: g * learns)
    assert_follows(job, start)

    adapted, merged = PeftModel.from_pretrained(load(base), job.output / "adapter"), load(job.output)
    assert type(adapted).__name__ == "PeftModelForCausalLM"
    ids, tokenizer = torch.arange(20)[None], AutoTokenizer.from_pretrained(job.output)
    theirs, ours, before = (model(ids).logits for model in (adapted, merged, load(base)))
    assert (theirs - ours).abs().max() < 1e-4 < 0.1 < (ours - before).abs().max()
    assert tokenizer.chat_template == tiny.CHAT
    options = {"max_new_tokens": 6, "num_beams": flags.get("num_beams", 1)}
    assert [(line["prompt"], line["predict"]) for line in generated(job.output)] == [
        (tokenizer.decode(prompt_ids(tokenizer, message)), answer(merged, tokenizer, message, **options))
        for message in (TEMPLATE.format(**row) for row in ROWS)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"badam_switch_steps": 2}], ids=str)
def test_full_fine_tuning_and_badam_follow_pytorch(chat_job, base, flags):
    job = chat_job(**AS_IN_PYTORCH | flags)
    job.run().succeeded()
    assert_follows(job, load(base), flags.get("badam_switch_steps"))

    code = re.findall(r"```python\n(.*?)```", (job.output / "README.md").read_text(), re.DOTALL)[-1]
    message = TEMPLATE.format(question="Where does the bus stop?", context="The bus stops at the old mill.")
    expected = answer(load(job.output), AutoTokenizer.from_pretrained(base), message, max_new_tokens=6)
    assert python("-c", code, cwd=job.output).succeeded().stdout.strip() in (expected, expected or "unanswerable")


def tensors_in(folder):
    paths = sorted(folder.rglob("*.safetensors"))
    return {(path.name, name): (each.dtype, each.tolist()) for path in paths for name, each in load_file(path).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [LORA | {"tuned": True}, {"badam_switch_steps": 4}, {"lora_rank": 2, "batching": "packed"}], ids=str
)
def test_in_mixed_precision_a_killed_run_resumes_bit_for_bit_on_two_ranks(chat_job, flags):
    flags = flags | {"precision": "bf16", "checkpoint_frequency": 3, "batch_size": 2, "dropout": 0.1}
    whole, killed = chat_job(**flags), chat_job(**flags)
    whole.run(ranks=2).succeeded()
    killed.run(ranks=2, prepare=[faults.at_update(7, faults.die)])
    assert "Resuming from step 6" in killed.run(ranks=2).succeeded().stderr
    assert list(map(without_timings, killed.metrics())) == list(map(without_timings, whole.metrics()))
    assert tensors_in(killed.output) == tensors_in(whole.output)
    assert tensors_in(killed.checkpoint(8)) == tensors_in(whole.checkpoint(8))
    assert "This run has finished" in killed.run(ranks=2).succeeded().stderr


@pytest.mark.slow
@pytest.mark.parametrize("method", [LORA, {"badam_switch_steps": 1}], ids=str)
def test_frozen_weights_stay_16_bit_and_the_trainer_keeps_what_it_learnt(base, tmp_path, method):
    flags = {"precision": "bf16", "total_steps": 2, "warmup_steps": 0, "learning_rate": 0.02, "max_new_tokens": 2}
    config = Config(model_name_or_path=base, fsx_prefix=tmp_path, eager=True, report_to=["none"], **flags | method)
    trainer = Trainer(config, train_examples=ROWS, eval_examples=ROWS[:1])
    trainer.train()
    assert {weight.variable.dtype.name for weight in trainer.model.weights if not weight.is_vector} == {"bfloat16"}
    (output,) = (tmp_path / "models").glob("*/*/model.safetensors")
    expected = load_file(output)
    assert not torch.equal(*(load(each).model.layers[1].mlp.up_proj.weight for each in (output.parent, base)))
    for name in ("trained", "recalled"):
        trainer.save_model(tmp_path / name)
        torch.testing.assert_close(load_file(tmp_path / name / "model.safetensors"), expected, rtol=0, atol=0)
        trainer.train()


def test_generation_stops_at_each_of_the_models_own_end_tokens(tmp_path):
    folder = tiny.save_generator(tmp_path / "model", "llama", tiny.CHAT)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([prompt_ids(tokenizer, TEMPLATE.format(**ROWS[0]))])
    generated = load(folder).generate(ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :].tolist()
    stop = next(token for token in generated if token != generated[0])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, stop]}))
    trainer = Trainer(Config(model_name_or_path=folder, prompt_template=TEMPLATE, eager=True, fsx_prefix=tmp_path))
    assert trainer.predict(ROWS[:1])[0]["answer"] == tokenizer.decode(generated[: generated.index(stop)]).strip()
    trainer.save_model(tmp_path / "export")
    assert load(tmp_path / "export").generation_config.eos_token_id == [1, stop]


@pytest.mark.slow
def test_a_resume_with_another_chat_template_is_refused(chat_job, base, tmp_path):
    job = chat_job(model=(folder := shutil.copytree(base, tmp_path / "model")), total_steps=2, eager=True)
    job.run().succeeded()
    (folder / "chat_template.jinja").write_text(tiny.CHAT.replace("brief", "kind"))
    job.run().refused("chat template")


def test_bad_models_are_refused_before_their_weights_are_read(chat_job, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    job, config = chat_job(model=folder), json.loads((folder / "config.json").read_text())

    def with_weights_of(share_of_memory):  # in bf16. There are three matrices in each of two layers.
        size = int(share_of_memory * devices.memory() / (2 * 6 * 32))
        (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": size}))

    with_weights_of(0.6)
    assert "badam" not in job.run().refused("needs at least", "fit with --lora_rank 8 --precision bf16")
    job.run("evaluate").refused("to answer in fp32", "fit with --precision bf16")
    with_weights_of(2)
    job.run(lora_rank=8, precision="bf16").refused("Choose a smaller model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} {% if %}")
    job.run().refused("chat template", "does not render")


@pytest.mark.slow
def test_smollm2_generates_pytorchs_answers_on_two_ranks(real_data, tmp_path):
    examples = read_examples(real_data / "squad/dev-v1.1.json")
    examples = [each for first in range(0, 10_000, 400) for each in examples[first : first + 2]]
    rows = [{"question": each.question.strip(), "context": each.context.strip()} for each in examples]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    flags = ["--model", SMOLLM2, "--input", data, "--output_dir", tmp_path / "out", "--fsx_prefix", tmp_path]
    flags += ["--prompt_template", TEMPLATE, "--max_seq_length", 768, "--per_device_eval_batch_size", 16]
    horovodrun(2, "-m", "squad_job", "predict", *flags).succeeded()
    model, tokenizer = load(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
    expected = [answer(model, tokenizer, TEMPLATE.format(**row), max_new_tokens=32) for row in rows]
    assert [line["predict"] for line in generated(tmp_path / "out")] == expected
