"""Public data sets as people have them. The counts are those of their own descriptions."""

import numpy as np
import pytest

from squad_job import cli
from squad_job.config.groups import WindowSettings
from squad_job.data.reading.reader import ReadOptions, read_examples, read_file
from squad_job.data.rows.records import Columns
from squad_job.data.tokens import TextEncoder
from squad_job.evaluation.languages import language_hint
from squad_job.tasks.extractive.decoding import Limits, decode
from squad_job.tasks.extractive.windows import make_windows

LANGUAGES = ["ar", "de", "el", "en", "es", "hi", "ro", "ru", "th", "tr", "vi", "zh"]
# Questions, and how many are unanswerable.
COUNTS = {
    "squad/dev-v1.1.json": (10_570, 0),
    "squad/dev-v2.0.json": (11_873, 5_945),
    "squad/train-v1.1.rebuilt.json": (87_599, 0),
    "squad/train-v2.0.first10articles.json": (4_719, 348),
    "squad/cs224n-test-v2.0.unlabelled.json": (5_915, 0),
    "mrqa/SQuAD.dev.jsonl.gz": (10_507, 0),
    "covidqa/200423_covidQA.json": (1_380, 0),
    "cjk/cmrc2018_dev.json": (3_219, 0),
    "cjk/DRCD_dev.json": (3_524, 0),
    "cuad/test.first5contracts.json": (205, 135),
    "flat/transformers_run_qa_sample.json": (14, 6),
    "flat/custom_keys_no_offsets.jsonl": (50, 0),
    "flat/answers_dict_repr.csv": (200, 98),
    "flat/custom_columns.csv": (150, 0),
    **{f"flat/dev-v2.0.first240.{kind}": (240, 127) for kind in ("parquet", "jsonl", "numpy_repr.csv")},
    **{f"xquad/xquad.{language}.json": (1_190, 0) for language in LANGUAGES},
}
ANSWER_COLUMNS = {"flat/custom_keys_no_offsets.jsonl": "reference_answer", "flat/custom_columns.csv": "gold_answer"}


@pytest.mark.parametrize("name", COUNTS)
def test_every_question_is_read_and_every_training_answer_is_a_slice(real_data, name):
    reading = read_file(real_data / name, ReadOptions(Columns(answer=ANSWER_COLUMNS.get(name))))
    examples = reading.examples
    assert (len(examples), sum(example.unanswerable for example in examples)) == COUNTS[name]
    assert all(example.labelled == ("unlabelled" not in name) for example in examples)
    for example in examples:
        if example.answers:
            start, text = example.target.start, example.target.text
            assert example.context[start : start + len(text)] == text
    assert "covid" not in name or len(reading.repaired) == 234


def test_one_slice_dumps_alike_from_three_formats(real_data, capsys):
    paths = sorted(real_data.glob("flat/dev-v2.0.first240.*"))
    dumps = []
    for path in paths:
        cli.dispatch(["inspect", "--dump", str(path)])
        dumps.append(capsys.readouterr().out)
    assert len(dumps) == 3
    assert len(set(dumps)) == 1
    assert read_examples(paths[0]) == read_examples(real_data / "squad/dev-v2.0.json")[:240]


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_hint_names_the_language(real_data, language):
    hint = language_hint(read_examples(real_data / f"xquad/xquad.{language}.json"), "squad")
    if language in ("ar", "de", "es", "hi", "vi", "zh"):
        assert f"--language {language}" in hint
    else:
        assert (hint is not None) == (language == "th")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"])
def test_true_labels_decode_to_the_true_answer_in_every_language(real_data, name):
    from transformers import AutoTokenizer

    encoder = TextEncoder(AutoTokenizer.from_pretrained(name))
    for language in LANGUAGES:
        examples = read_examples(real_data / f"xquad/xquad.{language}.json")
        windows = make_windows(
            examples, encoder, WindowSettings(max_seq_length=384, doc_stride=128, max_query_length=64)
        )
        logits = [10 * np.eye(384, dtype=np.float32)[[row["start"], row["end"]]] for row in windows.rows]
        predictions = decode(examples, windows, logits, Limits(2, 384, allow_null=False))
        spans = dict(zip(contexts := list({e.context for e in examples}), encoder.ids_and_spans(contexts), strict=True))
        right = 0
        for example, prediction in zip(examples, predictions, strict=True):
            answer, truth = prediction.answer(0), example.target
            tokens, end = spans[example.context][1], truth.start + len(truth.text)
            # The truth, widened to the edges of the tokens that it begins and ends in.
            first = tokens[(tokens[:, 0] <= truth.start) & (truth.start < tokens[:, 1]), 0].min(initial=truth.start)
            last = tokens[(tokens[:, 0] < end) & (end <= tokens[:, 1]), 1].max(initial=end)
            right += answer.text == example.context[first:last]
        print(f"{name} {language}: {right / len(examples):.2%}")
        assert right >= 0.99 * len(examples), language
