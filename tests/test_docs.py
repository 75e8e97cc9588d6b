import re

import pandas as pd
import pytest

from squad_job import Config, Trainer, read_examples
from squad_job.data.formats import detection
from squad_job.model import families
from tests import tiny
from tests.harness import ROOT, python
from tests.model.parity import Subject, assert_close


def test_the_settings_page_is_current():
    assert python(ROOT / "scripts" / "settings_page.py").succeeded().stdout == (ROOT / "docs/settings.md").read_text()


def test_every_link_between_pages_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.is_file(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_every_flag_that_the_manual_names_exists():
    released = (ROOT / "tests/released.yaml").read_text()
    others = "help gloo logdir target gpus shm stop user build mpi query do_predict dataset_name pad_to_max_length "
    others += "out tf_xla_persistent_cache_directory "  # of a benchmark, and of TensorFlow
    others += "group_by_length eval_strategy save_strategy"  # of other programs
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        named = set(re.findall(r"(?<![\w-])--([a-z]\w+)", page.read_text()))
        assert named - {*re.findall(r"\w+", released), *others.split()} == set(), page.name


@pytest.fixture
def recipe():
    """Runs the example under a heading of CONTRIBUTING.md, as if it were in `module`."""

    def run(heading, module=None):
        section = (ROOT / "CONTRIBUTING.md").read_text().split(f"## {heading}\n")[1]
        names = dict(vars(module)) if module else {}
        exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
        return names

    return run


def test_the_recipe_for_a_model_family_works(recipe, monkeypatch, tmp_path):
    monkeypatch.setitem(families.FAMILIES, "camembert", None)
    recipe("A model family", families)
    subject = Subject(tiny.save_model(tmp_path, "camembert", layers=1))
    assert_close(subject.ours("flat", eager=True), subject.stock())


def test_the_recipe_for_a_file_format_works(recipe, monkeypatch, tmp_path):
    monkeypatch.setitem(detection.BY_FIRST_BYTES, b"ARROW1", recipe("A file format")["parse_feather"])
    pd.DataFrame({"question": ["Who?"], "context": ["Members pay."], "answer": ["pay"]}).to_feather(tmp_path / "q")
    assert read_examples(tmp_path / "q")[0].answers[0].start == 8


def test_the_recipe_for_a_tracker_works(recipe, job):
    tracker = recipe("A tracker")["TRACKER"]()
    Trainer(Config(model_name_or_path=job.flags.pop("model"), **job.flags, eager=True), callbacks=[tracker]).train()
    rows = pd.read_csv(job.logs / "metrics.csv")
    losses = rows[rows["tag"] == "train_loss"]
    assert dict(zip(losses["step"], losses["value"], strict=True)) == pytest.approx(job.series("train_loss"))
