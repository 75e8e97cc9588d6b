"""ELECTRA is BERT, and its small sizes have embeddings that are smaller than the hidden size."""

from squad_job.model.architectures.bert import Bert


class Electra(Bert):
    prefix, pytorch_class = "electra", "ElectraForQuestionAnswering"

    @property
    def embedding_projection(self) -> str | None:
        return "embeddings_project" if self.config.embedding_size != self.config.hidden_size else None


ARCHITECTURE = Electra
