"""`Predictor`, and all that answers through it. These share one trained model, so they share a file."""

import gc
import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub import ModelCard

from squad_job import Config, InputError, Predictor, Trainer
from squad_job.model.kernels.compiling import Graph
from tests import tiny
from tests.harness import Job, python

PAIR = {"question": "Who pays?", "context": "Members pay at the pier."}


@pytest.fixture(scope="module")
def predictor(learnt):
    return Predictor(learnt.output)


def as_lists(asked):
    return {"question": [question for _, question, _ in asked], "context": [context for *_, context in asked]}


def assert_gives_the_runs_answers(answers, learnt, asked):
    expected, n_best = learnt.result("eval_predictions.json"), learnt.result("eval_nbest_predictions.json")
    expected = {id_: expected[id_] for id_, *_ in asked}
    assert {id_: answer["answer"] for (id_, *_), answer in zip(asked, answers, strict=True)} == expected
    assert "" in expected.values() and len(set(expected.values())) > 10
    for (id_, _, context), answer in zip(asked, answers, strict=True):
        assert context[answer["start"] : answer["end"]] == answer["answer"]
        first = n_best[id_][0]
        assert [answer["score"], answer["confidence"]] == pytest.approx(
            [first["probability"], first["confidence"]], abs=1e-3
        )


def test_it_gives_the_answers_that_were_scored(predictor, learnt, asked):
    assert_gives_the_runs_answers(predictor(**as_lists(asked)), learnt, asked)


def test_it_finds_the_spans_that_the_pipeline_does(predictor, learnt, asked):
    from transformers import pipeline

    theirs = pipeline("question-answering", str(learnt.output), framework="pt")
    options = {"max_seq_len": 128, "doc_stride": 32, "max_answer_len": 4, "handle_impossible_answer": False}
    short = [each for each in asked if len(tiny.tokenizer()(*each[1:]).input_ids) <= 128][:30]
    assert len(short) == 30
    options["align_to_words"] = False
    ours, expected = predictor(**as_lists(short), **options), theirs(**as_lists(short), **options)
    assert [(each["start"], each["end"]) for each in ours] == [(each["start"], each["end"]) for each in expected]


def test_answers_are_whole_words_unless_a_call_or_the_predictor_says_otherwise(predictor, exported):
    context = "Zyxwv qjkzx"  # Each letter is a token.
    options = {"top_k": 9, "max_answer_len": 1, "handle_impossible_answer": False}

    def texts(answering, **changes):
        alone = answering("Who?", context, **options, **changes)
        across = answering.across_documents("Who?", {"a": context[:5], "b": context[6:]}, **options, **changes)
        return {each["answer"] for each in alone + across}

    onnx = Predictor(exported.output, align_to_words=False)
    assert texts(predictor) == texts(onnx, align_to_words=True) == {"Zyxwv", "qjkzx"}
    assert set(map(len, texts(predictor, align_to_words=False) | texts(onnx))) == {1}


def test_a_short_window_lowers_the_stride_for_a_predictor_as_for_a_call(predictor, exported, asked):
    questions = as_lists(asked)
    expected = [pytest.approx(each, abs=1e-4) for each in predictor(**questions, max_seq_len=30)]
    assert Predictor(exported.output, max_seq_len=30)(**questions) == expected != predictor(**questions)


def test_an_ensemble_gives_whole_words_unless_told_otherwise(tiny_model, new_job):
    job = new_job()
    job.flags = {
        "ensemble": [tiny_model],
        "question": "Who?",
        "context": "Zyxwv",
        "max_answer_length": 1,
        "max_seq_length": 128,
        "doc_stride": 32,
        "eager": True,
    }
    assert job.run("predict").json["answer"] == "Zyxwv"
    assert len(job.run("predict", align_to_words=False).json["answer"]) == 1


def test_answers_keep_the_first_letters_that_a_tokenizers_own_offsets_lose(new_job):
    job, data = new_job(), Path(tiny.__file__).parent / "faults_in_models/first-letter-lost.csv"
    job.flags = {"model": f"{data}.model", "validation_file": data, "output_dir": job.output, "eager": True}
    assert job.run("evaluate", align_to_words=False).json["exact"] == 100
    assert job.result("eval_predictions.json") == {"1": "Veldhaven", "2": "gerookte paling", "3": "november"}


