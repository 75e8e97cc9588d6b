from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from squad_job.config.groups import WindowSettings
from squad_job.data.cache import WindowCache
from squad_job.data.examples import Example, Span, digest_of
from squad_job.data.reading.reader import read_examples
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.tasks.extractive.windows import SpanWindowing, make_windows
from tests import tiny

# WordPiece with truncation built in, byte-level BPE, and SentencePiece.
TOKENIZERS = ["sentence-transformers/all-MiniLM-L6-v2", "deepset/roberta-base-squad2", "albert/albert-base-v2"]


@cache
def tokenizer_and_encoder(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    return tokenizer, TextEncoder(tokenizer)


def labelled_texts(example, windows):
    for index in np.flatnonzero(windows.rows["start"] > 0):
        position, spans = windows.context_of(index)
        row = windows.rows[index]
        yield example.context[spans[row["start"] - position, 0] : spans[row["end"] - position, 1]]


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize(
    "settings",
    [
        WindowSettings(max_seq_length=48, doc_stride=16, max_query_length=64),
        WindowSettings(max_seq_length=384, doc_stride=128, max_query_length=64),
    ],
)
def test_windows_are_those_of_the_tokenizers_own_overflow(name, settings):
    tokenizer, encoder = tokenizer_and_encoder(name)
    examples = [Example(e.id, e.question, e.context * 6) for e in read_examples(tiny.DEV)[::5]]
    expected = tokenizer(
        [example.question for example in examples],
        [example.context for example in examples],
        truncation="only_second",
        max_length=settings.max_seq_length,
        stride=settings.doc_stride,
        return_overflowing_tokens=True,
    )
    windows = make_windows(examples, encoder, settings)
    ids, types = zip(*(windows.ids_and_types(index) for index in range(len(windows))), strict=True)
    assert [row.tolist() for row in ids] == expected["input_ids"]
    assert [row.tolist() for row in types] == expected.get("token_type_ids", [[0] * len(row) for row in ids])
    assert windows.rows["example"].tolist() == expected["overflow_to_sample_mapping"]


WORDS = st.sampled_from(["the", "Ferry", "unbelievably", "1,024", "naïve", "北京", "ภาษา", "🙂", "[SEP]", "</s>"])


@pytest.mark.parametrize("name", TOKENIZERS)
@given(words=st.lists(WORDS, min_size=1, max_size=60), data=st.data())
def test_every_token_is_in_a_window_and_every_label_is_its_whole_answer(name, words, data):
    _, encoder = tokenizer_and_encoder(name)
    gap = data.draw(st.sampled_from([" ", "  ", "\n", " \u00a0"]))
    first = data.draw(st.integers(0, len(words) - 1))
    text = gap.join(words[first : first + data.draw(st.integers(1, 3))])
    example = Example("q", "Which?", gap.join(words), (Span(text, sum(len(word + gap) for word in words[:first])),))
    settings = WindowSettings(max_seq_length=data.draw(st.integers(24, 64)), doc_stride=data.draw(st.integers(0, 12)))

    windows = make_windows([example], encoder, settings)

    seen = {token for row in windows.rows for token in range(row["context"], row["context"] + row["context_length"])}
    assert seen == set(range(len(windows.spans)))
    assert windows.lengths.max() <= settings.max_seq_length
    labelled = list(labelled_texts(example, windows))
    assert set(labelled) <= {text}
    assert labelled or len(windows) > 1


def windows_of(example, settings):
    return make_windows([example], TextEncoder(tiny.tokenizer()), settings)


def test_an_answer_at_character_0_is_an_answer():
    example = Example("q", "a", "b c d", (Span("b", 0),))
    assert list(
        labelled_texts(
            example, windows_of(example, WindowSettings(max_seq_length=16, doc_stride=2, max_query_length=8))
        )
    ) == ["b"]


def test_an_answer_cut_by_a_windows_edge_is_not_labelled_there():
    example = Example("q", "a", "b c d e f g h", (Span("e f", 6),))
    windows = windows_of(
        example, WindowSettings(max_seq_length=8, doc_stride=2, max_query_length=8)
    )  # b c d e | d e f g | f g h
    assert windows.rows[["start", "end"]].tolist() == [(0, 0), (4, 5), (0, 0)]


def test_text_that_spells_a_special_token_stays_text():
    ids, _ = windows_of(
        Example("q", "a", "b [SEP] \ud83d c"), WindowSettings(max_seq_length=32, doc_stride=2, max_query_length=8)
    ).ids_and_types(0)
    assert ids.tolist().count(tiny.tokenizer().sep_token_id) == 2


def test_an_empty_context_still_has_a_window():
    assert windows_of(
        Example("q", "a", ""), WindowSettings(max_seq_length=16, doc_stride=2, max_query_length=8)
    ).lengths.tolist() == [4]


def test_a_long_question_is_cut_and_one_that_leaves_no_room_is_named():
    example = Example("long-one", "a " * 30, "b c d")
    assert windows_of(
        example, WindowSettings(max_seq_length=16, doc_stride=4, max_query_length=8)
    ).lengths.tolist() == [3 + 8 + 3]
    with pytest.raises(InputError, match=r"leaves no room: question long-one .* take 12 of --max_seq_length 16"):
        windows_of(example, WindowSettings(max_seq_length=16, doc_stride=4, max_query_length=9))


def test_the_cache_serves_the_same_inputs_and_no_others(tmp_path):
    examples, encoder, settings = (
        read_examples(tiny.DEV),
        TextEncoder(tiny.tokenizer()),
        WindowSettings(max_seq_length=96, doc_stride=32, max_query_length=64),
    )

    def entries_after(examples=examples, encoder=encoder, settings=settings, **options):
        WindowCache([tmp_path], SpanWindowing(encoder, settings)).prepare(examples, digest_of(examples), **options)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("windows/*/rows.npy")}

    first = entries_after()
    assert entries_after() == first
    assert entries_after(overwrite=True) != first
    assert len(entries_after(examples=examples[1:])) == 2
    assert len(entries_after(settings=WindowSettings(max_seq_length=96, doc_stride=16, max_query_length=64))) == 3
    assert len(entries_after(encoder=tokenizer_and_encoder(TOKENIZERS[0])[1])) == 4


