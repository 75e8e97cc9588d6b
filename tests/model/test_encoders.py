"""ModernBERT and DeBERTa against PyTorch, on windows that outgrow the sliding window and the buckets."""

import json
from functools import cache

import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto
from transformers import AutoModelForSequenceClassification, DebertaV2Config

from squad_job.data.examples import Example, Span
from squad_job.data.order import dropout_keys
from squad_job.data.reading.reader import read_examples
from squad_job.data.windows import Batch
from squad_job.errors import InputError
from squad_job.model.architectures.base import own_architecture
from squad_job.model.files.finding import ModelFiles
from squad_job.model.kernels.cpu.kernels import CpuKernels
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.gradients import gradients_of
from squad_job.model.kernels.layouts import Rows
from squad_job.model.kernels.positions import Pattern
from squad_job.model.loading import build_model
from tests import tiny
from tests.model.parity import EXAMPLES, LENGTH, Subject, assert_as_close_as_autocast, export, logits_from_pytorch

KEYS = dropout_keys(0, global_batch=3, seed=0)
LONG = 560
_STORY = " ".join(example.context for example in EXAMPLES) + " "
LONG_EXAMPLES = [*EXAMPLES[:2], Example("3", "Who pays?", _STORY * 14, (Span("Members", _STORY.index("Members")),))]
_DROPOUT = {f"{part}_dropout": 0.1 for part in ("attention", "embedding", "mlp", "classifier")}
_BIASES = {f"{part}_bias": True for part in ("attention", "norm", "mlp", "classifier")}
_CONVOLUTION = {"conv_kernel_size": 3, "conv_act": "gelu"}
MODELS = {
    "bert": ("bert", {}),
    "albert": ("albert", {}),
    "modernbert": ("modernbert", _DROPOUT),
    "modernbert with biases": ("modernbert", _DROPOUT | _BIASES | {"hidden_activation": "silu", "local_attention": 5}),
    "deberta-v3": ("deberta-v2", {}),
    "deberta-v2": ("deberta-v2", _CONVOLUTION),
    "deberta with its own projections": (
        "deberta-v2",
        {"share_att_key": False, "position_buckets": -1, "norm_rel_ebd": "none", "embedding_size": 16}
        | {"type_vocab_size": 2, "position_biased_input": True},
    ),
    "deberta with one term": ("deberta-v2", {"pos_att_type": ["p2c"]}),
    "deberta with no relative bias": ("deberta-v2", {"relative_attention": False, "position_biased_input": True}),
}
PUBLISHED = ["modernbert", "deberta-v2"]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    @cache
    def make(name, length=LENGTH):
        model_type, changes = MODELS[name]
        folder = tiny.save_model(tmp_path_factory.mktemp(model_type), model_type, positions=LONG, changes=changes)
        return Subject(folder, LONG_EXAMPLES if length == LONG else EXAMPLES, length, stock=False)

    return make


def assert_gradients_are_pytorchs(model, batching, **options):
    ours, theirs = model.as_in_pytorch(model.ours(batching, keys=KEYS, **options)[1]), model.by_pytorch(KEYS)
    assert ours.keys() == theirs.keys()
    assert max(np.abs(ours[name] - theirs[name]).max() for name in theirs) < 1e-5


@pytest.mark.parametrize("name", PUBLISHED)
def test_with_no_library_flat_gives_pytorchs_gradients_on_plain(subject, name):
    assert_gradients_are_pytorchs(subject(name), "flat", instruction_set="plain")


@pytest.mark.parametrize("batching", ["flat", "packed"])
@pytest.mark.parametrize(
    ("name", "length"),
    [
        *((name, LENGTH) for name in list(MODELS)[2:]),
        *((name, LONG) for name in PUBLISHED),
        pytest.param("bert", LONG, marks=slow),
    ],
)
def test_logits_and_with_dropout_on_gradients_are_pytorchs(subject, name, length, batching):
    model = subject(name, length)
    assert model.windows.lengths.max() > (512 if length == LONG else 20)
    assert np.abs(model.logits(batching) - model.pytorch_logits).max() < 1e-5
    assert_gradients_are_pytorchs(model, batching, eager=True)


