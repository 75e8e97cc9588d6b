import numpy as np
import pytest
import tensorflow as tf

from squad_job.data.order import dropout_keys
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.stock.forward import row_dropout

SIZE = 999_999


def mask(*, seed=42, update=0, window=0, site=1, rate=0.1):
    keys = tf.constant(dropout_keys(update, global_batch=8, seed=seed))
    drawn = Dropout(keys, sites_taken=site - 1).next_site(rate).rows(keys[window][None], tf.zeros([1], tf.int32), SIZE)
    return drawn.numpy().ravel()


def correlations(a, b):
    """At every shift. Chance gives up to about 0.005."""
    a, b = (np.fft.rfft((each - each.mean()) / each.std()) for each in (a, b))
    return np.abs(np.fft.irfft(a * b.conj(), SIZE)) / SIZE


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_a_mask_drops_its_share_at_random_and_keeps_the_mean(rate):
    drawn = mask(rate=rate)
    assert (drawn == 0).mean() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / SIZE) ** 0.5)
    assert drawn.max() == pytest.approx(1 / (1 - rate))
    assert correlations(drawn, drawn)[1:].max() < 0.007


@pytest.mark.parametrize("other", [{"site": 2}, {"site": 35}, {"window": 1}, {"update": 1}, {"seed": 43}], ids=str)
def test_masks_are_independent_across_sites_windows_steps_and_seeds(other):
    assert correlations(mask(), mask(**other)).max() < 0.007


def test_one_value_is_dropped_independently_from_window_to_window():
    keys = tf.constant(dropout_keys(0, global_batch=SIZE, seed=42))
    drawn = Dropout(keys).next_site(0.1).mask(keys, tf.constant(7, tf.uint32)).numpy()
    assert (drawn == 0).mean() == pytest.approx(0.1, abs=1.2e-3)
    assert correlations(drawn, drawn)[1:].max() < 0.007


def test_a_key_follows_from_the_place_in_the_stream_whatever_the_batch():
    small = np.concatenate([dropout_keys(update, global_batch=4, seed=1) for update in (3, 4, 5)])
    assert small.tolist() == dropout_keys(1, global_batch=12, seed=1).tolist()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 48, 8), (2, 49, 8), (3, 2, 65, 65), (1, 1, 1, 70)], ids=str)
def test_xla_does_not_change_a_mask(shape):
    keys = tf.constant(dropout_keys(0, global_batch=shape[0], seed=0))
    plain, compiled = (
        row_dropout(Dropout(keys, own_program=own))(tf.ones(shape), 0.3).numpy() for own in (False, True)
    )
    assert plain.tolist() == compiled.tolist()


@pytest.mark.parametrize("on_the_left", [False, True])
def test_padding_does_not_change_a_stock_models_masks(on_the_left):
    keys = tf.constant(dropout_keys(0, global_batch=1, seed=0))

    def masks(padding):
        drop = row_dropout(Dropout(keys), left_padding=tf.constant([padding * on_the_left]))
        real, width = slice(padding, None) if on_the_left else slice(9), 9 + padding
        features, weights = drop(tf.ones([1, width, 5]), 0.5), drop(tf.ones([1, 2, width, width]), 0.5)
        return features[:, real].numpy().tolist(), weights[:, :, real, real].numpy().tolist()

    assert masks(0) == masks(7)
