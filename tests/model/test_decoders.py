"""Llama's family against PyTorch: logits, gradients, and generation from the cache."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
import torch
from transformers import AutoModelForCausalLM

from squad_job import InputError
from squad_job.data.prompts import PADDING, PROMPT_ROW, JoinedBatcher, Prompts
from squad_job.data.shapes import Grids, Shape
from squad_job.model.architectures.base import own_architecture
from squad_job.model.decoder import Decoder
from squad_job.model.files.finding import ModelFiles
from squad_job.model.generation import CompiledGeneration, generation_for
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.loading import build_model
from squad_job.tasks.generative.decoding import beam_search
from squad_job.tasks.generative.loss import TokenObjective
from tests import tiny

_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 128}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
MODELS = {
    "llama3": ("llama", {"rope_scaling": _LLAMA3, "tie_word_embeddings": True, "dtype": "bfloat16"}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "num_key_value_heads": 1}),
    "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "dtype": "float16"}),
    "mistral": ("mistral", {"sliding_window": 4, "head_dim": 12}),
    "qwen2": ("qwen2", _SLIDING | {"rope_scaling": _STRETCHED | {"type": "yarn"}}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
}
_OPENING = list(range(200, 240))
# Prompts and targets. They begin alike for different lengths, one is the beginning of another, and one comes twice.
WINDOWS = [
    ([*_OPENING, 5, 6, 7], [8, 9, 1]),
    ([90, 91], [92, 93, 94, 95, 96, 97, 1]),
    ([*_OPENING, 5, 6, 7, 8, 9, 1, 44], [45, 1]),
    ([*_OPENING[:7], *range(300, 440), *range(300, 420)], [1]),  # longer than a block of queries
    ([*_OPENING, 5, 6, 7], [8, 9, 1]),
]


def set_up(model, pairs, batching, max_length=288, *, gradients=False, precision="fp32", **options):
    firsts = np.cumsum([0, *(len(prompt + target) for prompt, target in pairs)])
    rows = [(first, len(prompt), len(target), 0) for first, (prompt, target) in zip(firsts, pairs, strict=False)]
    windows = Prompts(np.concatenate([p + t for p, t in pairs]).astype(np.int32), np.array(rows, PROMPT_ROW))
    execution = Execution(batching, precision, max_length, static_shapes=batching == "packed", **options)
    grids = Grids((Shape(2, max_length),), True) if execution.static_shapes else None
    batch = JoinedBatcher(windows, batching, 6, max_length, grids)(np.arange(len(pairs)))
    decoder = Decoder(own_architecture(model.config), model, execution, gradients=gradients)
    return execution, decoder, batch


def logits_of(model, pairs):
    _, decoder, batch = set_up(model, pairs, "flat", 448, eager=True)
    return decoder.target_logits(tf.nest.map_structure(tf.constant, batch), Dropout())[0].numpy()


class Subject:
    def __init__(self, folder, pairs=WINDOWS):
        self.model, self.pairs = build_model(ModelFiles.find(str(folder)), seed=0), pairs
        self.model.hold(tf.float32)
        self.theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    def ours(self, *layout, dropout=None, **options):
        """The targets' logits window by window, and the gradients by name."""
        execution, decoder, batch = set_up(self.model, self.pairs, *layout, gradients=True, **options)
        keys = np.arange(2 * len(batch.lengths), dtype=np.uint32).reshape(-1, 2)

        def both(batch):
            with tf.GradientTape() as tape:
                loss = TokenObjective(decoder)(batch, execution.dropout(tf.constant(keys), dropout)).loss_sum
            gradients = list(map(tf.convert_to_tensor, tape.gradient(loss, self.model.variables)))
            return decoder.target_logits(batch, Dropout())[0], gradients

        program = execution.program(both, "both", [decoder.batch_spec])
        logits, gradients = program(*execution.stage(batch))
        real = batch.targets != PADDING
        order = np.argsort(batch.segments.ravel()[batch.places[real]], kind="stable")
        pairs = zip(self.model.weights, gradients, strict=True)
        return logits.numpy()[real][order], {w.name: replace(w, variable=g).stored() for w, g in pairs}

    def expected(self):
        self.theirs.zero_grad()
        logits = torch.cat([self.theirs(torch.tensor([p + t])).logits[0, len(p) - 1 : -1] for p, t in self.pairs])
        targets = torch.tensor([token for _, target in self.pairs for token in target])
        torch.nn.functional.cross_entropy(logits, targets, reduction="sum").backward()
        return logits.detach().numpy(), {name: each.grad.numpy() for name, each in self.theirs.named_parameters()}


def assert_close(ours, theirs, tolerance=1e-5):
    assert np.abs(ours[0] - theirs[0]).max() < tolerance
    assert ours[1].keys() == theirs[1].keys()
    largest = max(np.abs(each).max() for each in theirs[1].values())
    assert max(np.abs(ours[1][name] - each).max() for name, each in theirs[1].items()) < tolerance * largest


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return {
        name: Subject(tiny.save_generator(tmp_path_factory.mktemp(name), kind, **options))
        for name, (kind, options) in MODELS.items()
    }


