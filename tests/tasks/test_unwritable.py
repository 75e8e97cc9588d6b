"""Answers that a model cannot generate, for lack of tokens, are counted and named."""

import csv
import html
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from squad_job import Config, Trainer
from tests import tiny

PLACES = Path(__file__).with_name("faults") / "t5-unwritable.csv"
NAMED = "3 of 4 have an answer that the model cannot generate, as its tokenizer loses or changes characters ({})"
ANSWERS = "'Río Frío', 'Sandøy', 'Białowo'"


@pytest.fixture(scope="module")
def ascii_t5(tmp_path_factory):
    folder = tiny.save_generator(tmp_path_factory.mktemp("t5"), "t5")
    pieces = ["<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 127))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return folder


def test_they_reach_the_log_the_report_and_the_card_which_quotes_no_answer(ascii_t5, tmp_path, caplog):
    answers = ["9 km²", "two\u00a0words", "Zürich"]  # The first has no unknown token, but comes back as "9 km2".
    with (train := tmp_path / "train.csv").open("w") as file:
        csv.writer(file).writerows([("question", "context", "answer"), *(("What?", each, each) for each in answers)])
    flags = {"total_steps": 1, "max_new_tokens": 2, "eager": True, "report_to": "none", "fsx_prefix": tmp_path}
    files = {"train_file": train, "validation_file": PLACES, "output_dir": tmp_path / "out"}
    Trainer(Config(model_name_or_path=ascii_t5, **flags | files)).train()
    card, report = ((tmp_path / "out" / name).read_text() for name in ("README.md", "eval_report.html"))
    assert all(NAMED.format(ANSWERS) in text for text in (caplog.text, html.unescape(report)))
    assert NAMED.removesuffix(" ({})") in card
    assert "training answers '9 km²', 'Zürich'" in caplog.text
    assert NAMED.replace("3 of 4", "2 of 3").format("ids '1', '3'") in card
    assert not any(answer in card for answer in ("Zürich", "Sandøy"))


@pytest.mark.slow
def test_evaluate_names_those_of_flan_t5(new_job):
    job = new_job(model="google/flan-t5-small", validation_file=PLACES, doc_stride=None, max_seq_length=None)
    assert NAMED.format(ANSWERS) in job.run("evaluate").succeeded().stderr
