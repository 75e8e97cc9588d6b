import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job.config import Config
from squad_job.config.groups import WindowSettings
from squad_job.data.examples import Example
from squad_job.data.order import BatchSplit, Stream, deal, evaluation_batches
from squad_job.data.shapes import Grids, Shape
from squad_job.data.tokens import TextEncoder
from squad_job.data.windows import NO_LABEL, WINDOW_ROW, Batcher, Windows
from squad_job.tasks.extractive.windows import make_windows
from tests import tiny


def stream(updates, global_batch, window_count, seed=1):
    return np.concatenate(
        [Stream.of(range(window_count), seed).update(update, global_batch) for update in range(updates)]
    )


@given(window_count=st.integers(1, 40), global_batch=st.integers(1, 50))
def test_updates_cut_one_stream_of_whole_epochs(window_count, global_batch):
    windows = stream(window_count, global_batch, window_count)
    assert (np.sort(windows.reshape(global_batch, window_count)) == np.arange(window_count)).all()
    assert (windows == stream(1, global_batch * window_count, window_count)).all()


def test_the_shuffle_is_full_and_differs_by_epoch_and_seed():
    first, second = stream(2, 50_000, 50_000).reshape(2, -1)
    assert abs(np.corrcoef(first, np.arange(50_000))[0, 1]) < 0.02
    assert (first != second).any()
    assert (first != stream(1, 50_000, 50_000, seed=2)).any()


def test_dealing_loses_no_window_and_evens_out_the_tokens():
    lengths = np.random.RandomState(0).lognormal(5.07, 0.35, 48_000).clip(30, 384).astype(int)  # much like SQuAD's
    dealt, blind = [], []
    for update in np.arange(48_000).reshape(-1, 48):
        shards = np.array(deal(update, lengths, 8))
        assert shards.shape == (8, 6)
        assert sorted(shards.ravel()) == update.tolist()
        for slowness, split in ((dealt, shards), (blind, update.reshape(8, 6))):
            slowness.append(lengths[split].sum(1).max() / lengths[split].sum(1).mean())
    assert np.mean(dealt) < 1.05 < 1.15 < np.mean(blind)


@given(lengths=st.lists(st.integers(1, 99), min_size=1), size=st.integers(1, 9), padded=st.booleans())
def test_evaluation_takes_each_window_once(lengths, size, padded):
    batches = evaluation_batches(np.array(lengths), size, padded=padded)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert max(map(len, batches)) <= size


@pytest.mark.parametrize("batching", ["flat", "packed", "padded"])
@given(sizes=st.lists(st.integers(0, 92), min_size=1, max_size=40))
def test_every_layout_holds_each_window_whole_in_one_row(batching, sizes):
    examples = [Example(str(n), "a", f"{n % 10} " * size) for n, size in enumerate(sizes)]
    windows = make_windows(
        examples, TextEncoder(tiny.tokenizer()), WindowSettings(max_seq_length=96, doc_stride=0, max_query_length=8)
    )
    grids = Grids((Shape(4, 48), Shape(40, 96)), shared_rows=True) if batching == "packed" else None
    batch = Batcher(windows, batching, 40, 96, grids)(np.arange(len(sizes)))
    for index in range(len(sizes)):
        rows, columns = np.nonzero(batch.segments == index + 1)
        assert len(set(rows)) == 1
        assert batch.offsets[index] == rows[0] * batch.ids.shape[1] + columns[0]
        assert batch.ids[rows, columns].tolist() == windows.ids_and_types(index)[0].tolist()
        assert batch.positions[rows, columns].tolist() == list(range(sizes[index] + 4))
    assert batching != "flat" or batch.segments.all()


def labelled(starts):
    rows = np.zeros(len(starts), WINDOW_ROW)
    rows["start"] = starts
    return Windows(*[None] * 2, rows, *[None] * 4)


@given(st.lists(st.sampled_from([0, 0, 0, 0, 5, NO_LABEL]), max_size=15), st.sampled_from([0, 0.5, 1, 3, 99]))
def test_each_epoch_has_every_answer_and_its_share_of_other_negatives(starts, ratio):
    starts = np.array([5, *starts])
    negatives, others = set(np.flatnonzero(starts == 0)), set(np.flatnonzero(starts))
    share = min(int(ratio * (starts > 0).sum()), len(negatives))
    ours = Stream.of(labelled(starts), 1, ratio)
    epochs = ours.update(0, 16 * (len(others) + share)).reshape(16, -1)
    assert all(len(set(epoch)) == len(epoch) and set(epoch) >= others for epoch in epochs)
    assert len(set(epochs[:2].ravel()) & negatives) == min(2 * share, len(negatives))
    assert (ours.update(2, 5) == epochs.ravel()[10:15]).all()
    for taken in (3, epochs.size):
        assert ours.visited(taken).tolist() == list(dict.fromkeys(epochs.ravel()[:taken]))


def test_the_negatives_follow_from_the_seed():
    windows = labelled([5] * 10 + [0] * 1000)
    first, again, other = (Stream.of(windows, seed, 2).update(0, 30) for seed in (1, 1, 2))
    assert first.tolist() == again.tolist()
    assert len(set(first) & set(other)) < 15


@given(ranks=st.integers(1, 9), global_batch=st.integers(1, 40), most=st.integers(1, 8))
def test_any_number_of_ranks_shares_any_global_batch(ranks, global_batch, most):
    split = BatchSplit.of(Config(global_batch_size=global_batch, per_gpu_batch_size=most), ranks)
    lengths = np.random.RandomState(global_batch).randint(30, 384, global_batch)
    by_rank = [split.micro_batches_of(rank, lengths) for rank in range(ranks)]
    sizes = [len(each) for own in by_rank for each in own]
    assert sorted(number for own in by_rank for each in own for number in each) == list(range(global_batch))
    assert split.smallest_micro_batch == min(sizes) <= max(sizes) == split.batch_size <= most
    tokens = [sum(lengths[each].sum() for each in own) for own in by_rank]
    assert max(tokens) - min(tokens) <= lengths.max()
    assert BatchSplit.of(Config(**split.as_settings), ranks) == split
