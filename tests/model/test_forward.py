import shutil
from functools import cache

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.gpu_step.check import relative_error
from squad_job import Config
from squad_job.data.order import dropout_keys
from squad_job.data.reading.reader import read_examples
from squad_job.inference.run_windows import run_windows
from squad_job.inference.tf_runner import TensorFlowRunner
from squad_job.model.forward import Forward
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.tasks.extractive.loss import SpanObjective, span_inference, window_losses
from squad_job.tasks.extractive.task import span_batcher
from tests import tiny
from tests.model.parity import (
    Subject,
    assert_as_close_as_autocast,
    assert_close,
    error_over_autocasts,
    export,
    logits_from_pytorch,
)

KEYS = dropout_keys(0, global_batch=3, seed=0)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return cache(lambda family: Subject(tiny.save_model(tmp_path_factory.mktemp(family), family)))


@pytest.mark.parametrize("family", tiny.families())
@pytest.mark.parametrize("batching", ["flat", "packed"])
def test_unpadded_logits_and_gradients_are_the_stock_models(subject, family, batching):
    assert_close(subject(family).ours(batching, eager=True), subject(family).expected)


@pytest.mark.parametrize(
    ("family", "batching", "xla"),
    [("albert", "flat", False), ("albert", "packed", True), ("mpnet", "padded", False), ("mpnet", "padded", True)],
)
def test_traced_and_compiled_passes_agree_too(subject, family, batching, xla):
    assert_close(subject(family).ours(batching, xla=xla, static_shapes=xla), subject(family).expected)


@pytest.mark.parametrize("xla", [False, True])
def test_a_traced_mpnet_has_pytorchs_bucket_for_every_distance(subject, xla):
    import torch
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

    distances, encoder = np.arange(-512, 513, dtype=np.int32), subject("mpnet").model.stock.mpnet.encoder
    buckets = tf.function(lambda each: encoder._relative_position_bucket(each), jit_compile=xla)(tf.constant(distances))
    assert buckets.numpy().tolist() == MPNetEncoder.relative_position_bucket(torch.tensor(distances)).tolist()


def test_the_fused_pass_of_evaluation_agrees_too(subject):
    bert = subject("bert")
    execution = Execution("flat", "fp32", bert.length, lanes=2)
    objective = SpanObjective(Forward(bert.model, execution, gradients=False), window_losses)
    inference = span_inference(objective, execution, lambda windows, size: span_batcher(execution, windows, size, None))
    runner = TensorFlowRunner(inference, execution, Config(per_device_eval_batch_size=2, disable_tqdm=True))
    logits = np.concatenate([row.ravel() for row in run_windows(runner, bert.windows).outputs])
    assert np.abs(logits - bert.expected[0]).max() < 1e-4


@pytest.mark.parametrize("batching", ["flat", "packed", "padded"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.06)])
def test_mixed_precision_is_close_and_leaves_the_model_as_it_was(subject, batching, precision, tolerance):
    bert = subject("bert")
    before = bert.expected
    mixed = bert.ours(batching, precision, eager=True)
    assert_close(mixed, before, tolerance)
    assert np.abs(mixed[0] - before[0]).max() > 1e-5
    assert (bert.stock()[0] == before[0]).all()


@pytest.mark.parametrize("family", tiny.families())
def test_dropout_has_the_stock_models_sites_and_rates(subject, family, monkeypatch):
    rates = []
    monkeypatch.setattr(Dropout, "next_site", lambda self, rate: rates.append(rate))
    subject(family).ours("padded", keys=KEYS, eager=True)
    stock, rates[:] = list(rates), []
    subject(family).ours("flat", keys=KEYS, eager=True)
    assert rates == stock != []


