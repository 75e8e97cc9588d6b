"""The Trainer and its callbacks, as a Python program uses them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
from safetensors.numpy import load_file

from squad_job import Callback, Config, InputError, Trainer, load_model, read_examples
from squad_job.config.groups import WindowSettings
from squad_job.data.order import Stream
from squad_job.data.tokens import TextEncoder
from squad_job.tasks.extractive.windows import make_windows
from tests import faults, tiny
from tests.harness import ROOT, assert_same_tensors, python

ROWS = [
    {"question": "When does it leave?", "context": "The ferry leaves at seven.", "answer": "seven"},
    {"question": "Who pays?", "context": "Members pay at the pier.", "answer": "Members"},
]


def config_of(job, **settings):
    flags = job.flags | {"model_name_or_path": job.flags["model"], "report_to": "none"} | settings
    return Config(**{name: value for name, value in flags.items() if name != "model"})


class Diary(Callback):
    def __init__(self, fail_at=None):
        self.events, self.steps_seen, self.fail_at = [], 0, fail_at

    def on_train_begin(self, run):
        self.events.append(f"begin {run.step}")

    def on_step_end(self, run):
        if run.step == self.fail_at:
            self.fail_at = None
            raise ZeroDivisionError
        self.steps_seen += 1
        if run.step == 2:
            run.request_save()

    def on_log(self, run, metrics):
        if run.step == 4 and "train_loss" in metrics:
            run.request_evaluation()

    def on_evaluate(self, run, metrics):
        self.events.append(f"evaluate {run.step}")
        assert metrics.keys() >= {"eval_f1", "val_loss"}
        run.request_stop()

    def on_save(self, run, folder):
        self.events.append(f"save {run.step}")
        assert (folder / "manifest.json").exists()

    def on_train_end(self, run):
        self.events.append(f"{run.status} {run.step}")

    def state_dict(self):
        return {"steps_seen": self.steps_seen}

    def load_state_dict(self, state):
        self.steps_seen = state["steps_seen"]


def test_a_callback_steers_the_run_and_its_state_survives_a_failure(job):
    diary = Diary(fail_at=4)
    trainer = Trainer(config_of(job), callbacks=[diary])
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert diary.steps_seen == 3
    scores = trainer.train()
    assert diary.events == ["begin 0", "save 2", "failed 4", "begin 2", "evaluate 4", "save 4", "finished 4"]
    assert diary.steps_seen == job.result("train_results.json")["steps"] == 4
    assert scores == job.result("eval_results.json") == trainer.evaluate() == trainer.train()


@pytest.mark.parametrize("method", [{}, {"lora_rank": 2}], ids=["full", "lora"])
def test_a_callback_sees_and_changes_the_current_weights_although_the_run_keeps_its_own_variables(job, method):
    query, bias = "bert.encoder.layer.0.attention.self.query.weight", "qa_outputs.bias"

    class Reaching(Callback):
        def on_train_begin(self, run):
            self.model, self.queries = run.model, {}

        def on_step_end(self, run):
            self.queries[run.step] = self.model.bert.encoder.layer[0].attention.self_attention.query.kernel.numpy().T
            self.model.qa_outputs.bias.assign([7, 7])
            trainer.save_model(job.prefix / "swapped")
            self.model.qa_outputs.bias.assign([run.step, 0])

    config = config_of(job, total_steps=2, warmup_steps=0, max_eval_samples=1, eager=True, **method)
    trainer = Trainer(config, callbacks=[reaching := Reaching()])
    trainer.train()
    exported = load_file(job.output / "model.safetensors")
    assert trainer._working.load().stock is None
    assert load_file(job.prefix / "swapped/model.safetensors")[bias].tolist() == [7, 7]
    assert (reaching.queries[1] != reaching.queries[2]).any()
    np.testing.assert_allclose(reaching.queries[2], exported[query], atol=1e-7)
    assert exported[bias].tolist() == trainer.model.qa_outputs.bias.numpy().tolist() == [2, 0]


def test_one_ranks_request_is_obeyed_by_all_at_the_same_step(job):
    outcome = job.run(ranks=2, prepare=[faults.steer_from_rank_1]).succeeded()
    assert outcome.stdout.count("ended at 5") == 1
    assert list(job.series("eval_f1")) == [3, 5]
    assert {2, 5} <= set(job.saved_steps())


def test_own_optimizer_schedule_loss_and_metric_follow_a_plain_pytorch_loop(job):
    def start_only(start_logits, end_logits, starts, ends):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(starts, start_logits)

    def schedule(update):
        return 0.1 / (update + 1)

    def trainer(**parts):
        return Trainer(
            config_of(
                job,
                dropout=0,
                total_steps=4,
                checkpoint_frequency=2,
                max_grad_norm=0,
                metric_for_best_model="eval_blank",
            ),
            **{"optimizer": tf.keras.optimizers.SGD(momentum=0.9), "schedule": schedule, "compute_loss": start_only}
            | parts,
            compute_metrics=lambda examples, answers: {"blank": sum(not each["answer"] for each in answers)},
        )

    with pytest.raises(ZeroDivisionError):
        trainer(callbacks=[Diary(fail_at=3)]).train()
    with pytest.raises(InputError, match=r"optimizer was SGD\(.*momentum=0.9.*is now Adam"):
        trainer(optimizer=tf.keras.optimizers.Adam(0.01)).train()
    scores = trainer().train()
    blank = list(job.result("eval_predictions.json").values()).count("")
    assert scores["blank"] == job.series("eval_blank")[4] == blank

    model = tiny.torch_model("bert", layers=1)
    velocities = [torch.zeros_like(parameter) for parameter in model.parameters()]
    windows = make_windows(
        read_examples(tiny.TRAIN),
        TextEncoder(tiny.tokenizer()),
        WindowSettings(max_seq_length=96, doc_stride=32, max_query_length=64),
    )
    for update in range(4):
        loss = 0
        for index in Stream.of(windows, 42).update(update, 6):
            ids, types = (torch.tensor(row).long()[None] for row in windows.ids_and_types(index))
            loss -= model(ids, token_type_ids=types).start_logits[0].log_softmax(0)[windows.rows["start"][index]] / 6
        assert job.series("train_loss")[update + 1] == pytest.approx(loss.item(), abs=1e-4)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        with torch.no_grad():  # Keras's momentum holds the rate inside the velocity.
            for parameter, velocity, gradient in zip(model.parameters(), velocities, gradients, strict=True):
                parameter += velocity.mul_(0.9).sub_(schedule(update) * gradient)


def test_rows_in_memory_train_a_given_model_that_then_answers_and_is_saved(job, tmp_path):
    from datasets import Dataset

    model, tokenizer = load_model(job.flags["model"])
    config = Config(fsx_prefix=job.prefix, total_steps=20, max_seq_length=96, doc_stride=32, report_to="none")
    optimizer = tf.keras.optimizers.Adam(1e-2)
    given = {"model": model, "tokenizer": tokenizer, "optimizer": optimizer}
    trainer = Trainer(config, **given, train_examples=Dataset.from_list(ROWS), eval_examples={"own": iter(ROWS)})
    assert trainer.train()["own_exact"] == 100
    assert trainer.model is model

    answers = trainer.predict([{"id": "x", "question": ROWS[0]["question"], "context": ROWS[0]["context"]}])
    sure = {"score": pytest.approx(1, abs=0.2), "confidence": None}
    assert answers == [{"id": "x", "answer": "seven", "start": 20, "end": 25} | sure]
    trainer.save_model(tmp_path / "saved")
    again = Trainer(Config(model_name_or_path=tmp_path / "saved", fsx_prefix=job.prefix))
    assert again.evaluate(ROWS)["exact"] == 100
    (run,) = job.output.parent.iterdir()
    assert json.loads((run / "run_config.json").read_text())["learning_rate"] == 1e-2
    with pytest.raises(InputError, match="holds a run's own model"):
        trainer.save_model(run)


def test_a_failed_start_and_a_search_leave_the_starting_model_as_it_was(job, tmp_path, monkeypatch):
    tiny.torch_model("bert").bert.save_pretrained(folder := tmp_path / "headless")
    tiny.tokenizer().save_pretrained(folder)
    config = config_of(job, model_name_or_path=folder, multi_span=True, total_steps=1, max_eval_samples=2, eager=True)
    trainer = Trainer(config)
    before = [weight.copy() for weight in trainer.model.get_weights()]
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr("squad_job.train._open_windows", lambda *_: 1 / 0)
        trainer.train()
    assert all(map(np.array_equal, before, trainer.model.get_weights()))

    trainer.train()
    monkeypatch.setattr("squad_job.search.optuna.run_trials", lambda *_: None)
    monkeypatch.setattr("squad_job.search.study.conclude", lambda search: search.settings["model_name_or_path"])
    saved = Path(trainer.hyperparameter_search({"seed": [1]}))
    assert not json.loads((saved / "eval_private_squad_job.json").read_text()).get("trained_contexts")
    assert "multi_span" not in (saved / "config.json").read_text()


def test_a_legacy_optimizer_is_refused_with_its_fix():
    with pytest.raises(InputError, match=r"Use tf\.keras\.optimizers, not"):
        Trainer(optimizer=tf.keras.optimizers.legacy.Adam())


def test_embeddings_that_the_caller_resizes_are_trained_and_exported(job):
    trainer = Trainer(config_of(job, total_steps=2, max_eval_samples=1, eager=True))
    table = trainer.model.resize_token_embeddings(size := len(tiny.tokenizer()) + 3).weight
    before = table.numpy()
    trainer.train()
    exported = load_file(job.output / "model.safetensors")["bert.embeddings.word_embeddings.weight"]
    assert len(exported) == job.result("config.json")["vocab_size"] == size
    assert (exported == table.numpy()).all()
    assert (exported != before).any()


def test_every_form_of_examples_reads_alike():
    import pandas
    from datasets import Dataset

    expected = read_examples(tiny.DEV)
    rows = [
        {"id": e.id, "question": e.question, "context": e.context}
        | {
            "answers": {
                "text": [a.text for a in e.answers],
                "answer_start": np.array([a.start for a in e.answers], int),
            }
        }
        for e in expected
    ]
    for source in (rows, iter(rows), Dataset.from_list(rows), pandas.DataFrame(rows), expected):
        assert read_examples(source) == expected


@pytest.mark.parametrize(
    ("parts", "phrase"),
    [
        ({"train_examples": [{"question": "Why?"}]}, "train_examples: there is no context column"),
        ({"train_examples": ["Why?"]}, "one dict for each question"),
        ({"train_examples": []}, "holds no questions"),
        ({"callbacks": [Diary]}, "is not a Callback"),
        ({"optimizer": "adam"}, "tf.keras.optimizers"),
        ({"compute_loss": lambda start, *_: tf.reduce_mean(start)}, "one loss for each window"),
    ],
)
def test_a_bad_part_is_named(job, parts, phrase):
    with pytest.raises(InputError, match=phrase):
        Trainer(config_of(job), **parts).train()


def test_full_determinism_trains_with_tensorflows_check_on(job):
    assert "deterministic True" in job.run(full_determinism=True, prepare=[faults.print_determinism]).succeeded().stdout


@pytest.mark.slow
def test_the_python_page_runs(tmp_path):
    model = tiny.save_model(tmp_path / "model", "bert", layers=1, positions=384)
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
    program = re.sub(r'"(sentence-transformers|albert)/[\w-]+"', repr(str(model)), program)
    (tmp_path / "runs/squad_data").mkdir(parents=True)
    for name, path in {"train.json": tiny.TRAIN, "dev.json": tiny.DEV}.items():
        for target in (name, f"runs/squad_data/{name.replace('.', '-v2.0.')}"):
            (tmp_path / target).write_bytes(path.read_bytes())
    (tmp_path / "page.py").write_text(program)
    python("page.py", cwd=tmp_path, timeout=600).succeeded()
    assert (tmp_path / "my-model/model.safetensors").exists()
    assert len(list(tmp_path.glob("runs/searches/*/best_config.json"))) == 1


def test_a_rate_that_a_callback_changes_holds_at_once_although_its_batch_was_staged_ahead(job):
    rates = [1e-2]

    class Halting(Callback):
        def on_step_end(self, run):
            rates[0] = 0.0

    config = config_of(job, total_steps=3, checkpoint_frequency=1, save_total_limit=0, max_eval_samples=1, eager=True)
    Trainer(config, schedule=lambda update: rates[0], callbacks=[Halting()]).train()
    assert_same_tensors(*(job.checkpoint(step) / "model.safetensors" for step in (1, 3)))


def test_a_trainer_knows_its_run_again_although_its_schedule_has_counted_its_calls(job):
    calls = 0

    def schedule(update):
        nonlocal calls
        calls += 1
        return 1e-3

    trainer = Trainer(config_of(job, total_steps=2, max_eval_samples=1, eager=True), schedule=schedule)
    assert trainer.train() == trainer.train()
    assert [*job.series("train_loss")] == [1, 2]
