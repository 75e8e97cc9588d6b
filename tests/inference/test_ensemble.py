import json

import numpy as np
import pytest

from squad_job import InputError, read_examples
from squad_job.data.examples import Example
from squad_job.inference.ensembles.files import SavedLogits, question_key
from squad_job.inference.ensembles.mixing import Mixer, fit_weights
from squad_job.tasks.extractive.decoding import Limits, WindowLogits
from tests import tiny
from tests.methods import oracle

EAGER = True

EXAMPLE = Example("1", "Which?", "red blue")
WORDS, PIECES = [[0, 3], [4, 8]], [[0, 3], [4, 6], [6, 8]]


def member(offsets, starts, ends):
    window = WindowLogits(1, np.array(offsets, np.int32), np.log(np.array([starts, ends], np.float32)))
    return SavedLogits("model", "", {}, {question_key(EXAMPLE): [window]})


@pytest.fixture
def ensemble(new_job):
    job = new_job(train_file=None)
    return lambda *members, command="evaluate", **flags: job.run(
        command, model=None, ensemble=list(members), **{"output_dir": job.prefix / "mix"} | flags
    ), job


def test_members_with_other_windows_average_probabilities_by_character():
    # Products of start and end. First: none 1, red 4, red blue 2, blue 1, of 8.
    first = member(WORDS, [1, 2, 1], [1, 2, 1])
    # Second: none 2, red 1, red bl 1, red blue 4, bl 1, blue 4, ue 4, of 17.
    second = member(PIECES, [2, 1, 1, 1], [1, 1, 1, 4])
    (prediction,) = Mixer([first, second], Limits(20, 30, allow_null=True)).predict([EXAMPLE], [3, 1])
    found = {answer.text: answer.probability for answer in prediction.n_best}
    shares = {
        "": (1, 2),
        "red": (4, 1),
        "red blue": (2, 4),
        "blue": (1, 4),
        "red bl": (0, 1),
        "bl": (0, 1),
        "ue": (0, 4),
    }
    expected = {text: 0.75 * a / 8 + 0.25 * b / 17 for text, (a, b) in shares.items()}
    assert found == pytest.approx(expected)
    assert prediction.null_odds == pytest.approx(np.log(expected[""] / expected["red"]))


def test_top_k_changes_no_answer_of_members_with_other_windows_and_adds_others_on_their_scale():
    # With one best span each, only "red" counts. Beside its 9, the first has 1 for "blue", and the second 4 for "ue".
    members = [member(WORDS, [1, 3, 1], [1, 3, 1]), member(PIECES, [1, 3, 1, 2], [1, 3, 1, 2])]
    one, two = (Mixer(members, Limits(1, 1, False, top_k)).predict([EXAMPLE], [3, 1])[0] for top_k in (None, 2))
    assert (two.n_best, two.null_odds) == (one.n_best, one.null_odds)
    found = {answer.text: answer.probability for answer in two.candidates}
    assert found == pytest.approx({"red": 1, "ue": 0.25 * 4 / 9, "blue": 0.75 * 1 / 9})
    assert list(found) == ["red", "ue", "blue"]


def test_fitting_finds_the_best_mix_and_keeps_equal_weights_on_a_tie():
    assert fit_weights(lambda mix: -abs(mix[0] - 0.75) - mix[2], 3) == [0.75, 0.25, 0]
    assert fit_weights(lambda mix: 1, 2) == [0.5, 0.5]


def test_damaged_or_foreign_files_are_not_taken_for_logits(tmp_path, tiny_model):
    member(WORDS, [1, 2, 1], [1, 2, 1]).write(path := tmp_path / "logits.safetensors")
    content = path.read_bytes()
    for damaged in (
        content[:-1] + bytes([content[-1] ^ 1]),
        content[:-9],
        (tiny_model / "model.safetensors").read_bytes(),
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="Cannot read saved logits"):
            SavedLogits.read(path)


def test_an_ensemble_of_one_model_equals_that_model(ensemble, tiny_model):
    run, job = ensemble
    assert run(tiny_model).json == job.run("evaluate").json
    written = list(job.output.glob("eval_*"))
    assert len(written) == 9
    for path in written:
        if path.name != "eval_marks.json":  # It has the flags.
            assert path.read_bytes() == (job.prefix / "mix" / path.name).read_bytes()


def test_logits_are_averaged_saved_and_fitted_for_predict(ensemble, tiny_model, others):
    (run, job), models = ensemble, [tiny_model, others[1]]
    mix = job.prefix / "mix"
    scores = run(*models, ensemble_weights=[3, 1], ranks=2).json

    windows, example = oracle.windows_of(tiny.DEV), read_examples(tiny.DEV)[0]
    first, second = (oracle.logits(oracle.load(model), windows, 0).detach() for model in models)
    position, offsets = windows.context_of(0)
    answers = [a for a in json.loads((mix / "eval_nbest_predictions.json").read_text())[example.id] if a["text"]]
    inside = [answer for answer in answers if answer["end"] < offsets[-33, 0] or windows.rows["example"][1]]
    assert inside
    for answer in inside:
        token = position + offsets[:, 0].tolist().index(answer["start"])
        assert answer["start_logit"] == pytest.approx((0.75 * first + 0.25 * second)[0, token].item(), abs=1e-4)

    saved = [next((mix / "logits").glob(f"{model.name}-*")) for model in models]
    assert run(*saved, ensemble_weights=[3, 1]).json == scores
    run(*saved, validation_file=tiny.TRAIN).refused(saved[0], "other data")

    fitted = run(*models, fit_ensemble=tiny.DEV)
    assert "Running" not in fitted.stderr
    assert "fitted on 48 of the questions scored" in fitted.stderr
    assert fitted.json["f1"] >= scores["f1"]
    assert "confidence" not in (mix / "eval_nbest_predictions.json").read_text()  # It fits none on those either.

    run(mix / "ensemble.json", command="predict", input=tiny.DEV, version_2_with_negative=True).succeeded()
    assert (mix / "predict_nbest_predictions.json").read_text() == (mix / "eval_nbest_predictions.json").read_text()
    asked = {"question": example.question, "context": example.context, "version_2_with_negative": True}
    alone = run(mix, command="predict", **asked).json
    assert alone["answer"] == json.loads((mix / "eval_predictions.json").read_text())[example.id]


def test_bad_ensembles_are_refused(ensemble, tiny_model):
    run, job = ensemble
    run(tiny_model, tiny_model, ensemble_weights=1).refused("2 numbers")
    run(tiny_model, command="train").refused("evaluate and predict")
    job.run("evaluate", ensemble=tiny_model).refused("takes the place of --model")
