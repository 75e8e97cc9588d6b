import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from squad_job import Config, InputError, Trainer, cli, read_examples
from squad_job.data.order import Stream
from squad_job.runtime import devices
from tests import faults, tiny
from tests.harness import ROOT, assert_same_tensors, without_timings

TEMPLATE = "{context}\nQ: {question}\nA:"


class InPyTorch:
    def __init__(self, name):
        self.decoder_only = not AutoConfig.from_pretrained(name).is_encoder_decoder
        builder = AutoModelForCausalLM if self.decoder_only else AutoModelForSeq2SeqLM
        self.model, loading = builder.from_pretrained(name, output_loading_info=True)
        self.faults = loading["missing_keys"] + loading["unexpected_keys"]
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def loss_sum_and_tokens(self, prompt, answer):
        ids = self.tokenizer(prompt).input_ids
        target = self.tokenizer(f" {answer}</s>" if self.decoder_only else answer).input_ids
        ids, labels = (ids + target, [-100] * len(ids) + target) if self.decoder_only else (ids, target)
        return self.model(torch.tensor([ids]), labels=torch.tensor([labels])).loss * len(target), len(target)

    def answer(self, prompt, **options):
        ids = self.tokenizer(prompt, return_tensors="pt").input_ids
        (written,) = self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        text = self.tokenizer.decode(written[ids.shape[1] * self.decoder_only :], skip_special_tokens=True).strip()
        return "" if text == "unanswerable" else text

    def probability(self, prompt, max_new_tokens):
        """Returns the probability of the greedy answer."""
        ids = self.tokenizer(prompt, return_tensors="pt").input_ids
        options = {"max_new_tokens": max_new_tokens, "output_logits": True, "return_dict_in_generate": True}
        written = self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        return torch.cat(written.logits).softmax(-1).max(-1).values.prod().item()


