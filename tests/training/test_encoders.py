"""ModernBERT, DeBERTa, long windows and checkpointing, through the command."""

import json

import numpy as np
import pytest
import sentencepiece
from peft import PeftModel
from safetensors.numpy import load_file

from squad_job import load_model, read_examples
from squad_job.config.groups import WindowSettings
from squad_job.data.shapes import evaluation_grids
from squad_job.data.tokens import TextEncoder
from squad_job.data.windows import Batcher
from squad_job.model.files.finding import ModelFiles
from squad_job.tasks.extractive.windows import make_windows
from tests import tiny
from tests.harness import assert_same_tensors
from tests.methods import oracle

FAMILIES = ["modernbert", "deberta-v2"]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: tiny.save_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def run(job, name, **flags):
    """Returns the output folder, and each step's loss."""
    places = {f"{kind}_dir": job.prefix / name / kind for kind in ("output", "logging", "checkpoint")}
    job.run(**{"total_steps": 4, "max_eval_samples": 4} | places | flags).succeeded()
    lines = map(json.loads, (places["logging_dir"] / "metrics.jsonl").read_text().splitlines())
    return places["output_dir"], [line["train_loss"] for line in lines if "train_loss" in line]


def changed_between(before, after):
    first, last = (load_file(folder / "model.safetensors") for folder in (before, after))
    return {name for name in first if (first[name] != last[name]).any()}


@pytest.mark.parametrize(
    ("family", "adapted"),
    [("modernbert", {"Wqkv"}), pytest.param("deberta-v2", {"query_proj", "value_proj"}, marks=slow)],
)
def test_lora_adapts_attention_and_peft_loads_it(job, models, family, adapted):
    output, _ = run(job, "lora", model=models[family], lora_rank=4, learning_rate=0.02, eager=True)
    in_layers = {name for name in changed_between(models[family], output) if "layer" in name}
    assert {name.split(".")[-2] for name in in_layers} == adapted
    with_adapter = PeftModel.from_pretrained(oracle.load(models[family]), output / "adapter").base_model
    windows = oracle.windows_of(tiny.DEV)
    theirs, ours, before = (
        oracle.logits(model, windows, 0).detach()
        for model in (with_adapter, oracle.load(output), oracle.load(models[family]))
    )
    assert (theirs - ours).abs().max() < 1e-4 < 0.01 < (ours - before).abs().max()


@pytest.mark.parametrize("family", ["modernbert", pytest.param("deberta-v2", marks=slow)])
def test_badam_reaches_every_layer_while_a_teacher_teaches(job, models, tiny_model, family):
    flags = {"badam_switch_steps": 2, "teacher": tiny_model, "gradient_checkpointing": True, "eager": True}
    output, _ = run(job, "badam", model=models[family], warmup_steps=0, **flags)
    weights, changed = load_file(output / "model.safetensors"), changed_between(models[family], output)
    assert {name for name in weights if ".layer" in name and name.endswith("weight")} <= changed
    assert not any("embeddings" in name for name in changed)


@slow
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_checkpointing_gives_the_same_run(new_job, models, tiny_model, family):
    job = new_job(tuned=True, model=models.get(family, tiny_model), dropout=0.1)
    (kept, losses), (recomputed, same) = (run(job, str(on), gradient_checkpointing=on) for on in (False, True))
    assert losses == same
    assert_same_tensors(kept / "model.safetensors", recomputed / "model.safetensors")


@slow
def test_debertas_dropout_is_the_same_in_every_layout_and_on_two_ranks(job, models):
    job.flags["model"] = models["deberta-v2"]
    _, expected = run(job, "flat")
    assert run(job, "ranks", ranks=2, batch_size=3, batching="packed", skip_xla=True)[1] == pytest.approx(
        expected, abs=1e-5
    )
    assert run(job, "padded", batching="padded", skip_xla=True)[1] == pytest.approx(expected, abs=1e-5)


def test_what_cannot_work_is_refused(job, models):
    job.run(model=models["modernbert"], max_seq_length=tiny.POSITIONS + 1).refused("--max_seq_length", tiny.POSITIONS)
    job.run(model=models["modernbert"], batching="padded").refused("transformers has none for modernbert")
    job.run(gradient_checkpointing=True, batching="padded").refused("--gradient_checkpointing", "Drop --batching")


def test_load_model_still_gives_debertas_transformers_class(models):
    assert type(load_model(models["deberta-v2"])[0]).__name__ == "TFDebertaV2ForQuestionAnswering"


def test_an_answer_in_sentencepiece_tokens_has_no_leading_space(tmp_path):
    examples = [example for example in read_examples(tiny.TRAIN) if example.answers]
    pieces = {
        f"{kind}_piece": f"[{name}]" for kind, name in [("pad", "PAD"), ("bos", "CLS"), ("eos", "SEP"), ("unk", "UNK")]
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([f"{example.question} {example.context}" for example in examples]),
        model_prefix=tmp_path / "spm",
        vocab_size=400,
        minloglevel=2,
        **pieces | {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3},
    )
    tiny.torch_model("deberta-v2").config.save_pretrained(tmp_path)
    tokenizer = ModelFiles.find(str(tmp_path)).tokenizer()  # As published, with no tokenizer.json.
    contexts, with_a_space = [example.context for example in examples], 0
    for example, (_, spans) in zip(examples, TextEncoder(tokenizer).ids_and_spans(contexts), strict=True):
        raw = tokenizer(example.context, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        with_a_space += sum(example.context[start] == " " for start, _ in raw)
        assert [example.context[a:b] for a, b in spans] == [example.context[a:b].strip() for a, b in raw]
        assert example.answers[0].start in spans[:, 0]
    assert with_a_space > 100


def test_in_evaluation_a_long_window_counts_as_several(tmp_path):
    file = tiny.write_squad(tmp_path / "long.json", ("the ferry leaves " * 7000, ("when", "ferry")))
    settings = WindowSettings(max_seq_length=2048, doc_stride=32, max_query_length=64)
    windows = make_windows(read_examples(file), TextEncoder(tiny.tokenizer()), settings)
    for batching, grids in (("flat", None), ("packed", evaluation_grids(16, 2048, shared_rows=True))):
        batcher = Batcher(windows, batching, 16, 2048, grids)
        batches = batcher.evaluation_batches()
        assert sorted(np.concatenate(batches)) == list(range(len(windows)))
        assert max(batcher(chosen).ids.size for chosen in batches) <= 16 * 512 < windows.lengths.sum()