def test_a_damaged_cache_entry_is_built_again(tmp_path):
    examples = read_examples(tiny.DEV)
    windows = WindowCache(
        [tmp_path],
        SpanWindowing(
            TextEncoder(tiny.tokenizer()), WindowSettings(max_seq_length=128, doc_stride=32, max_query_length=64)
        ),
    )
    key = windows.prepare(examples, digest_of(examples))
    expected = windows.open(key).tokens.tolist()
    tokens = tmp_path / "windows" / key / "tokens.npy"
    tokens.write_bytes(tokens.read_bytes()[:500])
    assert windows.open(key) is None
    windows.prepare(examples, digest_of(examples))
    assert windows.open(key).tokens.tolist() == expected


def test_no_changed_byte_of_a_cache_entry_goes_unnoticed(tmp_path):
    examples = read_examples(tiny.DEV)
    windows = WindowCache(
        [tmp_path],
        SpanWindowing(
            TextEncoder(tiny.tokenizer()), WindowSettings(max_seq_length=128, doc_stride=32, max_query_length=64)
        ),
    )
    key = windows.prepare(examples, digest_of(examples))
    for path in sorted((tmp_path / "windows" / key).iterdir()):
        whole = path.read_bytes()
        path.write_bytes(whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:])
        assert windows.open(key) is None, path.name
        windows.prepare(examples, digest_of(examples))
        assert path.read_bytes() == whole


def test_a_window_that_holds_any_answer_is_labelled_with_one():
    context, answers = "b c d e f g h i j", (Span("b", 0), Span("c", 2), Span("j", 16))
    settings = WindowSettings(max_seq_length=8, doc_stride=1, max_query_length=8)  # b c d e | e f g h | h i j
    together = windows_of(Example("q", "a", context, answers), settings)
    assert together.rows["start"].tolist() == [3, 0, 5]
    a_row_each = [Example(str(number), "a", context, (answer,)) for number, answer in enumerate(answers)]
    apart = make_windows(a_row_each, TextEncoder(tiny.tokenizer()), settings)
    assert apart.rows["start"].tolist() == [3, 0, 5, 4, 0, 5, 3, 0, 5]


