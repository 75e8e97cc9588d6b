"""Folders that transformers 5 saved give PyTorch's tokens and logits, and so do our exports of them."""

import json
from logging import INFO

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from squad_job.data.examples import Example
from squad_job.data.prompts import PromptBatch
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.model.export import Exporter
from squad_job.model.files.finding import ModelFiles
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.loading import build_model, reload_weights
from squad_job.model.model_types import GENERATIVE, own_types
from squad_job.model.stock.generators import stock_generator
from tests import tiny
from tests.model import transformers5
from tests.model.parity import Subject, python_with_transformers
from tests.model.test_decoders import logits_of
from tests.model.transformers5 import ANSWER_IDS, CASES, CONTEXT, PADDED_LENGTH, QUESTION, SEEN

PROMPT_IDS = [31, 7, 250, 12, 1]


def load(folder):
    return build_model(ModelFiles.find(str(folder)), seed=0)


def export(model, tokenizer, folder):
    folder.mkdir()
    Exporter(model, tokenizer).snapshot()(folder)
    return folder


def edit(path, without=(), **changes):
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in without} | changes))


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})


def written_logits(model, ids):
    """T5's at each of `ANSWER_IDS`, or a decoder's at each of `ids`, as training computes them."""
    prompt, answer = (ids, ANSWER_IDS[1:]) if model.config.is_encoder_decoder else (ids[:1], ids[1:])
    if model.stock is None:
        return logits_of(model, [([*prompt], [*answer, 0])])
    prompt, targets = np.array([prompt], np.int32), np.array([[*answer, 0]], np.int32)
    batch = PromptBatch(prompt, np.ones_like(prompt), np.ones(1, np.int32), targets)
    return stock_generator(model, "fp32").target_logits(batch, Dropout())[0].numpy()


def t5_logits_in_pytorch(folder):
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    return model(torch.tensor([PROMPT_IDS]), decoder_input_ids=torch.tensor([ANSWER_IDS])).logits[0].detach().numpy()


@pytest.mark.parametrize(("model_type", "keys"), [("t5", {"scale_decoder_outputs": False}), ("mt5", {})])
def test_a_t5_keeps_its_own_output_layer_though_its_config_says_tied(tmp_path, model_type, keys):
    folder = tiny.save_generator(tmp_path / "model", model_type, tie_word_embeddings=False)
    expected = t5_logits_in_pytorch(folder)
    edit(folder / "config.json", tie_word_embeddings=True, transformers_version="5.0.0", **keys)

    source = ModelFiles.find(str(folder))
    model = build_model(source, seed=0)
    np.testing.assert_allclose(written_logits(model, PROMPT_IDS), expected, atol=1e-4)
    exported = export(model, source.tokenizer(), tmp_path / "export")
    np.testing.assert_allclose(t5_logits_in_pytorch(exported), expected, atol=1e-4)


def test_a_model_that_transformers_4_trained_tied_stays_tied(tmp_path):
    """As release 1.0.0 exported a FLAN-T5: with the key that only transformers 5 reads, and with no output layer."""
    folder = tiny.save_generator(tmp_path, "t5", scale_decoder_outputs=False)
    np.testing.assert_allclose(written_logits(load(folder), PROMPT_IDS), t5_logits_in_pytorch(folder), atol=1e-4)


def test_copies_of_the_embeddings_change_nothing_but_other_embeddings_are_refused(tmp_path):
    folder = tiny.save_generator(tmp_path, "t5")
    before, shared = load(folder).digest(), load_file(folder / "model.safetensors")["shared.weight"]
    add_tensors(folder, dict.fromkeys(["lm_head.weight", "decoder.embed_tokens.weight"], shared))
    assert load(folder).digest() == before
    add_tensors(folder, {"decoder.embed_tokens.weight": shared + 1})
    with pytest.raises(InputError, match=r"decoder\.embed_tokens\.weight"):
        load(folder)


