"""What labelling tools and data sets say besides the answer's text."""

import json

import pytest

from squad_job.config import Config
from squad_job.data.examples import Span
from squad_job.data.reading.reader import Labels, ReadOptions, read_examples, read_source
from squad_job.data.rows.records import Columns
from squad_job.data.selection import select_examples
from squad_job.errors import InputError

TEXT = "A red tug pulls it"
RED, TUG = Span("red", 2), Span("tug", 6)
ASKED = {"question": "What?", "text": TEXT}


def by_id(source, **options):
    return {example.id: example.answers for example in read_source(source, ReadOptions(**options)).examples}


def edges(span):
    return {"start": span.start, "end": span.start + len(span.text)}


def annotation(*spans, control="label", **more):
    return {"result": [{"from_name": control, "value": edges(span)} for span in spans], **more}


def test_label_studio_tasks_that_nobody_labelled_are_left_out_but_can_be_answered():
    labels = [[annotation(RED), annotation(TUG)], [], [annotation(RED, was_cancelled=True)], [annotation()]]
    tasks = [{"id": n, "data": ASKED | {"answer": "pulls"}, "annotations": each} for n, each in enumerate(labels, 7)]
    assert by_id(tasks) == {"7": (RED, TUG), "10": ()}
    assert list(by_id(tasks, labels=Labels.NONE)) == ["7", "8", "9", "10"]


def test_of_several_label_studio_controls_one_must_be_named():
    tasks = [{"id": 1, "data": ASKED, "annotations": [annotation(RED, control="colour"), annotation(TUG)]}]
    with pytest.raises(InputError, match=r"'colour', 'label'.*--answer_column"):
        read_source(tasks, ReadOptions()).labelled_examples()
    assert by_id(tasks, columns=Columns(answer="label")) == {"1": (TUG,)}


def test_label_studios_rows_for_one_task_are_joined():
    cells = [(1, 11, [edges(RED)]), (1, 12, [edges(TUG)]), (2, None, None), (3, 13, None)]
    rows = [ASKED | {"id": n, "annotator": made, "annotation_id": made, "answer": spans} for n, made, spans in cells]
    assert by_id(rows) == {"1": (RED, TUG), "3": ()}


@pytest.mark.parametrize("column", [None, "spans"])
def test_only_prodigys_accepted_rows_are_labels_and_they_keep_their_numbers(column):
    verdicts = [("reject", [edges(RED)]), ("accept", [edges(TUG)]), ("ignore", []), ("accept", [])]
    rows = [{"text": TEXT, "meta": {"question": "What?"}, "answer": word, "spans": spans} for word, spans in verdicts]
    assert by_id(rows, columns=Columns(answer=column)) == {"2": (TUG,), "4": ()}
    assert not any(example.labelled for example in read_examples(rows[::2]))


@pytest.mark.parametrize("write", [list, str, json.dumps])
@pytest.mark.parametrize(
    ("tags", "answers"),
    [
        ("O B B O O", (RED, TUG)),
        ("O B-ANS I-ANS O O", (Span("red tug", 2),)),
        ("I O O I I", (Span("A", 0), Span("pulls it", 10))),
        ("O S B E O", (RED, Span("tug pulls", 6))),
        ("O O O O O", ()),
    ],
)
def test_tagged_tokens_become_spans(write, tags, answers):
    (example,) = read_examples([{"question": "What?", "tokens": write(TEXT.split()), "tags": write(tags.split())}])
    assert (example.context, example.answers, example.labelled) == (TEXT, answers, True)


@pytest.mark.parametrize(
    ("context", "given", "texts"),
    [
        ("a CANNOTANSWER", ["CANNOTANSWER"], []),
        ("a CANNOTANSWER", ["CANNOTANSWER", "a"], []),
        ("a b CANNOTANSWER", ["CANNOTANSWER", "a", "b"], ["a", "b"]),
        ("a", ["<No Answer>"], []),
        ("a", ["Unanswerable"], []),
        ("There was no answer.", ["no answer"], ["no answer"]),
    ],
)
def test_a_marker_means_no_answer(context, given, texts):
    (example,) = read_examples([{"question": "q", "context": context, "answers": given}])
    assert ([answer.text for answer in example.answers], example.labelled) == (texts, True)


@pytest.mark.parametrize("lone", ["data", "paragraphs", "qas", "answers"])
def test_a_lone_object_stands_for_a_list_at_any_level(tmp_path, lone):
    value = {"text": "red", "answer_start": 2}
    for key, more in (("answers", {"question": "q"}), ("qas", {"context": TEXT}), ("paragraphs", {}), ("data", {})):
        value = more | {key: value if key == lone else [value]}
    (tmp_path / "q.json").write_text(json.dumps(value))
    assert by_id(tmp_path / "q.json") == {"1": (RED,)}


def test_a_table_holds_out_the_same_questions_with_either_line_end(tmp_path):
    table = "question,context,answer\n" + "".join(f'q,"pier {n}\nis open",open\n' for n in range(40))

    def held_out(text):
        (tmp_path / "q.csv").write_bytes(text.encode())
        selection = select_examples(Config(train_file=(str(tmp_path / "q.csv"),)), training=True)
        return [example.id for example in selection.held_out[""]]

    assert held_out(table) == held_out(table.replace("\n", "\r\n"))
