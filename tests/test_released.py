"""Programs written against a release keep working. Add to `released.yaml`, but never change or remove a line."""

import inspect
import json
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

import squad_job
from squad_job import cli
from squad_job.config.flags import Parser
from squad_job.config.given import make_config
from squad_job.runs.paths import default_run_name
from tests import tiny

RELEASED = yaml.safe_load(Path(__file__).with_name("released.yaml").read_text())


def missing(released, present):
    return sorted(set(released.split()) - set(present))


def public(dotted):
    owner, *attributes = dotted.split(".")
    return getattr(getattr(squad_job, owner), *attributes) if attributes else getattr(squad_job, owner)


def test_the_public_names_are_exactly_those_listed():
    assert sorted(squad_job.__all__) == sorted(RELEASED["names"].split())
    assert all(hasattr(squad_job, name) for name in squad_job.__all__)


@pytest.mark.parametrize(("name", "attributes"), RELEASED["attributes"].items(), ids=list(RELEASED["attributes"]))
def test_a_class_keeps_its_attributes(name, attributes):
    kind = public(name)
    assert missing(attributes, [*dir(kind), *getattr(kind, "__annotations__", ())]) == []


@pytest.mark.parametrize(("name", "released"), RELEASED["calls"].items(), ids=list(RELEASED["calls"]))
def test_a_released_call_still_binds(name, released):
    """`*` starts the keywords, and `?` marks an argument that may be left out."""
    positional, _, keywords = (part.split() for part in released.partition("*"))
    parameters = {key: each for key, each in inspect.signature(public(name)).parameters.items() if key != "self"}
    plain = [word.rstrip("?") for word in positional]
    assert [key for key, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD][: len(plain)] == plain
    assert {word.rstrip("?") for word in keywords} <= parameters.keys()
    required = {key for key, each in parameters.items() if each.default is each.empty and each.kind != each.VAR_KEYWORD}
    assert required <= {word for word in positional + keywords if not word.endswith("?")}


def test_each_setting_keeps_its_default_and_its_choices():
    declared = {each.name: each for each in fields(squad_job.Config)}
    now = json.loads(json.dumps({name: declared[name].default for name in RELEASED["settings"]}))
    assert now == RELEASED["settings"]
    assert now.keys() == declared.keys()
    for name, choices in RELEASED["choices"].items():
        assert sorted(choices.split()) == sorted(declared[name].metadata["choices"])


@pytest.mark.parametrize(("alias", "name"), RELEASED["aliases"].items())
def test_an_alias_keeps_its_meaning(alias, name):
    assert getattr(make_config({alias: 7}), name) in (7, "7")


@pytest.mark.parametrize(("command", "own"), RELEASED["commands"].items(), ids=list(RELEASED["commands"]))
def test_a_command_keeps_its_flags(monkeypatch, command, own):
    def reveal(parser, words):
        raise LookupError(*(flag.removeprefix("--") for flag in parser.flags))

    monkeypatch.setattr(Parser, "parse", reveal)
    with pytest.raises(LookupError) as revealed:
        cli.dispatch(command.split())
    every_setting = " ".join([*RELEASED["settings"], *RELEASED["aliases"], RELEASED["switches"]])
    assert missing(own.replace("SETTINGS", every_setting), revealed.value.args) == []
    assert missing(" ".join(revealed.value.args), ["-h", "help", *f"{own} {every_setting}".split()]) == []


@pytest.mark.parametrize(("words", "name"), RELEASED["run_names"].items())
def test_a_command_keeps_its_default_run_name_and_so_resumes_after_an_upgrade(words, name):
    (parser := Parser("")).add_settings()
    assert default_run_name(make_config(parser.parse(words.split()))) == name


def keys_in(path):
    """Of a file's objects, or where it is keyed by question, of those inside."""
    if path.suffix == ".jsonl":
        return {key for line in path.read_text().splitlines() for key in json.loads(line)}
    content = json.loads(path.read_text())
    return set(next(iter(content.values()))[0] if "nbest" in path.name else content)


def test_the_outputs_keep_their_files_and_keys(job):
    printed = {"train": job.run(total_steps=2, eager=True, n_best_size=3).json}
    answering = {"model": job.output, "eager": True, "output_dir": job.prefix / "answers"}
    printed["predict --input"] = job.run("predict", input=tiny.DEV, **answering).json
    printed["predict --question"] = job.run("predict", question="Who?", context="Members pay.", **answering).json
    printed["inspect"] = cli.dispatch(["inspect", str(tiny.DEV)])
    predictions, odds = (str(job.output / f"eval_{name}.json") for name in ("predictions", "null_odds"))
    printed["score"] = cli.dispatch(["score", str(tiny.DEV), predictions, "--null_odds", odds])
    printed["compare"] = cli.dispatch(["compare", str(job.output), str(job.output)])
    printed["export"] = job.run("export", model=job.output, output_dir="onnx", max_eval_samples=4).json

    for command, keys in RELEASED["printed"].items():
        assert missing(keys, printed[command]) == [], command
    for name, keys in RELEASED["files"].items():
        assert (job.prefix / name).is_file(), name
        assert not keys or missing(keys, keys_in(job.prefix / name)) == [], name