def test_every_way_of_calling_gives_the_pipelines_shapes(predictor):
    one, (question, context) = predictor(**PAIR), PAIR.values()
    assert list(one) == ["answer", "score", "start", "end", "confidence"]
    assert predictor(question, context) == predictor(PAIR) == predictor(**PAIR, top_k=1) == one
    twice = [pytest.approx(one, abs=1e-4)] * 2
    assert predictor([PAIR, PAIR]) == predictor([question] * 2, context) == predictor(question, (context,) * 2) == twice
    assert predictor(question=[], context=[]) == []
    assert predictor(**PAIR, max_seq_len=30, batch_size=8) == one  # The overlap shrinks with the window.
    (three,) = predictor([question], [context], top_k=3)
    assert three[0] == one and len({each["answer"] for each in three}) == 3
    many = predictor(question, " ".join(map(str, range(1000, 1400))), top_k=25, max_answer_len=5)
    places = [place for each in many for place in range(each["start"], each["end"])]
    assert len(many) == 25 and len(places) == len(set(places))


def test_offsets_index_the_callers_string_whatever_is_in_it(predictor):
    context = " \r\n😀 e\u0301\u00a0\ud83d [SEP] Members\tpay  at the pier.\r\n" * 9
    answers = predictor("Who pays?", context, top_k=20, handle_impossible_answer=False)
    assert all(context[each["start"] : each["end"]] == each["answer"] != "" for each in answers)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ({"question": " "}, "question is empty"),
        ({"question": 7}, "question is of the type int"),
        ({"context": None}, "context is missing"),
        ({"context": b"bytes"}, "context is of the type bytes"),
        ({"question": ["Who?", None]}, r"question\[1\] is missing"),
        ({"question": ["Who?"], "context": ["a", "b"]}, "question has 1 items and context has 2"),
        ({"top_k": 0}, "^top_k is 0"),
        ({"top_k": True}, "top_k is of the type bool"),
        ({"handle_impossible_answer": "no"}, "handle_impossible_answer is of the type str"),
        ({"max_seq_len": 131}, "^max_seq_len is 131"),
        ({"doc_stride": 95}, "^doc_stride 95 .* max_seq_len 96"),
        ({"min_confidence": float("nan")}, "^min_confidence is nan"),
        ({"topk": 2}, "Did you mean top_k"),
    ],
)
def test_a_bad_call_names_its_field(predictor, call, named):
    with pytest.raises(InputError, match=named):
        predictor(**PAIR | call)
    assert predictor(**PAIR)["score"] > 0


def count_traces(monkeypatch):
    traced, trace = set(), Graph.trace
    monkeypatch.setattr(Graph, "trace", lambda *given: traced.add(found := trace(*given)) or found)
    return traced


def test_threads_get_their_own_answers_and_no_length_is_traced_again(predictor, learnt, asked, monkeypatch):
    traced = count_traces(monkeypatch)
    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(lambda each: predictor(*each[1:]), asked))
    assert_gives_the_runs_answers(answers, learnt, asked)
    for length in (50, 130):
        predictor(*asked[0][1:], max_seq_len=length)
    assert len(traced) == 1


def test_a_trainer_traces_once_and_answers_with_the_weights_as_they_are(learnt, exported, monkeypatch, tmp_path):
    traced, trainer = count_traces(monkeypatch), Trainer(Config(model_name_or_path=learnt.output))
    head = trainer.model.qa_outputs.kernel
    before = trainer.predict([PAIR])
    assert trainer.predict([PAIR]) == before and before[0]["confidence"] > 0
    saved = shutil.copytree(exported.output, tmp_path / "saved")
    (saved / "chat_template.jinja").write_text("an earlier model's")
    trainer.save_model(saved)
    assert (saved / "calibration.json").exists()
    assert not any((saved / name).exists() for name in ("model.onnx", "chat_template.jinja"))
    head.assign(-head)
    assert trainer.predict([PAIR])[0]["score"] != before[0]["score"]
    assert len(traced) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "export"])
