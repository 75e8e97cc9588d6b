"""The job's windows, through PyTorch."""

import torch
from transformers import AutoModelForQuestionAnswering

from squad_job import read_examples
from squad_job.config.groups import WindowSettings
from squad_job.data.order import Stream
from squad_job.data.tokens import TextEncoder
from squad_job.tasks.extractive.windows import make_windows
from tests import tiny


def load(folder):
    return AutoModelForQuestionAnswering.from_pretrained(folder).eval()


def windows_of(*files):
    examples = [example for file in files for example in read_examples(file)]
    return make_windows(
        examples, TextEncoder(tiny.tokenizer()), WindowSettings(max_seq_length=96, doc_stride=32, max_query_length=64)
    )


def of_step(step, windows, global_batch=6):
    return Stream.of(windows, 42).update(step - 1, global_batch)


def logits(model, windows, index):  # [2, length]
    ids, types = (torch.tensor(row).long()[None] for row in windows.ids_and_types(index))
    outputs = model(input_ids=ids, **{"token_type_ids": types} if hasattr(model.config, "type_vocab_size") else {})
    return torch.cat([outputs.start_logits, outputs.end_logits])


def cross_entropy(own, windows, index):
    return torch.nn.functional.cross_entropy(
        own, torch.tensor([windows.rows[end][index] for end in ("start", "end")]).long()
    )


def gradient_norm(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()
