"""ALBERT is BERT with smaller embeddings, and with layers that share their weights."""

from squad_job.model.architectures.bert import Bert


class Albert(Bert):
    prefix, pytorch_class = "albert", "AlbertForQuestionAnswering"
    query_key_value = ("attention.query", "attention.key", "attention.value")
    attention_output, attention_norm = "attention.dense", "attention.LayerNorm"
    expand, contract, output_norm = "ffn", "ffn_output", "full_layer_layer_norm"
    embedding_projection = "encoder.embedding_hidden_mapping_in"

    @property
    def layers(self) -> list[str]:
        config = self.config
        groups = [n * config.num_hidden_groups // config.num_hidden_layers for n in range(config.num_hidden_layers)]
        inner = range(config.inner_group_num)
        return [f"encoder.albert_layer_groups.{group}.albert_layers.{n}" for group in groups for n in inner]


ARCHITECTURE = Albert
