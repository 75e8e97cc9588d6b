import json

import pytest
import torch
from safetensors.numpy import load_file

from squad_job import Config, InputError, read_examples
from squad_job.data.selection import select_examples
from tests import tiny
from tests.methods import oracle


@pytest.fixture
def unlabelled(tmp_path):
    rows = [{"question": example.question, "context": example.context} for example in read_examples(tiny.DEV)]
    (tmp_path / "unlabelled.json").write_text(json.dumps(rows))
    return tmp_path / "unlabelled.json"


def test_the_loss_of_two_teachers_is_pytorchs_and_their_logits_are_cached(job, tiny_model, others, unlabelled):
    files = [tiny.TRAIN, unlabelled]
    flags = {"teacher": others, "distill_alpha": 0.3, "distill_temperature": 3, "train_file": files, "dropout": 0}
    flags |= {"learning_rate": 0, "total_steps": 4, "max_eval_samples": 1}
    first = job.run(ranks=2, per_gpu_batch_size=3, **flags).succeeded()
    assert first.stderr.count("over 24 windows") == 2

    student, teachers, windows = oracle.load(tiny_model), list(map(oracle.load, others)), oracle.windows_of(*files)
    labelled, kinds = len(read_examples(tiny.TRAIN)), set()
    for step in range(1, 5):
        loss = 0
        for index in oracle.of_step(step, windows):
            own = oracle.logits(student, windows, index)
            taught = sum(oracle.logits(teacher, windows, index) for teacher in teachers).detach() / 2
            soft = 9 * torch.nn.functional.kl_div(
                (own / 3).log_softmax(1), (taught / 3).softmax(1), reduction="batchmean"
            )
            kinds.add(has_label := windows.rows["example"][index] < labelled)
            loss += (0.3 * oracle.cross_entropy(own, windows, index) + 0.7 * soft if has_label else soft) / 6
        ours = [job.series(tag)[step] for tag in ("train_loss", "grad_norm")]
        assert ours == pytest.approx([loss.item(), oracle.gradient_norm(student, loss)], abs=1e-4)
    assert kinds == {True, False}

    losses = job.series("train_loss")
    again = job.run(restart=True, batching="packed", **flags).succeeded()
    assert "Running the teacher" not in again.stderr
    assert job.series("train_loss") == pytest.approx(losses, abs=1e-4)
    job.run(**flags | {"teacher": others[0]}).refused("--teacher")


def test_alpha_1_is_plain_training_with_a_teacher_from_shorter_windows(new_job, tmp_path):
    student, teacher = (tiny.save_model(tmp_path / str(seed), "bert", 1, positions=384, seed=seed) for seed in (0, 1))
    (teacher / "squad_job.json").write_text(json.dumps({"settings": {"max_seq_length": 32}}))
    flags = {"model": student, "max_seq_length": None, "max_eval_samples": 1}
    plain, taught = new_job(**flags), new_job(teacher=teacher, distill_alpha=1, **flags)
    for started in [job.start() for job in (plain, taught)]:
        started.wait().succeeded()
    ours, theirs = (load_file(job.output / "model.safetensors") for job in (plain, taught))
    assert max(abs(ours[name] - theirs[name]).max() for name in ours) < 1e-6


def test_a_teacher_with_another_tokenizer_or_no_head_is_refused(job, tmp_path):
    from transformers import BertTokenizerFast

    cased = tiny.save_model(tmp_path / "cased", "bert", layers=1)
    BertTokenizerFast.from_pretrained(cased, do_lower_case=False).save_pretrained(cased)
    job.run(teacher=cased).refused("tokenizer", cased)

    tiny.torch_model("bert", layers=1).bert.save_pretrained(headless := tmp_path / "headless")
    tiny.tokenizer().save_pretrained(headless)
    job.run(teacher=cased, output_dir=cased, overwrite_output_dir=True).refused("write over --teacher")
    job.run(teacher=headless).refused(headless, "no trained question-answering head")


def test_unlabelled_questions_need_a_teacher_and_are_never_held_out(unlabelled):
    with pytest.raises(InputError, match="--teacher"):
        select_examples(Config(train_file=[tiny.TRAIN, unlabelled]), training=True)
    with pytest.raises(InputError, match="--validation_file"):
        select_examples(Config(train_file=unlabelled, teacher="any"), training=True)
    chosen = select_examples(Config(train_file=[tiny.TRAIN, unlabelled], teacher="any"), training=True)
    assert all(example.labelled for example in chosen.held_out[""])
    assert sum(not example.labelled for example in chosen.train) == len(read_examples(unlabelled))