def generated(folder, prefix=""):
    return [json.loads(line) for line in (folder / f"{prefix}generated_predictions.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module", params=["t5", "gpt2", pytest.param("mt5", marks=pytest.mark.slow)])
def writer(request, tmp_path_factory):
    return tiny.save_generator(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def writing_job(new_job):
    def make(model, **flags):
        job = new_job(model=model, **{"doc_stride": None, "max_seq_length": 128, "max_new_tokens": 12} | flags)
        job.flags |= {"output_dir": job.output, "checkpoint_dir": job.checkpoints, "logging_dir": job.logs}
        return job

    return make


def test_two_ranks_follow_pytorch_in_loss_and_in_beam_search(writing_job, writer, tmp_path):
    contexts = ["The ferry leaves at seven.", "Members pay at the desk, and the pool is closed on market days."]
    answers = ["7 o'clock", None, "members", "早上", "the desk", None, "no"]
    rows = [{"question": f"Q{n}?", "context": contexts[n % 2], "answer": each or ""} for n, each in enumerate(answers)]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    flags = {"train_file": data, "validation_file": data, "prompt_template": TEMPLATE, "dropout": 0, "num_beams": 3}
    job = writing_job(writer, total_steps=25, warmup_steps=0, learning_rate=1e-2, batch_size=2, **flags)
    scores = job.run(ranks=2, report_to="none").json

    before, prompts = InPyTorch(writer), [TEMPLATE.format(**row) for row in rows]
    chosen = Stream.of(rows, 42).update(0, 4)
    sums, tokens = zip(
        *(before.loss_sum_and_tokens(prompts[n], answers[n] or "unanswerable") for n in chosen), strict=True
    )
    loss = sum(sums) / sum(tokens)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(before.model.parameters(), 1.0)
    assert [job.series(tag)[1] for tag in ("train_loss", "grad_norm")] == pytest.approx(
        [loss.item(), norm.item()], rel=1e-4
    )

    after, lines = InPyTorch(job.output), generated(job.output)
    assert after.faults == []
    assert lines == [
        {
            "id": str(n),
            "prompt": prompt,
            "label": answer or "",
            "predict": after.answer(prompt, num_beams=3, max_new_tokens=12),
        }
        for n, (prompt, answer) in enumerate(zip(prompts, answers, strict=True), 1)
    ]
    assert "早上" in (job.output / "generated_predictions.jsonl").read_text()
    assert scores.keys() >= {"exact", "f1", "NoAns_f1", "bleu_4", "rouge_1", "rouge_2", "rouge_l"}
    assert job.series("eval_rouge_l") == {25: scores["rouge_l"]}
    assert (job.output / "eval_report.html").exists()

    # The export brings its template, and its answers end at different lengths.
    greedy = writing_job(job.output, num_beams=1, per_device_eval_batch_size=4, eager=True)
    cli.dispatch(["predict", *greedy.words(input=data, output_dir=job.output)])
    assert generated(job.output) == lines
    assert [line["predict"] for line in generated(job.output, "predict_")] == [
        after.answer(p, max_new_tokens=12) for p in prompts
    ]


@pytest.mark.slow
def test_it_resumes_bit_for_bit_in_mixed_precision(writing_job, writer):
    flags = {"checkpoint_frequency": 3, "precision": "bf16", "max_eval_samples": 4, "max_seq_length": 64}
    whole, killed = writing_job(writer, **flags), writing_job(writer, **flags)
    outcomes = [whole.start(), killed.start(prepare=[faults.at_update(5, faults.die)])]
    assert "had their context cut" in outcomes[0].wait().succeeded().stderr
    outcomes[1].wait()
    assert "Resuming from step 3" in killed.run().succeeded().stderr
    assert_same_tensors(whole.output / "model.safetensors", killed.output / "model.safetensors")
    assert list(map(without_timings, killed.metrics())) == list(map(without_timings, whole.metrics()))
    assert generated(killed.output) == generated(whole.output)


def test_what_the_task_lacks_is_refused(tiny_model, tmp_path):
    def refused(model, message, **flags):
        with pytest.raises(InputError, match=message):
            Trainer(Config(model_name_or_path=model, **usual | flags)).train()

    usual = {"train_file": tiny.DEV, "max_seq_length": 128, "fsx_prefix": tmp_path, "report_to": "none"}
    gpt2 = tiny.save_generator(tmp_path / "gpt2", "gpt2")
    refused(gpt2, "{title}", prompt_template="{title} {question} {context}")
    refused(gpt2, "(?=.*--lora_rank)(?=.*extractive)(?=.*Llama)", lora_rank=2)
    refused(gpt2, "--doc_stride", doc_stride=16)
    refused(gpt2, "--batching padded", batching="flat")
    refused(gpt2, "--task", task="extractive")
    refused(gpt2, "1024 positions", max_new_tokens=1024)
    refused(tiny_model, "--num_beams.*generative", num_beams=2)
    refused(tiny_model, "writes its answers.*--teacher", teacher=gpt2)


def test_t5_is_never_given_fp16_unasked(monkeypatch):
    from squad_job.model.kernels.execution import Execution

    monkeypatch.setattr(devices, "fastest_precision", lambda training: "fp16")
    assert [Execution.choose(Config(), kind, 96, training=True).precision for kind in ("t5", "gpt2")] == [
        "fp32",
        "fp16",
    ]


def test_the_loop_knows_no_task():
    for name in ("training/loop", "training/step", "training/loader", "training/evaluation", "inference/run_windows"):
        source = (ROOT / "squad_job" / f"{name}.py").read_text().lower()
        assert not any(word in source for word in ("generative", "extractive", "task.name", "config.task"))


@pytest.mark.slow
def test_flan_t5_writes_pytorchs_answers_at_any_batch_and_number_of_ranks(writing_job, real_data):
    name, data = "google/flan-t5-small", real_data / "squad/dev-v1.1.json"
    theirs, expected = InPyTorch(name), {}
    for batch, ranks in [(1, 1), (16, 1), (1, 2), (16, 2)]:
        job = writing_job(name, validation_file=data, max_eval_samples=200, max_seq_length=None, max_new_tokens=None)
        scores = job.run("evaluate", ranks=ranks, per_device_eval_batch_size=batch).json
        lines = generated(job.output)
        assert [line["id"] for line in lines] == [example.id for example in read_examples(data)[:200]]
        expected = expected or {line["id"]: theirs.answer(line["prompt"], max_new_tokens=32) for line in lines}
        same = sum(line["predict"] == expected[line["id"]] for line in lines)
        print(f"batch {batch}, {ranks} ranks: {same} of 200, {scores}")
        assert same >= 198
