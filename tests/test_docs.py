import importlib
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pandas as pd
import pytest
from safetensors.numpy import load_file

from squad_job import InputError, Predictor, read_examples
from squad_job.config import Config
from squad_job.data.order import BatchSplit
from squad_job.resolving import open_teacher_or_member
from squad_job.runtime import plugins
from squad_job.training.building import plan_learning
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
    others += (
        "out part parts twice rounds precisions peers step_ms slower unfused "  # of benchmarks
        "tf_xla_persistent_cache_directory "  # of TensorFlow
    )
    others += "min max host network elastic blacklist only with_dropout "  # of horovodrun, and of checks
    others += (
        "exclude private group_by_length eval_strategy save_strategy upgrade constraint against"  # of other programs
    )
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        named = set(re.findall(r"(?<![\w-])--([a-z]\w+)", page.read_text()))
        assert named - {*re.findall(r"\w+", released), *others.split()} == set(), page.name


def follow_recipes(package):
    """Saves each example of CONTRIBUTING.md under the name that its first line gives, and adds the method's setting."""
    page = (ROOT / "CONTRIBUTING.md").read_text()
    recipes = re.findall(r"```python\n(# squad_job/(\S+)\n.*?)```", page, re.DOTALL)
    for code, name in recipes:
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).with_name("__init__.py").touch()
        (package / name).write_text(code)
    groups, (setting,) = package / "config/groups.py", re.findall(r"`(head_only: .*)`", page)
    groups.write_text(groups.read_text().replace('"""Methods"""\n', f'"""Methods"""\n    {setting}\n'))


@pytest.fixture
def extended(tmp_path, monkeypatch):
    """This process finds its plug-ins in a copy of the package, which has the recipes' files too."""
    package = shutil.copytree(ROOT / "squad_job", tmp_path / "squad_job")
    monkeypatch.setattr(plugins, "_PACKAGE", package)
    follow_recipes(package)
    for folder in ("model/architectures", "data/formats"):
        monkeypatch.setattr(
            importlib.import_module(f"squad_job.{folder.replace('/', '.')}"), "__path__", [str(package / folder)]
        )


def test_the_recipe_for_an_architecture_works(extended, tmp_path):
    subject = Subject(tiny.save_model(tmp_path / "model", "camembert", layers=1))
    assert_close(subject.ours("flat", eager=True), subject.stock())


def test_the_recipe_for_a_file_format_works(extended, tmp_path):
    pd.DataFrame({"question": ["Who?"], "context": ["Members pay."], "answer": ["pay"]}).to_feather(tmp_path / "q")
    assert read_examples(tmp_path / "q")[0].answers[0].start == 8


def test_the_recipes_for_a_tracker_a_task_and_a_method_work_and_none_needs_another_change(job, tmp_path):
    follow_recipes(shutil.copytree(ROOT / "squad_job", tmp_path / "squad_job"))
    pd.DataFrame({"question": ["Who?"], "context": ["Members pay."], "answer": ["pay"]}).to_feather(tmp_path / "q")
    model = tiny.save_model(tmp_path / "model", "camembert", layers=1)
    flags = {"model": model, "train_file": "q", "logging_dir": job.logs, "total_steps": 3}
    flags |= {"validation_file": tiny.DEV, "output_dir": job.output, "task": "first_word", "head_only": True}
    outcome = python("-m", "squad_job", *job.words(**flags, report_to="csv", eager=True), cwd=tmp_path)
    assert "flat in fp32" in outcome.succeeded().stderr
    rows = pd.read_csv(job.logs / "metrics.csv")
    losses = rows[rows["tag"] == "train_loss"]
    assert dict(zip(losses["step"], losses["value"], strict=True)) == pytest.approx(job.series("train_loss"))

    before, after = (load_file(folder / "model.safetensors") for folder in (model, job.output))
    assert {name.split(".")[0] for name in after if (before[name] != after[name]).any()} == {"qa_outputs"}
    candidates = [each["text"] for own in job.result("eval_nbest_predictions.json").values() for each in own]
    assert any(candidates) and not any(" " in text for text in candidates)
    assert job.result("calibration.json")["task"] == "first-word"
    with pytest.raises(InputError, match="trained for the task 'first_word', which this install lacks"):
        Predictor(job.output)
    with pytest.raises(InputError, match="trained with --task first_word, but --ensemble takes"):
        open_teacher_or_member(Config(), str(job.output), "--ensemble")


def test_two_methods_that_each_choose_the_weights_are_refused():
    def choosing(switch):
        return SimpleNamespace(switch=switch, applied_to=lambda plan, model: replace(plan, trainable=object()))

    task, model, windows = MagicMock(), MagicMock(), (MagicMock(), 10)
    methods, split = [choosing("head_only"), choosing("lora_rank")], BatchSplit(1, 1, 1)
    plan_learning(task, methods[:1], model, MagicMock(), split, windows, Config())
    with pytest.raises(InputError, match="--head_only and --lora_rank each choose which weights learn"):
        plan_learning(task, methods, model, MagicMock(), split, windows, Config())