@pytest.mark.parametrize(
    ("name", "length", "batching"),
    [
        pytest.param(
            name, length, batching, marks=[] if (name, batching, length) == ("modernbert", "flat", LENGTH) else slow
        )
        for name in PUBLISHED
        for length in (LENGTH, LONG)
        for batching in ("flat", "packed")
    ],
)
def test_so_are_the_traced_and_compiled_ones(subject, name, length, batching):
    assert_gradients_are_pytorchs(subject(name, length), batching, xla=True)


@slow
@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize(
    ("batching", "precision", "length"),
    [("flat", "bf16", LENGTH), ("packed", "bf16", LENGTH), ("packed", "fp16", LENGTH), ("flat", "bf16", LONG)],
)
def test_16_bit_gradients_are_about_as_close_as_pytorchs_autocast(subject, name, batching, precision, length):
    assert_as_close_as_autocast(subject(name, length), precision, KEYS, batching)


@pytest.mark.parametrize(
    ("name", "batching", "xla"),
    [
        *((name, "flat", False) for name in ("albert", *PUBLISHED)),
        *(pytest.param(name, "packed", True, marks=slow) for name in ("bert", *PUBLISHED)),
    ],
)
def test_checkpointing_changes_no_gradient(subject, name, batching, xla):
    options = {"keys": KEYS, "xla": xla, "eager": not xla}
    kept, recomputed = (subject(name).ours(batching, checkpointing=on, **options)[1] for on in (False, True))
    for one, other in zip(kept, recomputed, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-6 * xla)  # XLA fuses the two programs otherwise.


def test_debertas_buckets_are_pytorchs_at_the_published_sizes():
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    distances = np.arange(-4096, 4097)
    for buckets, farthest in [(256, 512), (256, 1024), (128, 4096), (8, 20)]:
        config = DebertaV2Config(position_buckets=buckets, max_relative_positions=farthest)
        expected = make_log_bucket_position(torch.tensor(distances), buckets, farthest) + buckets
        assert (own_architecture(config).table_rows(distances) == expected.clamp(0, 2 * buckets - 1).numpy()).all()


@pytest.mark.parametrize(
    ("name", "length", "checkpointing"),
    [
        ("modernbert", LENGTH, False),
        *(pytest.param(name, LONG, False, marks=slow) for name in ("bert", *PUBLISHED)),
        pytest.param("deberta-v2", LENGTH, False, marks=slow),
        pytest.param("modernbert with biases", LENGTH, True, marks=slow),
    ],
)
def test_xla_takes_no_part_of_a_batch_for_a_constant(subject, name, length, checkpointing):
    """It would compile again for every batch."""
    model = subject(name, length)
    execution = Execution("packed", "bf16", length, xla=True, static_shapes=True, checkpointing=checkpointing)
    program = execution.compiled(model.both_passes(execution), "both")
    inputs = tf.nest.map_structure(tf.constant, (model.batch(execution), np.resize(KEYS, (4, 2))))
    module = HloModuleProto.FromString(program.experimental_get_compiler_ir(*inputs)("hlo_serialized"))
    given = [each for each in tf.nest.flatten(inputs) if each.shape.num_elements()]
    assert len(module.host_program_shape.parameters) == len(given) + len(model.model.variables)


def test_checkpointing_runs_each_layer_twice(subject, monkeypatch):
    calls, attend = [], CpuKernels.attend
    monkeypatch.setattr(CpuKernels, "attend", lambda *arguments: calls.append(0) or attend(*arguments))
    model = subject("modernbert")
    model.ours("flat", checkpointing=True, eager=True)
    assert len(calls) == 2 * model.model.config.num_hidden_layers


@pytest.mark.parametrize(("radius", "most"), [(64, 8192 * 3 * 64), (None, 8192**2)])
def test_at_the_longest_window_no_tensor_outgrows_one_heads_scores(radius, most):
    width, heads, kernels = 8192, 4, Execution("packed", "fp32", 8192).kernels
    row, one = tf.ones([1, width], tf.int32), tf.ones([1], tf.int32)
    rows = Rows.of(Batch(row, row, row, row, 0 * one, width * one, one, one), None)

    def attend(x, kernel):
        pattern = Pattern(heads, sliding_radius=radius)
        return kernels.project_and_attend(x, [(kernel, None)], None, rows, pattern)[0]

    both_ways = tf.function(lambda x, kernel: gradients_of(attend, [x, kernel], x), autograph=False)
    graph = both_ways.get_concrete_function(tf.TensorSpec([width, 32]), tf.TensorSpec([32, 96])).graph.as_graph_def(
        add_shapes=True
    )
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    shapes = [tf.TensorShape(shape) for node in nodes for shape in node.attr["_output_shapes"].list.shape]
    assert max(shape.num_elements() or 0 for shape in shapes) == most


