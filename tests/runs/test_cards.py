"""What a card says of its scores, and what becomes of the user's edits when it is written again."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from huggingface_hub import ModelCard

from squad_job.config import Config
from squad_job.config.roles import saved_settings
from squad_job.model.files.finding import ModelFiles
from squad_job.runs.card.merging import merged_card
from squad_job.runs.card.writing import model_card, onnx_card, with_new_scores

STORED = Path(__file__).parent.parent / "stored"
OLD_CARDS = sorted([*STORED.glob("*/exports/*/README.md"), *STORED.glob("*/onnx/README.md")])
THEIR_RESULT = {
    "task": {"type": "question-answering"},
    "dataset": {"type": "tickets", "name": "Tickets"},
    "metrics": [{"type": "f1", "value": 91.25}],
}


def record_of(f1=61.5, seen=0, results=None, **flags):
    config = Config(**{"train_file": ["/data/train.csv"], "validation_file": ["/data/dev.csv"]} | flags)
    train, scored = (" ".join(files) for files in (config.train_file, config.validation_file or config.train_file))
    return {
        "run_name": "run",
        "base_model": {"name": "team/base", "revision": None},
        "course": {"training data": {"flag": "train_file", "name": f"{train}, 90 questions"}},
        "judging": {"validation data": {"flag": "validation_file", "name": f"{scored}, 40 questions"}},
        "settings": saved_settings(config),
        "results": {"exact": 50.0, "f1": f1, "total": 40} | (results or {}),
        "score_warnings": {"": ["Among the held-out questions, some leaked."] if seen else []},
        "training_warnings": [],
        "trained_contexts": "",
    } | ({} if seen is None else {"seen_questions": seen if isinstance(seen, dict) else {"": seen}})


def source_in(folder=None):
    files = folder and ModelFiles(str(folder))
    return SimpleNamespace(name="team/base", files=files, revision=None, wrapping=None, is_multi_span=False)


def card_of(record, base=None, steps=8):
    task = SimpleNamespace(name="extractive", auto_class="AutoModelForQuestionAnswering", source=source_in(base))
    task.family, task.settings, task.pipeline_tag = "extractive", Config(), "question-answering"
    return model_card(record, {"steps": steps, "train_runtime": 1.5 * steps}, task, [])


def listed(card):
    results = ModelCard(card).data.eval_results or []
    return [(each.dataset_name, each.dataset_split, each.metric_value) for each in results if each.metric_type == "f1"]


def edited(card, change):
    """Changes the metadata with the Hub's own client, which writes the whole head anew."""
    card = ModelCard(card)
    metadata = card.data.to_dict()
    change(metadata)
    return f"---\n{yaml.safe_dump(metadata)}---\n{card.text}"


@pytest.mark.parametrize("written", ["no", "false"], ids=["as XLM-R has it", "as 1.1.0 wrote it"])
def test_norwegian_stays_a_language(tmp_path, written):
    (tmp_path / "README.md").write_text(f"---\nlanguage:\n- nl\n- {written}\nlicense: mit\n---\nA model.")
    for card in (card_of(record_of(), tmp_path), onnx_card(source_in(tmp_path), {"precision": "int8"})):
        assert ModelCard(card).data.language == ["nl", "no"]


def test_a_files_name_keeps_its_spaces(tmp_path):
    files = ["/my data/dev set.csv", "more/second set.csv"]
    assert listed(card_of(record_of(validation_file=files)))[0][0] == "dev set.csv, second set.csv (40 questions)"

    (path := tmp_path / "run lr=3" / "new set.csv").parent.mkdir()
    path.touch()
    record = record_of(seen={"a": 0, "b": 0})
    record["judging"]["validation data"]["name"] = f"a={path} b=s3://bucket/my data/b 2.csv, 40 questions"
    card = with_new_scores(card_of(record_of()), record, for_the_hub=True)
    assert listed(card) == [("new set.csv (40 questions)", "validation", 61.5)]
    assert "validation: a=new set.csv b=b 2.csv, 40 questions" in card