def test_an_untied_gpt2_keeps_its_output_layer(tmp_path):
    source = ModelFiles.find(str(tiny.save_generator(tmp_path / "model", "gpt2", tie_word_embeddings=False)))
    model, ids = build_model(source, seed=0), torch.tensor([PROMPT_IDS])
    for folder in (source.name, export(model, source.tokenizer(), tmp_path / "export")):
        expected = AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids)
        np.testing.assert_allclose(written_logits(model, PROMPT_IDS), expected.logits[0].detach(), atol=1e-4)
    loss = model.stock({"input_ids": ids.numpy(), "labels": ids.numpy()}).loss
    assert loss.numpy() == pytest.approx([expected.loss.item()], abs=1e-4)


@pytest.mark.parametrize("change", [{"scale_attn_weights": False}, {"scale_attn_by_inverse_layer_idx": True}])
def test_a_gpt2_whose_attention_we_would_misread_is_refused(tmp_path, change):
    with pytest.raises(InputError, match="scales its attention"):
        load(tiny.save_generator(tmp_path, "gpt2", **change))


def test_a_list_of_extra_special_tokens_loads(tmp_path):
    folder = tiny.save_generator(tmp_path, "t5")
    expected = AutoTokenizer.from_pretrained(folder)(CONTEXT).input_ids
    changes = {"backend": "tokenizers", "tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<pad>"]}
    edit(folder / "tokenizer_config.json", without=["added_tokens_decoder"], **changes)
    assert ModelFiles.find(str(folder)).tokenizer()(CONTEXT).input_ids == expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    python_with_transformers("5.", transformers5.__file__, "save", folder, *CASES)
    return folder


@pytest.fixture(scope="module")
def exported(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for case in CASES:
        source = ModelFiles.find(str(saved / case))
        export(build_model(source, seed=0), source.tokenizer(), folder / case)
    return folder


def seen_by_us(folder):
    source = ModelFiles.find(str(folder))
    model_type = source.config().model_type
    if model_type in GENERATIVE:
        (ids,) = TextEncoder(source.tokenizer()).ids([f"{QUESTION} {CONTEXT}"], special_tokens=True)
        model = build_model(source, seed=0)
        reload_weights(model, source, seed=0)  # as a Trainer goes back to its start
        return {"ids": ids, "types": 0 * ids, "logits": written_logits(model, ids)}
    subject = Subject(folder, [Example("1", QUESTION, CONTEXT)], length=PADDED_LENGTH)
    ids, types = subject.windows.ids_and_types(0)
    logits = subject.logits("flat" if model_type in own_types() else "padded")
    return {"ids": ids, "types": types, "logits": logits.reshape(2, -1)}


def assert_same(seen, original):
    expected = np.load(original / SEEN)
    assert str(expected["version"]).startswith("5.")
    for name in ("ids", "types", "logits"):
        np.testing.assert_allclose(seen[name], expected[name], atol=2e-4, err_msg=f"the {name} of {original.name}")


@pytest.mark.slow
@pytest.mark.xdist_group("transformers5")
@pytest.mark.parametrize("case", CASES)
def test_a_folder_and_our_export_of_it_give_us_the_tokens_and_logits_of_transformers_5(saved, exported, case, caplog):
    for folder in (saved, exported):
        assert_same(seen_by_us(folder / case), saved / case)
    assert not [record for record in caplog.records if record.name.startswith("squad_job") and record.levelno > INFO]


@pytest.mark.slow
@pytest.mark.xdist_group("transformers5")
@pytest.mark.parametrize("version", ["4.", "5."])
def test_our_exports_give_them_again_in_pytorch(saved, exported, version):
    python_with_transformers(version, transformers5.__file__, "run", *(exported / case for case in CASES))
    for case in CASES:
        seen = np.load(exported / case / SEEN)
        assert str(seen["version"]).startswith(version)
        assert_same(seen, saved / case)
