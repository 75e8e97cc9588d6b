import json

import pytest

from squad_job.config import Config
from squad_job.config.flags import Parser
from squad_job.config.given import make_config
from squad_job.config.roles import inherit, saved_settings
from squad_job.errors import InputError
from squad_job.runs.paths import RunPaths, default_run_name


def parse(*words):
    parser = Parser("squad-job")
    parser.add_settings()
    return make_config(parser.parse([word for text in words for word in str(text).split()]))


def test_no_flags_give_the_default_recipe():
    config = parse()
    assert (config.model_name_or_path, config.dataset) == ("albert/albert-base-v2", "squadv2")
    assert (config.per_gpu_batch_size, config.learning_rate, config.max_seq_length) == (6, 3e-5, 384)
    assert (config.checkpoint_frequency, config.validate_frequency, config.evaluate_frequency) == (500, 1000, 0)


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--per-gpu-batch-size 4", "per_gpu_batch_size", 4),
        ("--per_device_train_batch_size=5", "per_gpu_batch_size", 5),
        ("--model a-b --name x-y", "run_name", "x-y"),
        ("--name None", "run_name", "None"),
        ("--max_steps 1e3", "total_steps", 1000),
        ("--eager", "eager", True),
        ("--eager False", "eager", False),
        ("--eager --seed 1", "eager", True),
        ("--save_steps None", "checkpoint_frequency", None),
        ("--null_score_diff_threshold -1e-3", "null_score_diff_threshold", -0.001),
        ("--fp16", "precision", "fp16"),
        ("--fp16 False", "precision", "auto"),
        ("--skip_amp", "precision", "fp32"),
        ("--train_file a b --train_file c", "train_file", ("a", "b", "c")),
        ("--do_train --do_eval --seed 3", "seed", 3),
    ],
)
def test_flags_are_read_as_people_write_them(words, name, value):
    assert getattr(parse(words), name) == value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--learning_rat 1", "Did you mean --learning_rate"),
        ("--predict_file x", "Use --validation_file"),
        ("--do_train False", "evaluate command"),
        ("--learning_rate nan", "must be a number"),
        ("--batch_size 0", "above 0"),
        ("--batch_size 2.5", "whole number"),
        ("--precision fp8", "one of auto, fp32"),
        ("--fp16 --bf16", "both bf16 and fp16"),
        ("--total_steps 5 --num_train_epochs 2", "Give one of them"),
        ("--run_name a/b", "no slash"),
        ("--dataset tfds:kaggle:squad", "tfds:NAME"),
        ("--output_dir s3://bucket/out", "must be a folder"),
        ("--null_score_diff_threshold x", "a number or best"),
        ("--seed", "expected one argument"),
        ("--config missing.yaml", "Cannot read --config missing.yaml"),
    ],
)
def test_a_bad_flag_is_explained(words, message):
    with pytest.raises(InputError, match=message):
        parse(words)


def test_flags_override_a_config_file(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("learning-rate: 2e-4\nname: 007\nnum_train_epochs: 2\nseed: 1\neager: yes\ndropout: null\n")
    expected = Config(learning_rate=2e-4, run_name="007", total_steps=9, seed=5, eager=True)
    assert parse("--config", path, "--seed 5 --total_steps 9") == expected


def test_an_unknown_setting_in_a_file_is_named(tmp_path):
    (tmp_path / "run.json").write_text('{"sead": 1}')
    with pytest.raises(InputError, match=r"run\.json has the unknown setting sead\. Did you mean --seed"):
        parse("--config", tmp_path / "run.json")


def test_saved_settings_repeat_the_run_but_never_the_restart(tmp_path):
    (tmp_path / "run_config.json").write_text(json.dumps(saved_settings(parse("--train_file a --seed 7 --restart"))))
    assert parse("--config", tmp_path / "run_config.json") == parse("--train_file a --seed 7")


def test_only_settings_left_alone_are_inherited():
    config = inherit(parse("--doc_stride 128"), {"max_seq_length": 256, "doc_stride": 64, "seed": 1})
    assert (config.max_seq_length, config.doc_stride, config.seed) == (256, 128, 42)


@pytest.mark.parametrize(
    "words",
    ["--batch_size 3 --gradient_accumulation_steps 2", "--save_steps 7 --output_dir x", "--num_train_epochs 3"],
)
def test_the_default_name_ignores_what_does_not_change_the_model(words):
    assert default_run_name(parse(words)) == default_run_name(parse())


def test_the_default_name_follows_what_changes_the_model():
    variants = ["", "--seed 1", "--learning_rate 1e-4", "--batch_size 8", "--fp16", "--dataset debug", "--dropout 0"]
    assert len({default_run_name(parse(words)) for words in variants}) == len(variants)


def test_files_go_under_the_prefix():
    places = RunPaths.of(parse("--fsx_prefix /p"), "albert", "r")
    folders = [str(folder) for folder in (places.output_dir, places.checkpoint_dir, places.logging_dir)]
    assert folders == ["/p/models/albert-squad/r", "/p/checkpoints/albert-squad", "/p/logs/albert-squad/r"]