@pytest.mark.parametrize("name", ["modernbert", "deberta-v3", pytest.param("deberta-v2", marks=slow)])
def test_onnx_runtime_gives_pytorchs_logits_on_padded_rows(subject, name, monkeypatch):
    import onnxruntime
    import tf2onnx

    ours = subject(name)
    weights = {ours.model.short_name(weight.name): weight.variable for weight in ours.model.weights}
    encoder = own_architecture(ours.model.config).encoder(weights, Execution("portable", "fp32", LONG), gradients=False)
    signature = [tf.TensorSpec([None, None], tf.int32, name=each) for each in ("input_ids", "attention_mask")]

    @tf.function(input_signature=signature, autograph=False)
    def logits(ids, mask):
        positions, lengths = tf.zeros_like(ids) + tf.range(tf.shape(ids)[1]), tf.reduce_sum(mask, 1)
        batch = Batch(ids, 0 * ids, positions, mask, 0 * lengths, lengths, lengths, lengths)
        return tf.reshape(encoder(batch, Dropout()), [tf.shape(ids)[0], -1, 2])

    monkeypatch.setenv("TF2ONNX_CATCH_ERRORS", "false")  # Otherwise it copies the graph before each optimizer.
    converted, _ = tf2onnx.convert.from_function(logits, signature, opset=17)
    session = onnxruntime.InferenceSession(converted.SerializeToString(), providers=["CPUExecutionProvider"])
    for case in (ours, subject(name, LONG)):
        (found,) = session.run(None, {spec.name: case.inputs[spec.name].astype(np.int32) for spec in signature})
        assert np.abs(found.swapaxes(1, 2)[case.real] - case.pytorch_logits).max() < 1e-5


def load_edited(folder, model_type, changes):
    path = tiny.save_model(folder, model_type) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return build_model(ModelFiles.find(str(folder)), seed=0)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("modernbert", {"rope_parameters": {"full_attention": {"rope_type": "yarn", "rope_theta": 1e4}}}),
        ("modernbert", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("modernbert", {"hidden_activation": "xielu"}),
        ("modernbert", {"is_causal": True}),
        ("deberta-v2", {"pos_att_type": ["c2p", "p2p"]}),
        ("deberta-v2", {"conv_kernel_size": 3, "conv_groups": 2}),
        ("deberta-v2", {"attention_head_size": 16}),
        ("bert", {"hidden_act": "relu2"}),
    ],
    ids=str,
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, model_type, changes):
    with pytest.raises(InputError, match=f"sets {list(changes)[-1]} to .* not implemented"):
        load_edited(tmp_path, model_type, changes)


def test_a_modernbert_classifier_is_not_taken_for_a_head_that_answers(tmp_path):
    AutoModelForSequenceClassification.from_config(tiny.torch_model("modernbert").config).save_pretrained(tmp_path)
    assert build_model(ModelFiles.find(str(tmp_path)), seed=0).has_random_head


@slow
def test_modernbert_base_gives_pytorchs_logits_on_real_windows(real_data, tmp_path):
    name = "answerdotai/ModernBERT-base"
    by_length = sorted(read_examples(real_data / "squad/dev-v1.1.json"), key=lambda example: len(example.context))
    folder = export(Subject(name), tmp_path / "export")  # So that both have the same head.
    for examples, length in ((by_length[:10_000:4_900], 320), ([by_length[0], by_length[-1]], 960)):
        model = Subject(folder, examples, length)
        assert model.windows.lengths.max() > (512 if length > 512 else 128)
        for batching in ("flat", "packed"):
            print(batching, model.windows.lengths, gap := np.abs(model.logits(batching) - model.pytorch_logits).max())
            assert gap < 1e-3
    np.savez(folder / "inputs.npz", **model.inputs)
    assert np.abs(logits_from_pytorch("5.", [folder])[0][model.real] - model.pytorch_logits).max() < 1e-3
