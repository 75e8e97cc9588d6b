"""RoBERTa is BERT, with its positions numbered from after the padding token's id."""

from squad_job.model.architectures.base import Declared
from squad_job.model.architectures.bert import Bert


class Roberta(Bert):
    prefix, pytorch_class = "roberta", "RobertaForQuestionAnswering"

    def declare_weights(self) -> dict[str, Declared]:
        """Lists the weights in the stock class's order, so that a run rounds alike whichever holds the variables."""
        place = {"encoder": 0, "embeddings": 1, "qa_outputs": 2}
        return dict(sorted(super().declare_weights().items(), key=lambda item: place[item[0].split(".")[0]]))


ARCHITECTURE = Roberta
