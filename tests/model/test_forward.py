import shutil
from functools import cache, partial

import numpy as np
import pytest
import tensorflow as tf

from squad_job.cluster import Cluster
from squad_job.data.reader import read_examples
from squad_job.model.dropout import Dropout, dropout_key, hashed_mask, philox_mask
from squad_job.tasks.extractive import span_inference
from squad_job.tasks.span_objective import window_losses
from squad_job.training.evaluator import Evaluator
from squad_job.training.execution import Execution
from tests import tiny
from tests.model.parity import Subject, assert_close, export, logits_from_pytorch

KEY = dropout_key(0, 0, 0, 0)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return cache(lambda family: Subject(tiny.save_model(tmp_path_factory.mktemp(family), family)))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("batching", ["flat", "packed"])
def test_unpadded_logits_and_gradients_are_the_stock_models(subject, family, batching):
    assert_close(subject(family).ours(batching, eager=True), subject(family).stock())


@pytest.mark.parametrize(
    ("family", "batching", "xla"),
    [("albert", "flat", False), ("bert", "packed", True), ("bert", "padded", False), ("mpnet", "padded", False)],
)
def test_traced_and_compiled_passes_agree_too(subject, family, batching, xla):
    assert_close(subject(family).ours(batching, xla=xla), subject(family).stock())


def test_the_fused_pass_of_evaluation_agrees_too(subject):
    bert = subject("bert")
    execution = Execution("flat", "fp32", bert.length, lanes=2)
    evaluator = Evaluator(span_inference(bert.model, execution, window_losses), execution, Cluster(), 2, bar=False)
    logits = np.concatenate([row.ravel() for row in evaluator.run(bert.windows).outputs])
    assert np.abs(logits - bert.stock()[0]).max() < 1e-4


@pytest.mark.parametrize("batching", ["flat", "packed", "padded"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.06)])
def test_mixed_precision_is_close_and_leaves_the_model_as_it_was(subject, batching, precision, tolerance):
    bert = subject("bert")
    before = bert.stock()
    mixed = bert.ours(batching, precision, eager=True)
    assert_close(mixed, before, tolerance)
    assert np.abs(mixed[0] - before[0]).max() > 1e-5
    assert (bert.stock()[0] == before[0]).all()


@pytest.mark.parametrize("batching", ["flat", "packed", "padded"])
def test_dropout_follows_from_its_key_alone(subject, batching):
    def logits(key, rate=None):
        return subject("bert").ours(batching, key=key, dropout=rate, eager=True)[0]

    assert (logits(KEY) == logits(KEY)).all()
    assert (logits(KEY) != logits(dropout_key(0, 0, 1, 0))).all()
    assert (logits(KEY, 0.0) == logits(None)).all()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_dropout_has_the_stock_models_sites_and_rates(subject, family, monkeypatch):
    rates = []
    monkeypatch.setattr(Dropout, "next_site", lambda self, rate: rates.append(rate))
    subject(family).ours("padded", eager=True)
    stock, rates[:] = list(rates), []
    subject(family).ours("flat", eager=True)
    assert rates == stock != []


def test_the_gradient_under_dropout_is_the_slope_of_the_loss():
    from squad_job.data.batches import Batch
    from squad_job.model.attention import flat_attention

    batch = Batch(*[None] * 4, tf.constant([0, 3]), tf.constant([3, 5]), None, None)
    qkv, direction = tf.random.stateless_normal([2, 8, 24], [1, 2])
    weights = tf.random.stateless_normal([8, 8], [3, 4])

    def loss(qkv):
        return tf.reduce_sum(weights * flat_attention(qkv, batch, 2, Dropout(tf.constant(KEY)).next_site(0.3), None))

    with tf.GradientTape() as tape:
        tape.watch(qkv)
        value = loss(qkv)
    slope = (loss(qkv + 2e-3 * direction) - loss(qkv - 2e-3 * direction)) / 4e-3
    assert float(tf.reduce_sum(tape.gradient(value, qkv) * direction)) == pytest.approx(float(slope), rel=2e-3)


@pytest.mark.parametrize("draw", [philox_mask, partial(hashed_mask, xla=True)], ids=["philox", "hashed"])
def test_dropout_drops_its_share_at_random_and_keeps_the_mean(draw):
    dropout, ones = Dropout(tf.constant(KEY), draw=draw), tf.ones([999, 1001])
    first, second = (dropout(ones, 0.1).numpy() for _ in range(2))
    assert (first == 0).mean() == pytest.approx(0.1, abs=2e-3)
    assert first.mean() == pytest.approx(1, abs=2e-3)
    # The correlation with itself and with the next site's mask, at every shift. Chance gives up to about 0.005.
    a, b = (np.fft.rfft((mask.ravel() - 1) * 3) for mask in (first, second))
    assert np.abs(np.fft.irfft(a * a.conj(), first.size)[1:]).max() / first.size < 0.007
    assert np.abs(np.fft.irfft(a * b.conj(), first.size)).max() / first.size < 0.007


@pytest.mark.parametrize("size", [1, 32768, 32769])
def test_xla_does_not_change_a_mask(size):
    masks = [hashed_mask(tf.constant(KEY), tf.constant(size), 0.3, xla=xla).numpy() for xla in (False, True)]
    assert masks[0].tolist() == masks[1].tolist()


@pytest.mark.parametrize("version", ["4.57.", "5."])
def test_pytorch_loads_each_export_and_gives_the_same_logits(subject, version, tmp_path):
    subjects = [subject(family) for family in [*tiny.FAMILIES, "mpnet"]]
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