UNSEEN = {"unseen_exact": 20.0, "unseen_f1": 30.5, "unseen_total": 25}
NO_SPLIT = {"validation_file": [], "validation_split": 0}


@pytest.mark.parametrize(
    ("record", "result", "sentence"),
    [
        (record_of(), ("dev.csv (40 questions)", "validation", 61.5), "had none of the questions of the validation"),
        (
            record_of(validation_file=[]),
            ("train.csv (40 questions, held out of it)", "validation", 61.5),
            "were held out of the training files",
        ),
        (record_of(seen=40), ("dev.csv (40 questions)", "train", 61.5), "was trained on all 40 questions"),
        (record_of(seen=40, **NO_SPLIT), ("train.csv (40 questions)", "train", 61.5), "was trained on all 40"),
        (record_of(seen=None, **NO_SPLIT), ("train.csv (40 questions)", "train", 61.5), "was trained on all 40"),
        (
            record_of(seen=15, results=UNSEEN),
            ("dev.csv (the 25 of its 40 questions that were not trained on)", "validation", 30.5),
            "was trained on 15 of the 40 questions",
        ),
        (record_of(seen=15), None, "was trained on 15 of the 40 questions"),
        (record_of(seen=None), ("dev.csv (40 questions)", None, 61.5), "It is not known whether"),
        (
            record_of(seen={"a": 0, "b": 7}, results={"b_total": 7}, validation_file=["a=/x/a.csv", "b=/x/b.csv"]),
            ("a.csv (40 questions)", "validation", 61.5),
            "was trained on all 7 questions of the set b",
        ),
    ],
)
def test_a_card_says_what_its_scores_are_of(record, result, sentence):
    for card in (card_of(record), with_new_scores(card_of(record_of(f1=7.5)), record, for_the_hub=True)):
        assert listed(card) == ([result] if result else [])
        assert sentence in card
        assert "held-out" not in card
        assert "confidence" not in card
    assert card.split("## Training")[0].split("-->")[1] == card_of(record).split("## Training")[0].split("-->")[1]


def test_an_unedited_card_becomes_the_new_one():
    new = card_of(record_of(f1=70.25, seen=15, results=UNSEEN, seed=3), steps=9)
    for old in (card_of(record_of()), onnx_card(source_in(), {"precision": "int8"})):
        merged = merged_card(old, new, is_same_model=False)
        assert (ModelCard(merged).text, ModelCard(merged).data.to_dict()) == (
            ModelCard(new).text,
            ModelCard(new).data.to_dict(),
        )


@pytest.mark.parametrize("path", OLD_CARDS, ids=lambda path: str(path.parent.relative_to(STORED)))
def test_an_earlier_releases_card_keeps_only_what_the_user_added(path):
    notes = '\n## Ours\n\n| `f1` | 12.0 |\n\n```python\nfrom squad_job import Predictor\n\nPredictor("me/model")\n```\n'
    old = path.read_text().replace("- squad_job\n", "- squad_job\n- harbour\n") + notes
    new = card_of(record_of())
    merged = ModelCard(merged_card(old, new, is_same_model=False))
    assert merged.text == ModelCard(new).text + notes
    assert merged.data.to_dict() == ModelCard(new).data.to_dict() | {"tags": ["squad_job", "harbour"]}


EDITS = {
    "# Extractive question-answering model": "# Ferry answers\n\nIt knows the timetable.",
    "## Data\n": "## Data\nFrom our own tickets.\n",
    " questions\n\n": " questions\n    labelled_by: the crew\n\n",
    "## Training\n": "## Limits\n\n> **Warning.** These scores are for ferries.\n\n## How it was made\n",
    "## Scores": "## Results",
    "print(text)\n": "print(text)\nprint(len(text))\n",
    "tags:\n": "# Ask Ann before you change these.\ntags:\n",
}