@pytest.mark.parametrize(
    ("family", "batching", "options"),
    [
        ("bert", "flat", {"xla": True}),
        ("bert", "packed", {"xla": True}),
        ("bert", "padded", {"xla": True}),
        ("bert", "padded", {"xla": True, "static_shapes": True}),
        ("distilbert", "flat", {"eager": True}),
        ("distilbert", "packed", {"eager": True}),
        ("electra", "packed", {}),
    ],
    ids=str,
)
def test_with_dropout_on_every_gradient_is_that_of_pytorchs_autodiff(subject, family, batching, options):
    model = subject(family)
    ours, theirs = model.as_in_pytorch(model.ours(batching, keys=KEYS, **options)[1]), model.by_pytorch(KEYS)
    assert ours.keys() == theirs.keys()
    assert max(np.abs(ours[name] - theirs[name]).max() for name in theirs) < 1e-5
    assert relative_error(ours, model.by_pytorch(KEYS[::-1])) > 0.1, "the masks made no difference"


@pytest.mark.parametrize("activation", ["gelu_new", "relu"])
def test_so_are_the_gradients_of_other_activations(activation, tmp_path):
    config = tiny.save_model(tmp_path, "bert", layers=1) / "config.json"
    config.write_text(config.read_text().replace('"gelu"', f'"{activation}"'))
    model = Subject(tmp_path)
    assert (
        relative_error(model.as_in_pytorch(model.ours("packed", keys=KEYS, xla=True)[1]), model.by_pytorch(KEYS)) < 1e-5
    )


@pytest.mark.parametrize(("family", "precision"), [("bert", "bf16"), ("bert", "fp16"), ("albert", "bf16")])
def test_compiled_16_bit_gradients_are_about_as_close_as_pytorchs_autocast(subject, family, precision):
    assert_as_close_as_autocast(subject(family), precision, KEYS)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "albert/albert-base-v2"])
def test_so_are_those_of_pretrained_models_on_real_windows(real_data, name, precision, tmp_path):
    examples = [e for e in read_examples(real_data / "squad/dev-v1.1.json")[::53] if len(e.context) < 480]
    folder = export(Subject(name), tmp_path / name.split("/")[1])  # So that both have the same head.
    # ALBERT's gradients are ill-conditioned, so that in bf16 one batch's ratio is anywhere from 0.7 to 2.
    batches = (Subject(folder, examples[first : first + 3], length=140) for first in (0, 3))
    assert np.mean([error_over_autocasts(each, precision, KEYS) for each in batches]) < 2


@pytest.mark.parametrize("version", ["4.57.", "5."])
def test_pytorch_loads_each_export_and_gives_the_same_logits(subject, version, tmp_path):
    subjects = [subject(family) for family in [*tiny.families(), "mpnet"]]
    folders = [export(each, tmp_path / str(number)) for number, each in enumerate(subjects)]
    for each, logits in zip(subjects, logits_from_pytorch(version, folders), strict=True):
        assert np.abs(logits[each.real] - each.ours("padded", eager=True)[0]).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-cased-distilled-squad",
    ],
)
def test_pretrained_models_agree_with_the_stock_model_and_with_pytorch(name, tmp_path):
    assert_agrees_with_stock_and_pytorch(Subject(name), tmp_path)


@pytest.mark.slow
def test_pretrained_albert_agrees_on_real_windows(real_data, tmp_path):
    # On our toy sentences its gradients are ill-conditioned: the stock model's own move by 5e-3 with the padding.
    examples = [e for e in read_examples(real_data / "squad/dev-v1.1.json")[::53] if len(e.context) < 480][:3]
    assert_agrees_with_stock_and_pytorch(Subject("albert/albert-base-v2", examples, length=140), tmp_path)


def assert_agrees_with_stock_and_pytorch(pretrained, tmp_path):
    stock = pretrained.stock()
    for batching in ("flat", "packed"):
        assert_close(pretrained.ours(batching, eager=True), stock)
    folder = export(pretrained, tmp_path / "export")
    for version in ("4.57.", "5."):
        assert np.abs(logits_from_pytorch(version, [folder])[0][pretrained.real] - stock[0]).max() < 1e-4
    shutil.rmtree(folder)
