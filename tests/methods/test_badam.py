import re

import pytest
import torch
from safetensors.numpy import load_file

from tests import tiny
from tests.methods import oracle


def test_only_the_active_layer_and_the_head_learn_with_a_new_adam_each_time(job, tmp_path):
    base = tiny.save_model(tmp_path / "base", "bert")
    flags = {"badam_switch_steps": 2, "total_steps": 6, "warmup_steps": 0, "lr_scheduler_type": "constant"}
    job.run(model=base, dropout=0, adam_epsilon=1e-12, checkpoint_frequency=1, save_total_limit=0, **flags).succeeded()

    weights = [load_file(folder / "model.safetensors") for folder in (base, *map(job.checkpoint, range(1, 7)))]
    model, windows = oracle.load(base), oracle.windows_of(tiny.TRAIN)
    for step, layer in enumerate([1, 1, 0, 0, 1, 1], 1):
        changed = [name for name, value in weights[step].items() if (value != weights[step - 1][name]).any()]
        parts = {re.match(r"bert\.encoder\.layer\.\d|\w+", name)[0] for name in changed}
        assert parts == {f"bert.encoder.layer.{layer}", "qa_outputs"}

        if step % 2:
            model.requires_grad_(False)
            active = [*model.bert.encoder.layer[layer].parameters(), *model.qa_outputs.parameters()]
            optimizer = torch.optim.Adam([parameter.requires_grad_() for parameter in active], lr=1e-3, eps=1e-12)
        chosen = oracle.of_step(step, windows)
        loss = sum(oracle.cross_entropy(oracle.logits(model, windows, n), windows, n) for n in chosen) / 6
        ours = [job.series(tag)[step] for tag in ("train_loss", "grad_norm")]
        assert ours == pytest.approx([loss.item(), oracle.gradient_norm(model, loss)], abs=1e-4)
        torch.nn.utils.clip_grad_norm_(active, 1.0)
        optimizer.step()

    slots = load_file(job.checkpoint(6) / "optimizer.safetensors")
    assert sum(v.size for name, v in slots.items() if name.startswith("adam.m.")) == sum(p.numel() for p in active)


def test_a_model_with_one_layer_is_refused(job, tmp_path):
    job.run(model=tiny.save_model(tmp_path / "albert", "albert"), badam_switch_steps=2).refused("ALBERT", "one layer")
    job.run(badam_switch_steps=2).refused("two or more")