@pytest.mark.parametrize("old", [card_of(record_of()), (STORED / "release-1.1.0/exports/full/README.md").read_text()])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_edits_inside_our_own_sections_outlast_every_rewrite(old, line_end):
    for before, after in EDITS.items():
        assert before in old
        old = old.replace(before, after)
    card = with_new_scores(old.replace("\n", line_end), record_of(f1=33.25), for_the_hub=True)
    for f1 in (44.25, 55.25, 55.25):
        card = merged_card(card, card_of(record_of(f1=f1), steps=int(f1)), is_same_model=False)
    assert [after for after in EDITS.values() if card.count(after) != 1] == []
    assert re.findall(r"`f1` \| (\S+)|steps: (\d+)", card) == [("55.25", ""), ("", "55")]
    assert [value for *_, value in listed(card)] == [55.25]
    assert "questions.csv" not in card


def test_the_users_metadata_wins_and_what_they_deleted_stays_out(tmp_path):
    (tmp_path / "README.md").write_text("---\nlanguage: [en, de]\nlicense: mit\n---\n")
    own = {"license": "cc-by-4.0", "language": ["de", "fr"], "tags": ["harbour"], "widget": [{"text": "Who?"}]}
    card = edited(card_of(record_of(), tmp_path), lambda metadata: metadata.update(own))
    card = re.sub(r"With transformers and PyTorch alone.*", "", card, flags=re.DOTALL)
    card = merged_card(card, card_of(record_of(f1=70.25), tmp_path), is_same_model=False)
    assert ModelCard(card).data.to_dict().items() >= own.items()
    assert "PyTorch alone" not in card
    assert "Notes on earlier scores" not in card
    assert listed(card) == [("dev.csv (40 questions)", "validation", 70.25)]


def test_a_section_that_the_user_moved_is_updated_where_it_is():
    head, scores, rest = re.split(r"(?=## Scores|## Training)", card_of(record_of()))
    card = merged_card(f"{head}{rest}\n{scores}", card_of(record_of(f1=70.25)), is_same_model=False)
    assert card.endswith("| `exact` | 50.0 |  |\n| `f1` | 70.25 |  |\n| `total` | 40 |  |\n")
    assert "61.5" not in card


def test_the_users_scores_stay_with_their_model_and_never_pass_for_anothers():
    card = edited(card_of(record_of()), lambda metadata: metadata["model-index"][0]["results"].append(THEIR_RESULT))
    card = card.replace("| `f1` | 61.5 |  |\n", "| `f1` | **61.5** |  |\n| On tickets | 91.25 |\n")
    same = merged_card(card, card_of(record_of()), is_same_model=True)
    assert ModelCard(same).text == ModelCard(card).text
    assert [value for *_, value in listed(with_new_scores(same, record_of(f1=65.5), for_the_hub=True))] == [65.5, 91.25]

    other = merged_card(same, card_of(record_of(f1=70.25)), is_same_model=False)
    assert [value for *_, value in listed(other)] == [70.25]
    now, earlier = other.split("### Notes on earlier scores")
    assert "| `exact` | 50.0 |  |\n| `f1` | 70.25 |  |\n| `total` | 40 |  |\n" in now
    assert not re.search(r"61\.5|91\.25", now)
    assert all(each in earlier for each in ("| `f1` | **61.5** |  |\n| On tickets | 91.25 |", "name: Tickets"))


def test_a_card_that_the_user_wrote_is_kept_whole():
    own = "---\nlicense: mit  # as agreed\n---\n# Ours\n\n## Scores\n\n| `f1` | 80.0 |\n\n## Use\n\nAsk us.\n"
    card = merged_card(own, card_of(record_of()), is_same_model=True)
    assert "license: mit  # as agreed\n" in card
    assert own.split("---\n")[2] in card
    assert "| `f1` | 61.5 |" in card
    assert merged_card(own, "", is_same_model=False) == own
