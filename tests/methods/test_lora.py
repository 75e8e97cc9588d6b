import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file

from tests import tiny
from tests.methods import oracle


@pytest.mark.parametrize(
    ("family", "init", "targets", "layout"),
    [
        ("bert", "default", None, {}),
        ("albert", "pissa", "all", {}),
        pytest.param("bert", "default", None, {"batching": "packed", "eager": True}, marks=pytest.mark.slow),
    ],
)
def test_it_starts_as_the_base_model_and_peft_loads_what_it_learns(job, tmp_path, family, init, targets, layout):
    base = tiny.save_model(tmp_path / family, family)
    flags = {"lora_rank": 4, "lora_alpha": 8, "lora_init": init, "lora_targets": targets, "learning_rate": 0.02}
    places = {"output_dir": job.output, "checkpoint_dir": job.checkpoints, "logging_dir": job.logs}
    flags |= {"max_eval_samples": 1}
    job.run(model=base, dropout=0, checkpoint_frequency=1, save_total_limit=0, **flags | places | layout).succeeded()
    windows, original = oracle.windows_of(tiny.TRAIN), oracle.load(base)

    def loss_at(step, model):
        chosen = oracle.of_step(step, windows)
        return sum(oracle.cross_entropy(oracle.logits(model, windows, n), windows, n) for n in chosen) / 6

    for step in (1, 2):  # The first update of a warmup has the rate 0.
        assert job.series("train_loss")[step] == pytest.approx(loss_at(step, original).item(), abs=1e-5)

    # The gradients are peft's. In PiSSA's plain form, the second half of each factor is fixed.
    # peft's outer model drops the token types, so the adapted model inside it is called.
    midway = PeftModel.from_pretrained(oracle.load(base), job.checkpoint(4), is_trainable=True).eval()
    loss_at(5, midway.base_model).backward()
    learning = {"lora_A": lambda g: g[:4], "lora_B": lambda g: g[:, :4], "qa_outputs": lambda g: g}
    parts = [
        cut(p.grad)
        for name, p in midway.named_parameters()
        for kind, cut in learning.items()
        if kind in name and p.requires_grad
    ]
    assert job.series("grad_norm")[5] == pytest.approx(torch.cat([g.flatten() for g in parts]).norm().item(), abs=1e-4)

    adapted, merged = PeftModel.from_pretrained(oracle.load(base), job.output / "adapter"), oracle.load(job.output)
    theirs, ours, before = (
        oracle.logits(model, windows, 0).detach() for model in (adapted.base_model, merged, original)
    )
    assert (theirs - ours).abs().max() < 1e-4 < 0.1 < (ours - before).abs().max()

    first, last = (load_file(folder / "model.safetensors") for folder in (base, job.output))
    changed = {name.removesuffix(".weight") for name in first if (first[name] != last[name]).any()}
    modules = adapted.peft_config["default"].target_modules
    assert changed - {"qa_outputs.bias"} == {*modules, "qa_outputs"}
    assert len(modules) == (4 if family == "bert" else 13)  # Each of ALBERT's two groups has one set.
    stored = {name for path in job.checkpoint(8).glob("*.safetensors") for name in load_file(path) if "." in name}
    assert all("lora_" in name or "qa_outputs" in name for name in stored if name.endswith((".weight", ".bias")))

    if init == "pissa":
        start = load_file(job.checkpoint(1) / "adapter_model.safetensors")
        module = min(modules)
        a, b = (start[f"base_model.model.{module}.lora_{factor}.weight"] for factor in "AB")
        left, values, right = torch.linalg.svd(torch.tensor(first[f"{module}.weight"]))
        assert np.abs(2 * b[:, :4] @ a[:4] - (left[:, :4] * values[:4] @ right[:4]).numpy()).max() < 1e-5


def test_bad_adapters_are_refused(job):
    job.run(lora_rank=4, lora_targets=["query", "qeury"]).refused("qeury", "attention.self.query")
    job.run(lora_rank=33).refused("--lora_rank", "32")
    job.run(lora_rank=4, badam_switch_steps=2).refused("--lora_rank", "--badam_switch_steps")
    job.run(lora_init="pissa").refused("without --lora_rank")
