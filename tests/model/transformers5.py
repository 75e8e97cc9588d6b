"""A program for a process that has transformers 5 on its path, and so cannot import the job.

`save FOLDER CASE...` makes a small random model and a tokenizer for each case. `run FOLDER...` writes what
transformers makes of each folder into it, and works with transformers 4 too.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT = Path(__file__).parents[1].joinpath("train.json").read_text()
QUESTION, CONTEXT = "When does the Ferry leave?", "The  ferry leaves the North Pier's café at 7.30."
ANSWER_IDS = [0, 17, 40, 9]
SEEN = "seen.npz"
PADDED_LENGTH = 64

_SEE_THEIR_PADDING = {"convbert", "funnel", "mobilebert"}  # They convolve or pool, with no mask.
_WRITERS = {
    "t5": "Seq2SeqLM",
    "mt5": "Seq2SeqLM",
} | dict.fromkeys(["gpt2", "llama", "qwen3"], "CausalLM")
_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
_DISENTANGLED = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}  # as published
_BUCKETS = {"position_buckets": 8, "norm_rel_ebd": "layer_norm", "position_biased_input": False}
_ROTARY = {"num_hidden_layers": 3, "local_attention": 8, "pad_token_id": 0} | {
    # Keys that only transformers 5 reads, with other values than transformers 4 would assume.
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {
        kind: {"rope_type": "default", "rope_theta": base}
        for kind, base in (("full_attention", 500.0), ("sliding_attention", 20.0))
    },
}
_T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 4, "num_layers": 1, "decoder_start_token_id": 0}
_FLAN = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_GPT2 = {"n_embd": 32, "n_layer": 1, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": True}
_STRETCHED = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}}
# The model's type, its tokenizer's class and its config. A name that ends in "own" has an output layer of its own.
CASES = {
    "bert": ("bert", "Bert", _ENCODER),
    "bert-plain": ("bert", "plain", _ENCODER),
    "roberta": ("roberta", "Roberta", _ENCODER),
    "xlm-roberta": ("xlm-roberta", "XLMRoberta", _ENCODER),
    "electra": ("electra", "Bert", _ENCODER | {"embedding_size": 16}),
    "albert": ("albert", "Albert", _ENCODER | {"embedding_size": 16}),
    "distilbert": ("distilbert", "DistilBert", {"dim": 32, "n_layers": 1, "n_heads": 4, "hidden_dim": 48}),
    "camembert": ("camembert", "Camembert", _ENCODER),
    "convbert": ("convbert", "Bert", _ENCODER | {"embedding_size": 32}),
    "deberta": ("deberta", "Deberta", _ENCODER),
    "deberta-v2": ("deberta-v2", "DebertaV2", _ENCODER | _DISENTANGLED),
    "deberta-v3": ("deberta-v2", "DebertaV2", _ENCODER | _DISENTANGLED | _BUCKETS),
    "modernbert": ("modernbert", "plain", _ENCODER | _ROTARY),
    "funnel": ("funnel", "Funnel", {"block_sizes": [1, 1], "d_model": 32, "n_head": 4, "d_head": 8, "d_inner": 48}),
    "longformer": ("longformer", "Roberta", _ENCODER | {"attention_window": 8}),
    "mobilebert": ("mobilebert", "Bert", _ENCODER | {"embedding_size": 16, "intra_bottleneck_size": 16}),
    "mpnet": ("mpnet", "MPNet", _ENCODER),
    "rembert": ("rembert", "RemBert", _ENCODER | {"input_embedding_size": 16}),
    "roberta-prelayernorm": ("roberta-prelayernorm", "Roberta", _ENCODER),
    "roformer": ("roformer", "Bert", _ENCODER),
    "xlm": ("xlm", "Bert", {"emb_dim": 32, "n_layers": 1, "n_heads": 4, "pad_token_id": 0}),
    "t5": ("t5", "T5", _T5),
    "t5-own": ("t5", "T5", _T5),
    "flan": ("t5", "T5", _FLAN),
    "flan-own": ("t5", "T5", _FLAN),
    "mt5": ("mt5", "T5", _T5),
    "mt5-own": ("mt5", "T5", _T5),
    "gpt2": ("gpt2", "GPT2", _GPT2),
    "gpt2-plain": ("gpt2", "plain bytes", _GPT2),
    "gpt2-own": ("gpt2", "GPT2", _GPT2),
    "gpt2-untied": ("gpt2", "GPT2", _GPT2 | {"tie_word_embeddings": False}),
    "llama-own": ("llama", "plain bytes", _DECODER | _STRETCHED),
    "qwen3": ("qwen3", "Qwen2", _DECODER | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
}


def builder_for(model_type):
    kind = _WRITERS.get(model_type, "QuestionAnswering")
    return getattr(transformers, f"AutoModelFor{kind}")


def new_tokenizer(kind):
    if kind == "plain":
        backend, names = new_tokenizer("Bert").backend_tokenizer, {"cls_token": "[CLS]", "pad_token": "[PAD]"}
        return transformers.TokenizersBackend(tokenizer_object=backend, **names)
    if kind == "plain bytes":
        backend = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
        backend.train_from_iterator([TEXT], 400, special_tokens=["</s>"], show_progress=False)
        return transformers.TokenizersBackend(tokenizer_object=backend._tokenizer, eos_token="</s>")
    empty = getattr(transformers, f"{kind}Tokenizer")()
    tokenizer = empty.train_new_from_iterator([[TEXT]], 400, show_progress=False)
    if kind != "T5":
        tokenizer.add_special_tokens({"extra_special_tokens": ["<mark>"]})
    return tokenizer


def save(folder, case):
    model_type, kind, sizes = CASES[case]
    tokenizer = new_tokenizer(kind)
    tokenizer.save_pretrained(folder)
    # Loading builds a tokenizer's parts anew, and what people save is a tokenizer that they have loaded.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = sizes | ({"sep_token_id": tokenizer.sep_token_id} if model_type == "longformer" else {})
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **sizes)
    model = builder_for(model_type).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if case.endswith("own"):  # As when it loads a published FLAN-T5, and saves it again.
        tensors = load_file(folder / "model.safetensors") | {"lm_head.weight": torch.randn_like(model.lm_head.weight)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        builder_for(model_type).from_pretrained(folder).save_pretrained(folder)


def run(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    model, report = builder_for(model_type).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [f"{QUESTION} {CONTEXT}"] if model_type in _WRITERS else [QUESTION, CONTEXT]
    inputs = dict(tokenizer(*texts, return_tensors="pt"))
    ids, types = inputs["input_ids"], inputs.get("token_type_ids", torch.zeros_like(inputs["input_ids"]))
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            logits = model(ids, decoder_input_ids=torch.tensor([ANSWER_IDS])).logits
        elif model_type in _WRITERS:
            logits = model(ids).logits
        else:
            if model_type in _SEE_THEIR_PADDING:
                inputs = tokenizer(*texts, return_tensors="pt", padding="max_length", max_length=PADDED_LENGTH)
            outputs = model(**inputs)
            logits = torch.stack([outputs.start_logits, outputs.end_logits], 1)[..., : ids.shape[1]]
    np.savez(folder / SEEN, ids=ids[0], types=types[0], logits=logits[0], version=transformers.__version__)


if __name__ == "__main__":
    if sys.argv[1] == "save":
        for name in sys.argv[3:]:
            save(Path(sys.argv[2], name), name)
            run(Path(sys.argv[2], name))
    else:
        for name in sys.argv[2:]:
            run(Path(name))