def test_no_window_of_cuad_that_holds_an_answer_is_taught_no_answer(real_data):
    examples = [each for each in read_examples(real_data / "cuad/test.first5contracts.json") if len(each.answers) > 1]
    windows = make_windows(
        examples,
        tokenizer_and_encoder(TOKENIZERS[0])[1],
        WindowSettings(max_seq_length=384, doc_stride=128, max_query_length=64),
    )
    further = 0
    for index, row in enumerate(windows.rows):
        (position, spans), example = windows.context_of(index), examples[row["example"]]
        held = [
            answer
            for answer in example.answers
            if spans[0, 0] <= answer.start and answer.start + len(answer.text.rstrip()) <= spans[-1, 1]
        ]
        assert bool(held) == (row["start"] > 0)
        if held:
            assert (
                held[0].text.strip()
                in example.context[spans[row["start"] - position, 0] : spans[row["end"] - position, 1]]
            )
            further += held[0] != example.answers[0]
    assert further > 0


def encoder_of(pieces, normalizer=None, pre_tokenizer=None, post_processor=None):
    """Builds a BPE tokenizer that has these pieces, and each of their beginnings and characters."""
    merges = [(piece[:n], piece[n]) for piece in pieces for n in range(1, len(piece))]
    tokens = dict.fromkeys([*"".join(pieces), *map("".join, merges)])
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, list(dict.fromkeys(merges))))
    backend.normalizer, backend.pre_tokenizer, backend.post_processor = normalizer, pre_tokenizer, post_processor
    return TextEncoder(SimpleNamespace(backend_tokenizer=backend))


def token_texts(encoder, text):
    ((_, spans),) = encoder.ids_and_spans([text])
    return [text[start:end] for start, end in spans]


@pytest.mark.parametrize(
    "trimming",
    [
        processors.RobertaProcessing(("</s>", 2), ("<s>", 0), trim_offsets=True, add_prefix_space=False),
        processors.ByteLevel(trim_offsets=True),
        processors.Sequence([processors.ByteLevel(trim_offsets=True)]),
        None,
    ],
)
@pytest.mark.parametrize("splitting", [[], [pre_tokenizers.Whitespace()]])
def test_offsets_lose_no_character_to_a_space_that_the_tokenizer_added(trimming, splitting):
    adding = pre_tokenizers.Sequence([*splitting, pre_tokenizers.ByteLevel(add_prefix_space=True)])
    encoder = encoder_of(["Ġby", "ĠI", "Ġ$", "Ġmy"], None, adding, trimming)
    assert token_texts(encoder, "by I $ my") == ["by", "I", "$", "my"]


@pytest.mark.parametrize(
    ("normalizer", "text", "expected"),
    [
        (normalizers.StripAccents(), "ole\u0301 ole", ["ole\u0301", "ole"]),
        (normalizers.NFC(), "ne\u0301 ole", ["ne\u0301", "ole"]),
        (normalizers.Replace("q", ""), "qole oleq", ["qole", "oleq"]),
        (None, "oleß ole", ["oleß", "ole"]),
        (normalizers.BertNormalizer(), "\ufeffole\u200b \ufffdole", ["ole", "ole"]),
    ],
)
def test_letters_that_a_tokenizer_drops_stay_in_their_word(normalizer, text, expected):
    assert token_texts(encoder_of(["ole", "né"], normalizer, pre_tokenizers.WhitespaceSplit()), text) == expected


def test_labels_hold_the_first_letters_that_a_tokenizers_own_offsets_lose():
    from transformers import AutoTokenizer

    encoder = TextEncoder(
        AutoTokenizer.from_pretrained(Path(tiny.__file__).parent / "faults_in_models/first-letter-lost.csv.model")
    )
    context = "De boot legt aan in Veldhaven bij de brug."
    for text in "De", "Veldhaven", "bij de brug":
        example = Example("q", "Waar?", context, (Span(text, context.index(text)),))
        assert list(labelled_texts(example, make_windows([example], encoder, WindowSettings()))) == [text]
    # Runs that 1.1.0 began hold this.
    assert encoder.behaviour == "545aecda42dfeeb593bc76e3683731cf8436c9278c94a31dd2496e2b148d33c4"
