"""Saves a model of DeBERTa-v3-base's sizes with random weights and BERT's tokenizer. A step's cost needs no more.

python -m benchmarks.gpu_step.random_deberta FOLDER
"""

import os
import sys

os.environ["USE_TF"] = "0"

from transformers import AutoTokenizer, DebertaV2Config, DebertaV2ForQuestionAnswering

SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
RELATIVE = {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}
RELATIVE |= {"position_buckets": 256, "share_att_key": True, "norm_rel_ebd": "layer_norm"}

if __name__ == "__main__":
    DebertaV2ForQuestionAnswering(DebertaV2Config(**SIZES, **RELATIVE)).save_pretrained(sys.argv[1])
    AutoTokenizer.from_pretrained("google-bert/bert-base-uncased").save_pretrained(sys.argv[1])
