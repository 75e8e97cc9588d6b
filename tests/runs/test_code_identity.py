"""A caller's schedule and loss are known by what they compute."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from squad_job import Config, InputError, Trainer
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.overrides import UserOverrides
from squad_job.runs.source_identity import by_source
from tests.test_trainer import config_of

EAGER = True
cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits


class Decay(tf.keras.optimizers.schedules.LearningRateSchedule):
    """It has no get_config."""

    def __init__(self, peak):
        self.peak = peak

    def __call__(self, update):
        return self.peak / (1 + tf.cast(update, tf.float32))


def identity(total_steps=20, **parts):
    return CodeIdentity.of(UserOverrides(**parts), Config(total_steps=total_steps, max_seq_length=32))


def is_same(earlier, now):
    return now.as_recorded({"course": earlier.course, "code": earlier.to_json()}).course == earlier.course


def readers_of(value):
    """Functions with one source, each of which reads the value from another kind of place."""
    table, pair, holder, tensor = {"value": value}, (0, value), SimpleNamespace(value=value), tf.constant(value)

    def keyword(*, given=value):
        return given

    return {
        "dict": lambda: table["value"],
        "tuple": lambda: pair[1],
        "attribute": lambda: holder.value,
        "keyword default": keyword,
        "tensor": lambda: tensor,
    }


@pytest.mark.parametrize("place", readers_of(0.0))
@pytest.mark.parametrize("part", ["schedule", "compute_loss"])
def test_a_value_counts_wherever_it_is_read_from(part, place):
    def of(value):
        read = readers_of(value)[place]
        parts = {
            "schedule": lambda update: read() / (update + 1),
            "compute_loss": lambda start, end, starts, ends: read() * cross_entropy(starts, start),
        }
        return identity(**{part: parts[part]})

    first = of(0.5)
    assert is_same(first, of(0.5))
    assert not is_same(first, of(0.501))


def test_other_code_that_computes_the_same_up_to_rounding_is_the_same():
    def by_hand(start, end, starts, ends):
        return tf.reduce_logsumexp(start, 1) - tf.gather(start, starts, batch_dims=1)

    earlier = identity(schedule=Decay(0.1), compute_loss=lambda start, _, starts, __: cross_entropy(starts, start))
    assert is_same(earlier, identity(schedule=lambda update: 0.1 / (1 + update), compute_loss=by_hand))


def test_a_jump_late_in_a_run_of_unknown_length_is_located_exactly():
    def dropping_at(step):
        return identity(None, schedule=lambda update: 1e-4 if update < step else 1e-5)

    assert is_same(dropping_at(20_000), dropping_at(20_000))
    assert not is_same(dropping_at(20_000), dropping_at(20_001))


def test_a_schedule_may_be_undefined_past_the_end():
    first, second = (identity(None, schedule=rates.__getitem__) for rates in ([0.1, 0.2], [0.1, 0.3]))
    assert not is_same(first, second)


def test_a_loss_that_differs_only_in_its_gradient_is_another():
    def of(through):
        return identity(
            compute_loss=lambda a, b, starts, ends: cross_entropy(starts, a) + through(cross_entropy(ends, b))
        )

    assert not is_same(of(tf.identity), of(tf.stop_gradient))


@pytest.mark.parametrize("place", ["dict", "tuple", "attribute", "tensor"])
def test_a_schedule_that_waits_for_a_callback_still_counts_with_its_values(place):
    def of(peak):
        state, source = {}, {"dict": {"peak": peak}, "tuple": (peak,), "attribute": SimpleNamespace(peak=peak)}
        held = source.get(place, tf.constant(peak))
        return identity(schedule=lambda update: (held, update / state["total"]))

    assert is_same(of(0.1), of(0.1))
    assert not is_same(of(0.1), of(0.2))


def test_a_term_that_a_callback_will_switch_on_counts():
    def of(weight):
        return identity(
            compute_loss=lambda a, b, starts, ends: cross_entropy(starts, a) + weight * ramp * cross_entropy(ends, b)
        )

    ramp = tf.Variable(0.0)
    assert not is_same(of(0.1), of(50))
    assert ramp.numpy() == 0


def test_a_random_loss_is_the_same_each_time():
    def of(noise, scale):
        return identity(compute_loss=lambda start, _, starts, __: cross_entropy(starts, start + scale[0] * noise([32])))

    assert is_same(of(tf.random.normal, [1]), of(tf.random.normal, [1]))
    assert not is_same(of(tf.random.normal, [1]), of(tf.random.normal, [2]))
    assert is_same(*(of(np.random.default_rng().random, [1]) for _ in range(2)))


def test_an_optimizer_counts_with_what_it_spares_from_decay():
    sparing = tf.keras.optimizers.AdamW()
    sparing.exclude_from_weight_decay(var_names=["bias"])
    plain = identity(optimizer=tf.keras.optimizers.AdamW())
    assert is_same(plain, identity(optimizer=tf.keras.optimizers.AdamW()))
    assert not is_same(plain, identity(optimizer=sparing))


def test_an_optimizer_may_have_a_schedule_with_no_config(job):
    Trainer(config_of(job, total_steps=2), optimizer=tf.keras.optimizers.SGD(Decay(0.1))).train()
    assert job.series("learning_rate") == pytest.approx({1: 0.1, 2: 0.05})
    with pytest.raises(InputError, match="schedule was"):
        Trainer(config_of(job, total_steps=2), optimizer=tf.keras.optimizers.SGD(Decay(0.2))).train()


def test_one_trainer_trains_again_when_its_schedule_reads_another_value_and_recalls_the_first(job):
    rates = {"peak": 0.01}
    trainer = Trainer(config_of(job, total_steps=2, run_name=None), schedule=lambda update: rates["peak"])
    weights = []
    for rates["peak"] in (0.01, 0.02, 0.01):
        trainer.train()
        weights.append(trainer._working.load().digest())
    assert weights[0] == weights[2] != weights[1]
    assert len(list(job.output.parent.iterdir())) == 2


def test_metrics_that_read_another_value_are_computed_again_without_training(job):
    bonus = {"points": 1}
    for bonus["points"] in (1, 2):
        scores = Trainer(config_of(job, total_steps=1), compute_metrics=lambda *_: {"own": bonus["points"]}).train()
        assert scores["own"] == job.result("eval_results.json")["own"] == bonus["points"]
    assert [line["step"] for line in job.metrics()] == [1]


def test_a_source_has_the_label_that_earlier_releases_stored(tmp_path):
    (path := tmp_path / "own.py").write_text(
        'def loss(a, b):\n    """Mostly a."""\n    return (0.7*a  # more\n        + 0.3 * max(b, 0))\n'
    )
    assert by_source(runpy.run_path(str(path))["loss"]) == "loss (7c4ce4af)"
