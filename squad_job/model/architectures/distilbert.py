"""DistilBERT is BERT with other names, no token types, and its dropout in other places."""

from squad_job.model.architectures.bert import Bert


class DistilBert(Bert):
    prefix, pytorch_class, layer_prefix = "distilbert", "DistilBertForQuestionAnswering", "transformer.layer"
    query_key_value = ("attention.q_lin", "attention.k_lin", "attention.v_lin")
    attention_output, attention_norm = "attention.out_lin", "sa_layer_norm"
    expand, contract, output_norm = "ffn.lin1", "ffn.lin2", "output_layer_norm"
    inner_size, activation = "hidden_dim", "activation"
    hidden_dropout, attention_dropout = "dropout", "attention_dropout"
    attention_output_dropout, head_dropout = None, "qa_dropout"
    has_token_types = False


ARCHITECTURE = DistilBert
