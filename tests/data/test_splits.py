"""Groups, folds and unanswerable copies."""

import csv
import json
import math
import sys
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job import Config, Example, InputError, read_examples
from squad_job.data.bm25 import Bm25Index, ranked, terms_of
from squad_job.data.examples import Span, with_unique_ids
from squad_job.data.overlap import Overlap, training_hashes
from squad_job.data.selection import select_examples
from squad_job.data.splits import split_into_folds
from squad_job.data.unanswerable import unanswerable_copies
from tests import tiny
from tests.harness import ROOT, python

TOWN = str(ROOT / "docs" / "town.csv")


def sheet(path, group="document", documents=10, rows=40):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["question", "context", "answer", group])
        writer.writerows([f"What {n}?", f"Text {n} says w{n}x.", f"w{n}x", f"d{n % documents}"] for n in range(rows))
    return str(path)


def select(**settings):
    return select_examples(Config(**settings), training=True)


def documents_of(examples, documents=10):
    return {int(example.context.split()[1]) % documents for example in examples}


def answered(question, context, answer):
    return Example(answer, question, context, (Span(answer, context.index(answer)),))


@pytest.mark.parametrize(("column", "flag"), [("document", None), ("Document ", None), ("Source File", "source_file")])
def test_a_documents_rows_stay_on_one_side_of_the_split_and_of_every_fold(tmp_path, column, flag):
    settings = {"train_file": sheet(tmp_path / "q.csv", column), "group_column": flag}
    chosen = select(validation_split=0.3, **settings)
    for train, held_out in [(chosen.train, chosen.held_out[""]), *select(folds=3, **settings).folds]:
        assert len(train) + len(held_out) == 40
        assert len(documents_of(held_out)) in (3, 4)
        assert not documents_of(train) & documents_of(held_out)


def test_the_groups_can_be_ignored_and_a_single_document_is_split_by_context(tmp_path):
    plain = select(train_file=sheet(tmp_path / "plain.csv", "note")).held_out
    assert select(train_file=sheet(tmp_path / "q.csv"), group_column="context").held_out == plain
    assert select(train_file=sheet(tmp_path / "one.csv", documents=1)).held_out == plain


def test_a_document_column_that_is_the_context_and_a_squad_title_are_groups_too(tmp_path):
    rows = [{"question": f"Q{n}?", "document": f"Text {n // 2} is here.", "answer": "here"} for n in range(20)]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    assert len(select(train_file=tmp_path / "q.json", group_column="document").held_out[""]) == 2

    paragraphs = [each for article in json.loads(tiny.TRAIN.read_text())["data"] for each in article["paragraphs"]][:6]
    articles = [{"title": f"t{n}", "paragraphs": paragraphs[n::2]} for n in range(2)]
    (tmp_path / "squad.json").write_text(json.dumps({"data": articles}))
    folds = select(train_file=tmp_path / "squad.json", group_column="title", folds=2).folds
    expected = {frozenset(each["context"] for each in article["paragraphs"]) for article in articles}
    assert {frozenset(example.context for example in fold.held_out) for fold in folds} == expected


def test_a_missing_group_column_and_too_many_folds_get_their_fixes(tmp_path):
    file = sheet(tmp_path / "q.csv", documents=3)
    for name in (file, tiny.TRAIN):
        with pytest.raises(InputError, match=r"no 'paper' column\. The columns found are: .*--group_column"):
            select(train_file=name, group_column="paper")
    with pytest.raises(InputError, match=r"only 3 groups.*--folds 3, or pass --group_column context"):
        select(train_file=file, folds=5)
    with pytest.raises(InputError, match=r"only 25 contexts.*--folds 25"):
        select(train_file=TOWN, folds=26)


@given(
    rows=st.lists(st.tuples(st.integers(0, 15), st.sampled_from(["", "", "a", "b", "c"]), st.booleans()), min_size=4)
)
def test_each_question_is_held_out_once_and_no_fold_trains_on_its_context_or_group(rows):
    examples = [Example(str(n), "q", f"c{c}".upper() if up else f"c{c}", group=g) for n, (c, g, up) in enumerate(rows)]
    examples += [Example(f"x{n}", "q", f"apart {n}") for n in range(3)]
    folds = split_into_folds(examples, 3)
    assert Counter(each.id for fold in folds for each in fold.held_out) == Counter(each.id for each in examples)
    for train, held_out in folds:
        assert held_out and len(train) + len(held_out) == len(examples)
        assert not {each.context.lower() for each in train} & {each.context.lower() for each in held_out}
        assert not {each.group for each in train} & {each.group for each in held_out} - {""}


