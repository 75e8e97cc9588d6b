"""XLM-RoBERTa is RoBERTa under another name."""

from squad_job.model.architectures.roberta import Roberta


class XlmRoberta(Roberta):
    pytorch_class = "XLMRobertaForQuestionAnswering"


ARCHITECTURE = XlmRoberta