def test_memory_is_flat_over_calls_of_varied_length(learnt, exported, asked, kind):
    predictor, draw = Predictor(learnt.output if kind == "folder" else exported.output), random.Random(0)
    words, used = " ".join(context for *_, context in asked).split(), []
    for calls in (1000, 2000):
        for _ in range(calls):
            predictor(draw.choice(asked)[1], " ".join(draw.sample(words, draw.randint(1, 75))))
        gc.collect()
        used.append(psutil.Process().memory_info().rss)
    assert used[1] - used[0] < 20e6


def test_below_min_confidence_there_is_no_answer(predictor, learnt, asked, new_job):
    plain = predictor(**as_lists(asked))
    least = float(np.median([each["confidence"] for each in plain if each["answer"]])) + 1e-3
    expected = [each["answer"] if each["confidence"] >= least else "" for each in plain]
    assert any(expected) and expected != [each["answer"] for each in plain]
    assert [each["answer"] for each in predictor(**as_lists(asked), min_confidence=least)] == expected

    job = new_job(model=learnt.output, validation_file=tiny.TRAIN, min_confidence=least, eager=True)
    job.run("evaluate", output_dir=job.output).succeeded()
    assert list(job.result("eval_predictions.json").values()) == expected
    assert job.result("calibration.json") == learnt.result("calibration.json")
    assert "were withheld" in (job.output / "eval_report.html").read_text()


def test_with_no_calibration_there_is_no_confidence_unless_one_is_given(learnt, tmp_path, caplog):
    bare = shutil.copytree(learnt.output, tmp_path / "bare")
    (bare / "calibration.json").write_text("{}")
    without = Predictor(bare, eager=True)
    assert without(**PAIR)["confidence"] is None
    with pytest.raises(InputError, match="min_confidence needs a calibration"):
        without(**PAIR, min_confidence=0.5)
    with pytest.raises(InputError, match="is not a calibration"):
        Predictor(learnt.output, calibration=bare / "calibration.json")
    assert Predictor(bare, calibration=learnt.output / "calibration.json", eager=True)(**PAIR)["confidence"] > 0


def test_evaluating_into_the_models_folder_fits_again_unless_the_set_is_a_further_one(learnt, job):
    shutil.copytree(learnt.output, job.output)
    own = {"model": job.output, "output_dir": job.output, "eager": True}
    extra = tiny.write_squad(job.prefix / "extra.json", ("It leaves at seven.", ("At what hour?", "seven")))
    job.run("evaluate", **own, validation_file=f"extra={extra}").succeeded()
    assert job.result("calibration.json") == learnt.result("calibration.json")
    assert "fitted on other contexts" in (job.output / "eval_extra_report.html").read_text()
    job.run("evaluate", **own, max_eval_samples=2).succeeded()
    assert job.result("calibration.json") == learnt.result("calibration.json")
    job.run("evaluate", **own | {"output_dir": job.prefix / "elsewhere"}).succeeded()
    assert "cross-validated" in (job.prefix / "elsewhere/eval_report.html").read_text()  # as the file beside it is
    outcome = job.run("evaluate", **own)
    scores = outcome.json
    assert "calibration.json is replaced" in outcome.stderr
    assert job.result("calibration.json")["fitted_on"]["questions"] == 48
    assert "cross-validated" in (job.output / "eval_report.html").read_text()
    listed = {
        each.metric_type: each.metric_value for each in ModelCard.load(job.output / "README.md").data.eval_results
    }
    assert listed == {"exact_match": round(scores["exact"], 2), "f1": round(scores["f1"], 2)}