@pytest.mark.parametrize(("name", "batching"), [*((name, "flat") for name in MODELS), ("qwen2", "packed")])
def test_logits_and_gradients_are_pytorchs(subjects, name, batching):
    assert_close(subjects[name].ours(batching, eager=True), subjects[name].expected())


def test_and_so_they_are_on_plain_with_no_library(subjects):
    assert_close(subjects["qwen2"].ours("flat", eager=True, instruction_set="plain"), subjects["qwen2"].expected())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"checkpointing": True}, {"precision": "bf16"}], ids=str)
@pytest.mark.parametrize(("name", "batching"), [("qwen2", "flat"), ("qwen3", "packed")])
def test_and_so_they_are_compiled(subjects, name, batching, options):
    tolerance = 0.05 if "precision" in options else 1e-5
    assert_close(subjects[name].ours(batching, xla=True, **options), subjects[name].expected(), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["flat", "packed"])
def test_and_so_they_are_in_long_windows(subjects, batching):
    assert_close(subjects["qwen2"].ours(batching, 520, eager=True), subjects["qwen2"].expected())


@pytest.mark.slow
def test_dropout_is_the_same_in_every_layout(subjects):
    layouts = [("flat",), ("packed",), ("flat", 520)]
    flat, *others = (subjects["qwen2"].ours(*layout, dropout=0.3, eager=True) for layout in layouts)
    for other in others:
        assert_close(other, flat)
    name = "model.layers.0.self_attn.v_proj.weight"
    assert np.abs(flat[1][name] - subjects["qwen2"].expected()[1][name]).max() > 0.1


@pytest.mark.parametrize(("name", "batching"), [("qwen2", "flat"), ("qwen3", "packed")])
def test_the_cache_gives_the_logits_of_the_whole_text(subjects, name, batching):
    subject = subjects[name]
    _, decoder, batch = set_up(subject.model, WINDOWS, batching, eager=True)
    texts = [prompt for prompt, _ in WINDOWS]
    logits, state = decoder.begin(tf.nest.map_structure(tf.constant, batch))
    for step in range(6):  # More than a sliding window.
        expected = [subject.theirs(torch.tensor([text])).logits[0, -1].detach().numpy() for text in texts]
        assert np.abs(logits.numpy() - expected).max() < 1e-5
        if step == 2:
            texts, state = [texts[n] for n in (3, 1, 1)], decoder.pick(state, [3, 1, 1])
        texts = [[*text, 100 + 7 * step + row] for row, text in enumerate(texts)]
        logits, state = decoder.advance(tf.constant([text[-1] for text in texts]), state)


@pytest.mark.parametrize(
    ("questions", "beams", "most", "max_length"),
    [
        (5, 3, 8, 288),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(5, 1, 8, 288), (1, 2, 1, 288), (3, 2, 4, 1100)]),
    ],
)
def test_compiled_generation_finds_the_same_beams(subjects, questions, beams, most, max_length):
    """So many tokens end an answer that questions leave the search at different times."""

    def search(batching, **options):
        pairs = [([*range(200, 400)] * 3, [1]), *WINDOWS] if max_length > 600 else WINDOWS
        execution, decoder, batch = set_up(subjects["qwen2"].model, pairs[:questions], batching, max_length, **options)
        generation = generation_for(decoder, execution, beams, most)
        found = beam_search(*generation.begin(batch), beams=beams, max_new_tokens=most, end_ids=range(0, 1000, 4))
        return generation, [beam for own in found for beam in own]

    (_, expected), (generation, found) = search("flat", eager=True), search("packed", xla=True)
    assert isinstance(generation, CompiledGeneration)
    assert [beam.tokens for beam in found] == [beam.tokens for beam in expected]
    assert [beam.log_probability for beam in found] == pytest.approx(
        [each.log_probability for each in expected], abs=1e-4
    )
    assert len({len(beam.tokens) for beam in found}) >= min(most, 2)


def test_a_sliding_window_holds_in_a_prompt_that_is_longer_than_the_training_window(subjects):
    assert_close(subjects["mistral"].ours("flat", 3, eager=True), subjects["mistral"].expected())


def edited(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_the_rotation_is_read_as_transformers_5_writes_it(tmp_path):
    subject = Subject(tiny.save_generator(tmp_path, "llama", rope_scaling=_LLAMA3, rope_theta=50.0))
    edited(tmp_path, rope_scaling=None, rope_theta=10000.0, rope_parameters=_LLAMA3 | {"rope_theta": 50.0})
    subject.model = Subject(tmp_path).model
    assert_close(subject.ours("flat", eager=True), subject.expected())


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "rope_scaling.*spiral"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.*longrope"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "rope_scaling.*low_freq_factor"),
        ("mistral", {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.*factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("qwen3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(tmp_path, kind, changes, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "num_hidden_layers": 2} | changes))
    with pytest.raises(InputError, match=named):
        own_architecture(ModelFiles.find(str(tmp_path)).config())


@pytest.mark.slow
def test_smollm2_gives_pytorchs_logits():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = ModelFiles.find(name).tokenizer()(tiny.TRAIN.read_text()[:1500]).input_ids
    subject = Subject(name, [(ids[:1], ids[1:200]), (ids[:30], ids[200:300])])
    print(gap := np.abs(logits_of(subject.model, subject.pairs) - subject.expected()[0]).max())
    assert gap < 1e-3
