import json
import logging

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForQuestionAnswering, AutoModelForSequenceClassification

from squad_job import Predictor
from squad_job.errors import InputError
from squad_job.model.export import Exporter
from squad_job.model.files.finding import ModelFiles
from squad_job.model.loading import build_model
from tests import tiny


def load(folder, seed=0, stock=False):
    return build_model(ModelFiles.find(str(folder)), seed=seed, stock=stock)


def tensors_of(model):
    return {weight.name: weight.stored() for weight in model.weights}


def assert_same(model, torch_model):
    np.testing.assert_equal(tensors_of(model), {k: v.float().numpy() for k, v in torch_model.state_dict().items()})


@pytest.mark.parametrize("family", tiny.families())
def test_our_own_weights_are_pytorchs_and_are_laid_out_as_the_stock_models(tmp_path, family):
    """A run is known by the digest, and numbers a caller's optimizer's slots in this order."""
    ours, stock = (load(tiny.save_model(tmp_path, family), stock=stock) for stock in (False, True))
    assert ours.stock is None is not stock.stock
    assert_same(ours, original := tiny.torch_model(family))
    assert ours.pytorch_class == type(original).__name__
    assert [(w.name, w.variable.shape) for w in ours.weights] == [(w.name, w.variable.shape) for w in stock.weights]
    assert ours.digest() == stock.digest()


@pytest.mark.parametrize("stock", [False, True])
def test_a_classifier_with_three_labels_gets_a_head_of_two_that_pytorch_loads(tmp_path, stock):
    config = tiny.torch_model("bert").config
    config.num_labels = 3
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "classifier")
    Exporter(load(tmp_path / "classifier", stock=stock), tiny.tokenizer()).snapshot()(tmp_path)
    assert AutoModelForQuestionAnswering.from_pretrained(tmp_path).qa_outputs.out_features == 2


def test_sharded_safetensors_load(tmp_path):
    tiny.save_model(tmp_path, "bert", max_shard_size="20KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    assert_same(load(tmp_path), tiny.torch_model("bert"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_load(tmp_path, dtype):
    original = tiny.torch_model("bert").to(dtype)
    original.save_pretrained(tmp_path)
    assert_same(load(tmp_path), original)


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB"}, {"safe_serialization": True}])
def test_tensorflows_own_files_load(tmp_path, options):
    load(tiny.save_model(tmp_path / "torch", "bert"), stock=True).stock.save_pretrained(tmp_path / "tf", **options)
    assert_same(load(tmp_path / "tf"), tiny.torch_model("bert"))


def test_a_bare_encoder_gets_a_head_from_the_seed(tmp_path):
    tiny.torch_model("bert").bert.save_pretrained(tmp_path)
    heads = [tensors_of(load(tmp_path, seed))["qa_outputs.weight"] for seed in (1, 1, 2)]
    assert (heads[0] == heads[1]).all()
    assert (heads[0] != heads[2]).all()


def test_any_other_missing_weight_is_an_error(tmp_path):
    path = tiny.save_model(tmp_path, "bert") / "model.safetensors"
    save_file({name: value for name, value in load_file(path).items() if "layer.1.output.dense" not in name}, path)
    with pytest.raises(InputError, match=r"lacks 2 .* bert\.encoder\.layer\.1\.output\.dense"):
        load(tmp_path)


def test_truncated_weights_are_named(tmp_path):
    path = tiny.save_model(tmp_path, "bert") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors.*cut short"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"intermediate_size": 64}, r"calls for \(64, 32\)"), ({"position_embedding_type": "relative_key"}, "relative")],
)
def test_a_config_that_we_would_misread_is_refused(tmp_path, change, message):
    path = tiny.save_model(tmp_path, "bert") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_a_hub_name_is_pinned_to_a_commit_and_a_bare_vocabulary_gives_a_fast_tokenizer():
    source = ModelFiles.find("google/bert_uncased_L-2_H-128_A-2")
    assert len(source.revision) == 40
    assert source.tokenizer().is_fast


def test_the_model_says_whether_its_head_is_random(tmp_path):
    tiny.torch_model("bert").bert.save_pretrained(tmp_path / "bare")
    folders = [
        tmp_path / "bare",
        tiny.save_model(tmp_path / "whole", "bert"),
        tiny.save_generator(tmp_path / "t5", "t5"),
    ]
    assert [load(folder).has_random_head for folder in folders] == [True, False, False]


def test_weights_that_the_config_has_no_place_for_are_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("squad_job"), "propagate", True)
    path, phrase = tiny.save_model(tmp_path, "bert") / "config.json", "no place for 16 of its weights"
    load(tmp_path)
    assert phrase not in caplog.text
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 1}))
    load(tmp_path)
    assert phrase in caplog.text


@pytest.mark.parametrize(("model_type", "batching"), [("roberta", "flat"), ("camembert", "padded")])
@pytest.mark.parametrize(("record", "counted_from"), [(None, 4), ({"format_version": 1}, 1)], ids=["any", "of 1.1.0"])
def test_a_roberta_counts_positions_from_its_padding_id(tmp_path, model_type, batching, record, counted_from):
    import torch
    from transformers import AutoModelForQuestionAnswering

    path = tiny.save_model(tmp_path, model_type, layers=1) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token_id": 4}))
    if record:
        (tmp_path / "squad_job.json").write_text(json.dumps(record))
    theirs = AutoModelForQuestionAnswering.from_pretrained(tmp_path, pad_token_id=counted_from)
    with torch.no_grad():
        logits = theirs(**tiny.tokenizer()("when", "ferry seven", return_tensors="pt"))
    spans = [logits.start_logits[0, start] + logits.end_logits[0, end] for start, end in ((3, 3), (3, 4), (4, 4))]
    found = Predictor(tmp_path, batching=batching, precision="fp32", eager=True, max_seq_length=64, doc_stride=8)
    assert found("when", "ferry seven")["score"] == pytest.approx(float(torch.stack(spans).softmax(0).max()), abs=1e-5)