def test_a_copy_gets_the_most_similar_context_that_lacks_the_answer():
    examples = [
        answered("When does the night ferry sail?", "The night ferry sails at nine.", "nine"),
        answered("Who steers it?", "Ann steers the night ferry, which can sail at NINE.", "Ann"),
        answered("What is sold?", "Tea is sold on the ferry, which does not sail far.", "Tea"),
        answered("What grows there?", "Moss grows on the wall.", "Moss"),
    ]
    first, second, *_ = unanswerable_copies(examples, 2)
    assert [(each.question, each.context) for each in (first, second)] == [
        (examples[0].question, examples[number].context) for number in (2, 3)
    ]
    assert first.unanswerable and first.id != second.id
    assert len(unanswerable_copies(examples, 0.5)) == 2


def test_a_question_that_every_context_answers_cannot_be_paired():
    contracts = [answered("Who pays?", f"{name} pays the rent.", name) for name in ("Ann", "Bo", "Cy")]
    for examples in (contracts, contracts[:1]):
        with pytest.raises(InputError, match=r"no other context to pair.*Add questions about other contexts"):
            select_examples(Config(add_unanswerable=1), examples, examples, training=True)


@pytest.mark.parametrize("folds", [None, 3])
def test_held_out_copies_are_a_set_of_their_own_and_use_no_training_context(folds):
    chosen = select(train_file=TOWN, add_unanswerable=1, validation_split=0.2, folds=folds)
    assert [*chosen.held_out] == ["", "unanswerable"]
    originals, copies = chosen.held_out.values()
    assert len(copies) == sum(bool(each.answers) for each in originals)
    assert sum(each.is_copy for each in chosen.train) == sum(bool(each.answers) for each in chosen.train)
    for train, held_out in chosen.folds or [(chosen.train, originals)]:
        own = [copy for copy in copies if copy.id.partition("#")[0] in {each.id for each in held_out}]
        assert own and not {each.context for each in own} & {each.context for each in train}


def test_copies_do_not_hide_that_a_scored_question_was_trained_on():
    train = select(train_file=TOWN, add_unanswerable=1).train
    reworded = [replace(each, context=f"{each.context} So.") for each in train if each.answers][:20]
    assert len(Overlap.of(reworded, training_hashes(train)).by_answer) == 20


def test_ids_stay_unique_when_a_sheet_already_has_numbered_ones():
    examples = [Example(name, "q", "c") for name in ("1", "1#2", "1", "1#2", "1")]
    assert [each.id for each in with_unique_ids(examples)] == ["1", "1#2", "1#3", "1#2#2", "1#4"]


def test_the_ranking_is_that_of_bm25s_formula():
    texts = sorted({example.context for example in read_examples(TOWN)})
    counts, question = [Counter(terms_of(text)) for text in texts], "When does the last boat leave the island?"
    mean = sum(each.total() for each in counts) / len(texts)

    def score(own):
        having = {term: sum(term in each for each in counts) for term in terms_of(question)}
        return sum(
            math.log(1 + (len(texts) - having[term] + 0.5) / (having[term] + 0.5))
            * own[term]
            / (own[term] + 1.5 * (0.25 + 0.75 * own.total() / mean))
            for term in terms_of(question)
        )

    assert list(ranked(Bm25Index(texts).scores(question))) == sorted(range(len(texts)), key=lambda n: -score(counts[n]))
    assert list(ranked(Bm25Index(["?", "a", "b"]).scores("!"))) == [0, 1, 2]


@pytest.mark.parametrize("language", ["zh", "th"])
def test_a_script_with_no_spaces_finds_its_paragraph(real_data, language):
    examples = read_examples(real_data / "xquad" / f"xquad.{language}.json")[::6]
    texts = list(dict.fromkeys(example.context for example in examples))
    index = Bm25Index(texts)
    assert sum(texts[index.scores(each.question).argmax()] == each.context for each in examples) > 0.75 * len(examples)


def test_ranking_does_not_start_jax(tmp_path):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax" / "__init__.py").touch()
    (tmp_path / "jax" / "lax.py").write_text("def top_k(*_): raise SystemExit('It took the GPU.')")
    code = "from squad_job.data.bm25 import Bm25Index; Bm25Index(['a']); import jax.lax"
    environment = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "PATH": sys.prefix + "/bin"}
    python("-c", code, env=environment).succeeded()
    assert "It took the GPU" in python("-c", "import bm25s", env=environment).stderr
