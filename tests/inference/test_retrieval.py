"""Answering from documents, and drafting labels for them."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from squad_job import Collection, InputError, Predictor, cli, read_document, read_examples
from squad_job.runtime.files import read_json
from tests import harness, tiny
from tests.documents import PARAGRAPHS, write_in_each_format, write_lines, write_pdf

TELESCOPE, PLOTS = "When was the main telescope put in?", "How many plots does the site have?"


@pytest.fixture(scope="module")
def predictor(exported):
    return Predictor(exported.output, handle_impossible_answer=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Twelve PDFs with a cover page and one paragraph each, and a scan."""
    folder = tmp_path_factory.mktemp("town") / "docs"
    folder.mkdir()
    for number, paragraph in enumerate(PARAGRAPHS[:12]):
        write_pdf(folder / f"{number:02}.pdf", [[], [paragraph]])
    write_lines(folder / "scan.pdf", [None])
    return folder


@pytest.fixture
def run(exported, folder, tmp_path, monkeypatch):
    """Runs a command in this process, beside a copy of the documents."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "docs")
    Path("questions.txt").write_text(f"{TELESCOPE}\n{PLOTS}\n")
    usual = ["--model", exported.output, "--version_2_with_negative", "false", "--disable_tqdm"]
    return lambda command, *words: cli.dispatch(list(map(str, [command, *usual, *words])))


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with Path(path).open("w", newline="") as file:
        (writer := csv.DictWriter(file, rows[0])).writeheader()
        writer.writerows(rows)


def test_each_format_gives_the_same_answers_and_the_pdf_gives_the_page(predictor, tmp_path):
    paths = write_in_each_format(tmp_path, PARAGRAPHS[:6])
    replies = [predictor.across_documents(TELESCOPE, Collection([path]), top_k=3) for path in paths]
    for path, own in zip(paths, replies, strict=True):
        text = read_document(path).text
        assert [text[each["start"] : each["end"]] for each in own] == [each["answer"] for each in own]
        assert [each["answer"].split() for each in own] == [each["answer"].split() for each in replies[0]]
        assert [each["score"] for each in own] == pytest.approx([each["score"] for each in replies[0]], abs=1e-5)
        assert {each["document"] for each in own} == {str(path)}
    text = read_document(paths[0]).text
    pages = [sum(text.index(one) <= each["start"] for one in PARAGRAPHS[:6]) for each in replies[0]]
    assert [each["page"] for each in replies[0]] == pages and replies[1][0]["page"] is None


def test_a_retrieved_passage_is_answered_as_if_it_were_the_context(predictor):
    text = "\n\n".join(f"{each} {each}" for each in PARAGRAPHS)
    found = predictor.across_documents(TELESCOPE, Collection({"town": text}), retrieve=1)
    alone = predictor(TELESCOPE, passage := f"{PARAGRAPHS[3]} {PARAGRAPHS[3]}")
    shift = text.index(passage)
    assert found == pytest.approx(
        alone | {"start": alone["start"] + shift, "end": alone["end"] + shift, "document": "town", "page": None}
    )


def test_a_passage_that_matches_better_wins_between_answers_that_the_model_finds_as_good(predictor):
    same = {"ferry.txt": PARAGRAPHS[3], "telescope.txt": PARAGRAPHS[3], "other.txt": "Nothing."}
    assert predictor.across_documents(TELESCOPE, same, retrieve=0)["document"] == "ferry.txt"
    assert predictor.across_documents(TELESCOPE, same, retrieve=2)["document"] == "telescope.txt"


def test_predict_names_the_document_the_page_and_what_it_left_out(run):
    reply = run("predict", "--question", TELESCOPE, "--context_file", "docs", "--retrieve", 1)
    assert (reply["document"], reply["page"], list(reply["left_out"])) == ("docs/03.pdf", 2, ["docs/scan.pdf"])
    with pytest.raises(InputError, match=r"scan\.pdf: its pages are scanned"):
        run("predict", "--question", TELESCOPE, "--context_file", "docs", "docs/scan.pdf")
    with pytest.raises(InputError, match="--retrieve searches the documents of --context_file"):
        run("predict", "--question", TELESCOPE, "--context", "Members pay.", "--retrieve", 1)

    Path("asked.csv").write_text(f"question\n{TELESCOPE}\n{PLOTS}\n")
    run("predict", "--input", "asked.csv", "--context_file", "docs", "--retrieve", 1, "--output_dir", "out")
    lines = list(map(json.loads, Path("out/predict_answers.jsonl").read_text().splitlines()))
    assert [(each["document"], each["page"]) for each in lines] == [("docs/03.pdf", 2), ("docs/02.pdf", 2)]
    assert lines[0]["answer"] == reply["answer"]


def test_the_table_has_a_row_for_each_file_that_was_left_out(run):
    run("predict", "--question_file", "questions.txt", "--context_file", "docs", "--output_dir", "out")
    *answered, scan = rows_of("out/predict_table.csv")
    assert len(answered) == 24 and {(each["page"], each["left_out"]) for each in answered} == {("2", "")}
    assert (scan["document"], scan["answer"]) == ("docs/scan.pdf", "") and "OCR" in scan["left_out"]


def test_evaluate_scores_the_answers_from_the_collection_and_fits_a_confidence(run, predictor, exported):
    examples = [each for each in read_examples(tiny.DEV) if each.answers]
    contexts = list(dict.fromkeys(each.context for each in examples))
    Path("notes").mkdir()
    for number, text in enumerate(contexts[1:]):
        Path(f"notes/{number}.txt").write_text(text)
    write_rows("notes/asked.csv", [{"question": each.question, "answer": each.target.text} for each in examples])
    flags = ("--validation_file", "notes/asked.csv", "--context_file", "notes", "--retrieve", 2)
    scores = run("evaluate", *flags, "--output_dir", "out")

    collection = Collection(sorted(Path("notes").glob("*.txt")))
    pairs = [(row["question"], row["answer"]) for row in rows_of("notes/asked.csv")]
    found = [any(answer.lower() in each.text.lower() for each in collection.retrieve(q, 2)) for q, answer in pairs]
    assert 0 < sum(found) < len(found) and scores["retrieval_recall"] == pytest.approx(100 * sum(found) / len(found))
    expected = [predictor.across_documents(question, collection, retrieve=2) for question, _ in pairs]
    assert list(json.loads(Path("out/eval_predictions.json").read_text()).values()) == [
        each["answer"] for each in expected
    ]
    assert json.loads(Path("out/calibration.json").read_text())["fitted_on"]["questions"] == len(pairs)
    assert f"from <bdi>{expected[0]['document']}</bdi>" in Path("out/eval_report.html").read_text()
    assert not Path("out/eval_review.csv").exists()
    refitted = Predictor(exported.output, calibration="out/calibration.json", handle_impossible_answer=False)
    shown = next(each for each in read_json(Path("out/eval_nbest_predictions.json"))["1"] if each["text"])["confidence"]
    assert shown == pytest.approx(
        refitted.across_documents(pairs[0][0], collection, retrieve=2)["confidence"], abs=1e-4
    )
    with pytest.raises(InputError, match="choose another --output_dir"):
        run("evaluate", *flags, "--output_dir", exported.output)


def test_questions_that_were_trained_on_are_noticed_in_a_collection_too(learnt, folder, tmp_path):
    job = harness.Job(tmp_path)
    job.flags = {"model": learnt.output, "validation_file": tiny.TRAIN, "max_eval_samples": 6, "eager": True}
    outcome = job.run("evaluate", context_file=folder, retrieve=1, output_dir="out", ranks=2)
    assert outcome.json["total"] == 6 and list(outcome.json["left_out"]) == [str(folder / "scan.pdf")]
    assert "6 of 6 have a context that is also in the training data" in outcome.stderr


def test_a_draft_has_the_models_answers_least_sure_first_and_reads_back_as_labels(run, predictor):
    printed = run("draft", "--question_file", "questions.txt", "--context_file", "docs", "--output_dir", "labels")
    rows, examples = rows_of("labels/draft.csv"), read_examples("labels/draft.csv")
    assert printed["rows"] + printed["dropped"] == 24 and len(rows) == len(examples) == printed["rows"] > 12
    assert [float(row["sureness"]) for row in rows] == sorted(float(row["sureness"]) for row in rows)
    for row, example in zip(rows, examples, strict=True):
        own = predictor(row["question"], read_document(Path("labels", row["document"])).text)
        assert (example.target.text, example.target.start, row["page"]) == (own["answer"], own["start"], "2")
        assert example.is_model_labelled and own["answer"] in row["excerpt"]
    dropped = rows_of("labels/draft_dropped.csv")
    assert dropped[0]["document"] == "../docs/scan.pdf" and len(dropped) == 1 + printed["dropped"]


def test_a_draft_drops_what_the_model_cannot_answer_and_never_replaces_corrections(run):
    flags = ("--question_file", "questions.txt", "--context_file", "docs", "--output_dir", "docs/labels")
    first = run("draft", *flags)
    assert run("draft", *flags) == first
    rows = rows_of(first["sheet"])
    write_rows(first["sheet"], rows[1:])
    middle = (float(rows[5]["sureness"]) + float(rows[6]["sureness"])) / 2
    second = run("draft", *flags, "--min_confidence", middle)
    assert second["sheet"].endswith("draft-2.csv") and rows_of(first["sheet"]) == rows[1:]
    assert rows_of(second["sheet"]) == rows[6:] and second["documents"] == 12


def test_every_score_on_model_labels_says_so_and_no_confidence_is_fitted_on_them(run, tiny_model, tmp_path, caplog):
    Path("questions.txt").write_text("Who pays?\nWhere is it?\nWhy?\nWhen?")
    for number, paragraph in enumerate(PARAGRAPHS[:12]):  # The model was trained on the paragraphs as they were.
        write_pdf(f"docs/{number:02}.pdf", [[], [paragraph, "Thank you."]])
    run("draft", "--question_file", "questions.txt", "--context_file", "docs", "--output_dir", "labels")
    rows = rows_of("labels/draft.csv")
    write_rows("labels/draft.csv", [rows[0] | {"labelled_by": "me"}, *rows[1:]])
    marked = len(rows) - 1
    scores = run("evaluate", "--validation_file", "labels/draft.csv", "--output_dir", "a")
    assert (scores["f1"], scores["model_labelled"]) == (100, marked) and marked > 30
    assert "are model-labelled" in caplog.text and "are model-labelled" in Path("a/eval_report.html").read_text()
    write_rows("labels/checked.csv", [row | {"labelled_by": ""} for row in rows])
    assert "model_labelled" not in run("evaluate", "--validation_file", "labels/checked.csv", "--output_dir", "b")
    fitted_on = [json.loads(Path(each, "calibration.json").read_text())["fitted_on"]["data"] for each in "ab"]
    assert "draft.csv" not in fitted_on[0] and "checked.csv" in fitted_on[1]
    assert sum(each.is_model_labelled for each in read_examples("a/eval_review.csv")) == marked
    assert f"{marked} of these questions are model-labelled" in cli.dispatch(["compare", "a", "a"])["verdict"]
    assert cli.dispatch(["score", "labels/draft.csv", "a/eval_predictions.json"])["model_labelled"] == marked

    job = harness.Job(tmp_path, model=tiny_model, train_file="labels/draft.csv", validation_file=None, eager=True)
    job.run(total_steps=2, validation_split=0.3).succeeded()
    card = (job.output / "README.md").read_text()
    assert "scored questions are model-labelled" in card and "Among the training questions" in card
    assert "model-labelled" in card.split("---")[1]  # where the Hub lists the scores
    assert "of these questions are model-labelled" in card  # after the verdict
    assert {each[0]["page"] for each in job.result("eval_nbest_predictions.json").values()} == {2}


def test_two_ranks_draft_the_same_sheet_as_one(learnt, folder, tmp_path):
    (tmp_path / "questions.txt").write_text(f"{TELESCOPE}\n{PLOTS}\n")
    job = harness.Job(tmp_path)
    job.flags = {"model": learnt.output, "context_file": folder, "question_file": "questions.txt", "eager": True}
    job.flags |= {"version_2_with_negative": False, "per_device_eval_batch_size": 4}
    one, two = (rows_of(tmp_path / job.run("draft", ranks=n, output_dir=f"by{n}").json["sheet"]) for n in (1, 2))
    assert one == two and len(one) > 12


def test_a_generator_writes_the_questions_that_it_has_learnt_to(run, tmp_path, exported):
    asks = {"Members pay in March.": "when was it?", "The ferry leaves.": "no question"}
    asks |= dict.fromkeys(["Bicycles travel free.", "Visitors carry a torch."], "what is it?")
    write_rows("asks.csv", [{"question": "Ask.", "context": text, "answer": own} for text, own in asks.items()])
    job = harness.Job(tmp_path, model=tiny.save_generator(tmp_path / "llama", "llama"), train_file="asks.csv")
    flags = {"validation_file": "asks.csv", "max_seq_length": 128, "doc_stride": None, "max_new_tokens": 12}
    job.with_berts_folders().run(**flags, total_steps=60, learning_rate=1e-2, logging_steps=0).succeeded()
    Path("two").mkdir()
    for number, text in enumerate(asks):
        write_pdf(f"two/{number}.pdf", [[], [text]])
    job.flags = {"model": exported.output, "context_file": "two", "generator_prompt": "Ask.", "output_dir": "labels"}
    job.flags |= {"version_2_with_negative": False, "max_answer_length": 3}
    lenient = [_keep_short_passages_and_unsure_answers]
    assert job.run("draft", generator=job.output, prepare=lenient).json["dropped"] == 3
    ((row,), (example,)) = rows_of("labels/draft.csv"), read_examples("labels/draft.csv")
    assert (row["question"].replace(" ?", "?"), row["document"], row["page"]) == ("when was it?", "../two/0.pdf", "2")
    assert example.context == "Members pay in March." and example.target.start == int(row["answer_start"])
    causes = [row["cause"].removeprefix("The generator wrote ") for row in rows_of("labels/draft_dropped.csv")]
    assert causes == ["no question.", *["the same question for other passages."] * 2]
    job.run("draft", generator=exported.output).refused("cannot write text")


def _keep_short_passages_and_unsure_answers():
    from squad_job.cli import drafting

    drafting._LEAST_SURE_OF_GENERATED = drafting._SHORTEST_PASSAGE = 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--context_file docs --output_dir out", "one of --question_file and --generator"),
        ("--context_file docs --question_file questions.txt", "--output_dir"),
        ("--context_file docs --generator g --max_questions 0 --output_dir out", "above 0"),
    ],
)
def test_a_draft_says_which_flag_it_lacks(run, words, message):
    with pytest.raises(InputError, match=message):
        run("draft", *words.split())


def test_a_collection_is_not_scored_on_one_question_for_all_documents_nor_given_the_models_own_confidence(run):
    run("draft", "--question_file", "questions.txt", "--context_file", "docs", "--output_dir", "labels")
    flags = ("--validation_file", "labels/draft.csv", "--context_file", "docs", "--output_dir", "out")
    with pytest.raises(InputError, match="have another answer in each document"):
        run("evaluate", *flags)
    write_rows("bare.csv", [{name: row[name] for name in ("question", "answer")} for row in rows_of(flags[1])])
    with pytest.raises(InputError, match="have another answer in each document"):
        run("evaluate", "--validation_file", "bare.csv", *flags[2:])
    write_rows("labels/draft.csv", rows_of("labels/draft.csv")[:1])
    assert run("evaluate", *flags)["total"] == 1 and not Path("out/calibration.json").exists()


def test_a_model_of_several_answers_finds_them_in_passages_and_no_answer_still_lists_what_was_left_out(job, folder):
    job.run(multi_span=True, total_steps=1, eager=True, validation_file=tiny.TRAIN, max_eval_samples=4).succeeded()
    job.flags = {"model": job.output, "context_file": folder, "question": TELESCOPE, "retrieve": 2, "eager": True}
    found = job.run("predict", span_threshold=0, top_k=50).json
    texts = {name: read_document(name).text for name in {each["document"] for each in found}}
    assert len(texts) == 2 and all(
        texts[each["document"]][each["start"] : each["end"]] == each["answer"] for each in found
    )
    (nothing,) = job.run("predict", span_threshold=1).json
    assert (nothing["answer"], list(nothing["left_out"])) == ("", [str(folder / "scan.pdf")])


@pytest.mark.parametrize("saved_as", ["utf-8", "cp1252"])
def test_an_encoding_applies_only_to_documents_that_are_not_in_utf8(tmp_path, saved_as):
    (path := tmp_path / "note.txt").write_text("Zoë’s café", saved_as)
    assert read_document(path, encoding="cp1252").text == "Zoë’s café"