def test_documents_are_ranked_by_their_logits_and_an_unreadable_one_is_named(learnt, asked, job, tmp_path):
    question, folder = asked[0][1], tmp_path / "documents"
    (folder / "inner").mkdir(parents=True)
    contexts = list(dict.fromkeys(context for *_, context in asked))[:5]
    paths = [folder / name for name in ("a.txt", "b.md", "c", "d.txt", "inner/e.txt")]
    for path, context, encoding in zip(paths, contexts, ["utf-8", "utf-16", "utf-8-sig"] * 2, strict=False):
        path.write_text(context, encoding)
    unreadable = {"empty.txt": b"", "scan.pdf": b"%PDF-1.4\n1 0 obj", "logo.png": bytes(range(256))}
    for name, content in (unreadable | {".hidden": b"Members pay."}).items():
        (folder / name).write_bytes(content)
    (folder / "link.txt").symlink_to("nowhere")
    job.flags = {"model": learnt.output, "eager": True, "version_2_with_negative": False}
    outcome = job.run("predict", question=question, context_file=folder, top_k=8)
    assert all(name in outcome.stderr for name in (*unreadable, "link.txt"))

    rows = [
        {"id": str(path), "question": question, "context": text} for path, text in zip(paths, contexts, strict=True)
    ]
    (tmp_path / "each.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job.run("predict", input=tmp_path / "each.jsonl", output_dir=job.output, n_best_size=500).succeeded()
    spans = []
    for path, own in job.result("predict_nbest_predictions.json").items():
        taken = set()
        for each in own:
            if taken.isdisjoint(marks := {each["text"].lower(), *range(each["start"], each["end"])}):
                taken |= marks
                spans.append((-each["start_logit"] - each["end_logit"], path, each["text"]))
    spans.sort()
    assert [(each["document"], each["answer"]) for each in outcome.json] == [span[1:] for span in spans[:8]]
    assert outcome.json[1]["score"] / outcome.json[0]["score"] == pytest.approx(np.exp(spans[0][0] - spans[1][0]), 1e-3)
    job.run("predict", question=question, context_file=[paths[0], folder / "scan.pdf"]).refused("scan.pdf")


def test_across_documents_says_no_answer_only_if_all_of_them_do(predictor, learnt, asked):
    texts = learnt.result("eval_predictions.json")
    _, question, context = next(each for each in asked if texts[each[0]])
    found = predictor.across_documents(question, {"other": "pier", "own": context})
    assert (found["document"], found["answer"]) == ("own", predictor(question, context)["answer"])
    _, question, context = next(each for each in asked if not texts[each[0]])
    assert predictor.across_documents(question, {"a": context, "b": context})["document"] is None


def assert_the_cards_usage_runs(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    ours, theirs = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(ours.replace("print(", "found = ("), names := {})
    capsys.readouterr()
    exec(theirs, {})
    assert capsys.readouterr().out == names["found"]["answer"] + "\n"


def test_the_card_has_what_the_hub_reads_and_its_usage_runs(learnt, monkeypatch, capsys):
    card = ModelCard.load(learnt.output / "README.md")
    assert card.data.language == ["en"]
    assert {each.task_type for each in card.data.eval_results} == {"question-answering"}
    assert not re.search(r"\d\.\d{5}", card.content)
    assert_the_cards_usage_runs(learnt.output, monkeypatch, capsys)


@pytest.mark.parametrize("kind", ["t5", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_model_that_writes_answers_too_and_keeps_its_bases_licence(kind, tmp_path, monkeypatch, capsys):
    base = tiny.save_generator(tmp_path / "base", kind)
    (base / "README.md").write_text("---\nlicense: cc-by-4.0\n---\nA model.")
    flags = {"doc_stride": None, "total_steps": 1, "max_eval_samples": 30, "max_new_tokens": 3, "eager": True}
    Job(tmp_path, model=base, output_dir=tmp_path / "out", **flags).run().succeeded()
    assert ModelCard.load(tmp_path / "out/README.md").data.license == "cc-by-4.0"
    predictor = Predictor(tmp_path / "out", eager=True)
    paragraph = json.loads(tiny.DEV.read_text())["data"][0]["paragraphs"][0]
    answer, scored = (
        predictor(paragraph["qas"][0]["question"], paragraph["context"]),
        tmp_path / "out/eval_predictions.json",
    )
    assert answer["answer"] == json.loads(scored.read_text())[paragraph["qas"][0]["id"]]
    assert 0 < answer["confidence"] < 0.5
    with pytest.raises(InputError, match=r"^max_answer_len is for the extractive task"):
        predictor(**PAIR, max_answer_len=2)
    assert_the_cards_usage_runs(tmp_path / "out", monkeypatch, capsys)
    job = Job(tmp_path)
    job.flags = {"model": tmp_path / "out", "output_dir": tmp_path / "onnx"}
    job.run("export").refused("writes its answers")


def test_an_export_gives_the_same_answers_and_imports_no_framework(exported, learnt, asked):
    assert exported.printed["same_answers"] == exported.printed["questions"] == 48
    code = (
        "import json, sys; from squad_job import Predictor; "
        "print(json.dumps([Predictor(sys.argv[1])(**json.load(sys.stdin)), list(sys.modules)]))"
    )
    answers, modules = python("-c", code, exported.output, input=json.dumps(as_lists(asked))).json
    assert_gives_the_runs_answers(answers, learnt, asked)
    assert not {"tensorflow", "transformers", "torch"} & set(modules)


@pytest.mark.parametrize(("command", "flag"), [("predict", "--input"), ("evaluate", "--validation_file")])
def test_a_command_that_writes_an_exports_results_imports_no_framework(exported, tmp_path, command, flag):
    words = ["--model", exported.output, flag, tiny.DEV, "--fsx_prefix", tmp_path]
    imported = python("-X", "importtime", "-m", "squad_job", command, *words).succeeded().stderr.split()
    assert "squad_job.runs.outputs" in imported
    assert not {"tensorflow", "transformers", "torch"} & set(imported)


def assert_onnx_equals_pytorch(export, model):
    import onnxruntime
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(export)(["Who?", "Where?"], ["We do.", PAIR["context"] * 3], padding=True)
    session = onnxruntime.InferenceSession(export / "model.onnx")
    assert {each.name for each in session.get_inputs()} == set(inputs)
    assert [each.name for each in session.get_outputs()] == ["start_logits", "end_logits"]
    found = session.run(None, {name: np.array(rows) for name, rows in inputs.items()})
    theirs, inputs = AutoModelForQuestionAnswering.from_pretrained(model), inputs.convert_to_tensors("pt")
    if theirs.config.model_type in ("distilbert", "modernbert"):
        del inputs["token_type_ids"]
    real = inputs["attention_mask"].numpy() == 1
    for ours, expected in zip(found, theirs(**inputs).to_tuple(), strict=True):
        assert np.abs(ours - expected.detach().numpy())[real].max() < 1e-4


def test_an_export_takes_the_tokenizers_padded_batch(exported, learnt):
    assert_onnx_equals_pytorch(exported.output, learnt.output)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["albert", "distilbert", "roberta", "electra", "mobilebert", "modernbert", "deberta-v2"]
)
def test_other_families_export_too(kind, job, tmp_path):
    model = tiny.save_model(tmp_path / "model", kind)
    flags = {"model": model, "max_seq_length": 96, "doc_stride": 32}
    job.flags = flags | {"output_dir": tmp_path / "float32"}
    assert job.run("export").json["same_answers"] == 48
    assert_onnx_equals_pytorch(tmp_path / "float32", model)
    assert job.run("export", output_dir=tmp_path / "int8", quantize=True).json["same_answers"] > 12


def test_int8_reports_the_cost_that_evaluate_then_finds(learnt, exported, job):
    shutil.copytree(exported.output, job.output)  # An earlier export is replaced.
    job.flags = {"validation_file": learnt.flags["validation_file"], "fsx_prefix": job.prefix}
    printed = job.run("export", model=learnt.output, output_dir=job.output, quantize=True, eager=True).json
    scores = job.run("evaluate", model=job.output, output_dir=job.prefix / "scores", ranks=2).json
    own = learnt.result("eval_results.json")["f1"]
    assert printed["f1"] == pytest.approx({"model": own, "export": scores["f1"], "cost": own - scores["f1"]})
    assert (job.output / "model.onnx").stat().st_size < 0.6 * (exported.output / "model.onnx").stat().st_size
    job.run(model=job.output, train_file=tiny.TRAIN).refused("is an ONNX export", "exported from")


def _spoil_the_conversion():
    from squad_job.model.kernels.plain import attention

    attention._to_slots = lambda attended, right=attention._to_slots: -right(attended)


def test_an_export_that_fails_its_check_or_has_no_place_changes_nothing(learnt, exported, job):
    shutil.copytree(exported.output, job.output)
    job.flags = {"model": learnt.output, "eager": True}
    job.run("export", output_dir=job.output, prepare=[_spoil_the_conversion]).refused("logits differ", code=1)
    assert {path.name: path.read_bytes() for path in job.output.iterdir()} == {
        path.name: path.read_bytes() for path in exported.output.iterdir()
    }
    job.run("export", output_dir=learnt.output).refused("holds a model's weights")
    job.run("export", output_dir=job.prefix).refused("not from an export", "--overwrite_output_dir")
    (job.output / "model.onnx").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"Cannot load .*model\.onnx"):
        Predictor(job.output)
