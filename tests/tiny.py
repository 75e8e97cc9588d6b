"""Small random models, made and saved by PyTorch so that they owe nothing to our code."""

import json
import re
import string
from functools import cache
from pathlib import Path

from squad_job import demo
from squad_job.model.model_types import LLAMAS, has_stock_class, own_types

TRAIN, DEV = Path(__file__).with_name("train.json"), Path(demo.__file__).with_name("dev.json")
POSITIONS = 130
CHAT = (
    "<turn>system\nBe brief.</s>{% for each in messages %}<turn>{{ each.role }}\n{{ each.content | trim }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
# With a reach and buckets so small that short windows outgrow them.
_AS_PUBLISHED = {
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "bos_token_id": 0, "sep_token_id": 2, "eos_token_id": 2},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
    | {
        "position_buckets": 8,
        "max_relative_positions": 20,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
    },
}


def families():
    """Lists the encoders that both we and transformers implement. It imports transformers, which takes seconds."""
    return [*filter(has_stock_class, own_types())]


@cache
def tokenizer():
    from tokenizers import BertWordPieceTokenizer
    from transformers import BertTokenizerFast

    words = sorted(set(re.findall(r"[a-z]{2,}", (TRAIN.read_text() + DEV.read_text()).lower())))
    pieces = [prefix + c for c in string.ascii_lowercase + string.digits for prefix in ("", "##")]
    # RoBERTa's position numbering needs padding to have the id 1.
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *string.punctuation, *pieces, *words]
    backend = BertWordPieceTokenizer({token: number for number, token in enumerate(tokens)})
    return BertTokenizerFast(tokenizer_object=backend._tokenizer)


def torch_model(model_type, layers=2, positions=POSITIONS, seed=0, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForQuestionAnswering

    sizes = {"hidden_size": 32, "num_hidden_layers": layers, "num_attention_heads": 4}
    sizes |= {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 48}
    sizes |= {"embedding_size": 16} if model_type in ("albert", "electra") else {}
    sizes |= {"num_hidden_layers": 4, "num_hidden_groups": 2} if model_type == "albert" else {}
    sizes |= _AS_PUBLISHED.get(model_type, {}) | changes
    config = AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer()), max_position_embeddings=positions, pad_token_id=1, **sizes
    )
    torch.manual_seed(seed)
    return _shaken(AutoModelForQuestionAnswering.from_config(config).eval())


def _shaken(model):
    import torch

    with torch.no_grad():  # Fresh biases are all 0 and fresh scales all 1, which would hide a mix-up.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def save_model(folder, model_type, layers=2, positions=POSITIONS, seed=0, changes=None, **options):
    torch_model(model_type, layers, positions, seed, **changes or {}).save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def save_generator(folder, model_type, chat_template=None, dtype="float32", **options):
    """A T5, a GPT-2 or one of Llama's family, with a tokenizer of its kind. Narrow weights come in shards."""
    import torch
    from tokenizers import ByteLevelBPETokenizer, processors
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

    backend, special = ByteLevelBPETokenizer(), ["<pad>", "</s>", *["<turn>"] * bool(chat_template)]
    backend.train_from_iterator([TRAIN.read_text()], 700, special_tokens=special, show_progress=False)
    if model_type == "gpt2":
        builder, sizes = AutoModelForCausalLM, {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 1024}
        sizes |= {"bos_token_id": 1}
    elif model_type in LLAMAS:
        builder, sizes = AutoModelForCausalLM, {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
        sizes |= {"head_dim": 16} if model_type == "qwen3" else {}
    else:
        backend._tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
        builder, sizes = AutoModelForSeq2SeqLM, {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 4, "num_layers": 1}
        sizes |= {"decoder_start_token_id": 0}
    config = AutoConfig.for_model(model_type, vocab_size=700, eos_token_id=1, pad_token_id=0, **sizes | options)
    torch.manual_seed(0)
    model = _shaken(builder.from_config(config)).to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="1GB" if dtype == "float32" else "50KB")
    own = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="</s>", pad_token="<pad>")
    own.chat_template = chat_template
    own.save_pretrained(folder)
    return folder


def write_squad(path, *paragraphs):
    """Each paragraph is a context, then (question, answer or None) pairs."""
    data = []
    for number, (context, *pairs) in enumerate(paragraphs):
        qas = [
            {
                "id": f"q{number}-{n}",
                "question": question,
                "answers": [{"text": answer, "answer_start": context.index(answer)}] if answer else [],
            }
            for n, (question, answer) in enumerate(pairs)
        ]
        data.append({"title": f"t{number}", "paragraphs": [{"context": context, "qas": qas}]})
    path.write_text(json.dumps({"data": data}))
    return path
