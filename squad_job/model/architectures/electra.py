"""ELECTRA is BERT, and its small sizes have embeddings that are smaller than the hidden size."""

from typing import Any

from squad_job.model.architectures.bert import Bert


class Electra(Bert):
    prefix, pytorch_class = "electra", "ElectraForQuestionAnswering"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embedding_projection = "embeddings_project" if config.embedding_size != config.hidden_size else None


ARCHITECTURE = Electra
