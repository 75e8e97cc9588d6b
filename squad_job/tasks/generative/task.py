"""Puts the generative task together from its prompts, its loss and its beam search."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from squad_job.config import Config
from squad_job.config.groups import EVALUATION_TAGS, GENERATION_TAGS, TaskSettings
from squad_job.data.chat import Chat, Wrapping
from squad_job.data.examples import Example
from squad_job.data.prompts import JoinedBatcher, PromptBatcher, Prompts
from squad_job.data.reading.reader import Labels
from squad_job.data.shapes import Grids
from squad_job.data.windows import Batcher
from squad_job.errors import InputError
from squad_job.model.architectures.base import own_architecture
from squad_job.model.architectures.llama import Llama
from squad_job.model.decoder import Decoder
from squad_job.model.end_tokens import end_ids
from squad_job.model.generation import generation_for
from squad_job.model.generator import Generator
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.model_types import DECODERS, LLAMAS
from squad_job.model.source import Source
from squad_job.model.stock.generators import stock_generator
from squad_job.model.weights import Model
from squad_job.tasks.base import LEADING, LONGEST_UNLIMITED_WINDOW, Inference, Outcome, Task
from squad_job.tasks.generative.decoding import Beam, beam_search
from squad_job.tasks.generative.loss import TokenObjective
from squad_job.tasks.generative.results import GeneratedResults, import_scorers, prediction_of
from squad_job.tasks.generative.windows import (
    NO_ANSWER,
    KeepingAnswers,
    PromptWindowing,
    prompt_of,
    prompt_warnings,
    require_sound_template,
)

_T5_TEMPLATE = "question: {question} context: {context}"  # SQuAD's format in T5's pre-training
_DECODER_TEMPLATE = "Context: {context}\nQuestion: {question}\nAnswer:"
_CHAT_TEMPLATE = "{context}\n\nQuestion: {question}\nAnswer in as few words as you can."
_ANSWER_ROOM = 64  # tokens that a window has beyond its prompt's. A longer answer takes the rest from its context.
# The most that training raises --max_seq_length to. Each needs about the memory of a default batch.
_LONGEST_OWN_WINDOW, _LONGEST_STOCK_WINDOW = 2048, 1024
_FOR_DOCUMENTS = "With --context_file, pass --retrieve 5 to read only the passages that match best."
_Kind = TypeVar("_Kind", bound=PromptWindowing)


class Generative(Task):
    name = family = "generative"
    labels = Labels.GENERATIVE
    tags = (*EVALUATION_TAGS, *GENERATION_TAGS, "val_loss", "val_acc")
    pipeline_tag = "text-generation"
    must_be_allowed_no_answer = False

    @property
    def auto_class(self) -> str:
        return "AutoModelForCausalLM" if self._decoder_only else "AutoModelForSeq2SeqLM"

    @property
    def _decoder_only(self) -> bool:
        return self.source.config.model_type in DECODERS

    @property
    def _prompt_and_answer_limit(self) -> int | None:
        """Returns the tokens that a decoder-only model has for a prompt and its answer together, in training."""
        config = self.source.config
        if config.model_type in LLAMAS:
            return min(self.settings.max_seq_length + _ANSWER_ROOM, config.max_position_embeddings)
        return config.max_position_embeddings if self._decoder_only else None

    @cached_property
    def end_ids(self) -> list[int]:
        return end_ids(self.source.config, self.source.tokenizer)

    @classmethod
    def default_settings(cls, source: Source) -> dict[str, Any]:
        usual = _DECODER_TEMPLATE if source.config.model_type in DECODERS else _T5_TEMPLATE
        usual = _CHAT_TEMPLATE if isinstance(source.wrapping, Chat) else usual
        defaults: dict[str, Any] = {"prompt_template": source.trained_with.get("prompt_template") or usual}
        window = source.trained_with.get("max_seq_length", TaskSettings.max_seq_length)
        if source.longest_window and window > source.longest_window:
            defaults["max_seq_length"] = source.longest_window
        if isinstance(source.wrapping, Chat) and source.wrapping.closing:
            # A model that an earlier release trained has learnt to answer inside the open block.
            as_trained = source.trained_with.get("close_reasoning", not source.trained_with)
            defaults["close_reasoning"] = as_trained is not False
        return defaults

    def _require_workable(self) -> None:
        settings = self.settings
        require_sound_template(str(settings.prompt_template))
        if self.compute_loss:
            raise InputError("compute_loss takes start and end logits, which the generative task lacks. Drop it.")
        if self.source.tokenizer.eos_token_id is None:
            raise InputError(f"The tokenizer of {self.source.name} has no token that ends a text. Use another.")
        positions = self.source.longest_window if self._decoder_only else None
        if positions and settings.max_new_tokens >= positions:
            raise InputError(
                f"{self.source.name} has {positions} positions for a prompt and its answer, so --max_new_tokens "
                f"{settings.max_new_tokens} leaves none for the prompt. Lower it."
            )

    @classmethod
    def require_scorers(cls) -> None:
        import_scorers()

    @property
    def wrapping(self) -> Wrapping:
        own = self.source.wrapping
        return replace(own, closing="") if isinstance(own, Chat) and self.settings.close_reasoning is False else own

    @property
    def windowing(self) -> PromptWindowing:
        """Keeps prompts whole, up to the model's limit. --max_seq_length cuts only training prompts."""
        settings, positions = self.settings, self.source.longest_window if self._decoder_only else None
        if positions:
            limit = positions - settings.max_new_tokens
            advice = (
                f"The model has {positions} positions, and --max_new_tokens keeps {settings.max_new_tokens} for the "
                "answer. Shorten or split the context, or choose an extractive model or one with more positions."
            )
        else:
            limit = max(LONGEST_UNLIMITED_WINDOW, settings.max_seq_length)
            advice = (
                "Shorten or split the context, or raise the limit with --max_seq_length. T5's memory grows with the "
                "square of the length."
            )
        return replace(self._windowing(PromptWindowing, limit, positions), limit_advice=f"{advice} {_FOR_DOCUMENTS}")

    @property
    def training_windowing(self) -> KeepingAnswers:
        return self._windowing(KeepingAnswers, self.settings.max_seq_length, self._prompt_and_answer_limit)

    def needed_window(self, examples: Sequence[Example]) -> int:
        has_our_layers = self.source.config.model_type in LLAMAS
        longest = _LONGEST_OWN_WINDOW if has_our_layers else _LONGEST_STOCK_WINDOW
        windowing = replace(self.training_windowing, max_length=min(longest, self.source.longest_window or longest))
        return windowing.needed_length(examples, _ANSWER_ROOM if has_our_layers else None)

    def _windowing(self, kind: type[_Kind], max_length: int, positions: int | None) -> _Kind:
        encoder, template = self.source.encoder, str(self.settings.prompt_template)
        return kind(encoder, template, max_length, self.end_ids[0], positions, self.wrapping, decode=self._decode)

    def advice_on(self, windows: Prompts) -> Iterator[str]:
        return prompt_warnings(windows, self.settings, self._unknown_id)

    def advice_on_training(self, examples: Sequence[Example], windows: Prompts) -> Iterator[str]:
        return prompt_warnings(windows, self.settings, self._unknown_id, examples)

    @property
    def _unknown_id(self) -> int | None:
        """Returns the unknown token's id. GPT-2's tokenizer has none, but gives its end token's."""
        tokenizer = self.source.tokenizer
        return None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id

    def blind_loss(self, windows: Prompts) -> float:
        return math.log(self.source.config.vocab_size)

    def execution(self, settings: Config, *, training: bool) -> Execution:
        execution = super().execution(settings, training=training)
        return replace(execution, max_length=self._prompt_and_answer_limit or execution.max_length)

    def batcher(self, execution: Execution, windows: Prompts, batch_size: int, grids: Grids | None) -> Batcher:
        if execution.batching == "padded":
            return PromptBatcher(
                windows, "padded", batch_size, execution.max_length, pad_on_the_left=self._decoder_only
            )
        return JoinedBatcher(windows, execution.batching, batch_size, execution.max_length, grids, execution.lanes)

    def objective(self, model: Model, execution: Execution) -> TokenObjective:
        return TokenObjective(_generator(model, execution, gradients=True))

    def inference(self, model: Model, execution: Execution) -> Inference:
        usual = self._inference(model, execution)
        if not execution.static_shapes:
            return usual
        # A prompt that is too long for the static shape runs `flat`, which compiles nothing for its length, and whose
        # memory grows with the length and not with its square.
        flat = self._inference(model, replace(execution, batching="flat", static_shapes=False))

        def for_batch(batch: Any) -> Inference:
            return flat if batch.lengths.max() > execution.max_length else usual

        return replace(
            usual,
            validate=lambda batch: for_batch(batch).validate(batch),
            answer=lambda batch: for_batch(batch).answer(batch),
        )

    def _inference(self, model: Model, execution: Execution) -> Inference:
        objective = TokenObjective(_generator(model, execution, gradients=False))
        measure = execution.program(lambda batch: objective(batch, Dropout()).totals, "evaluation", [objective.spec])

        def validate(batch: Any) -> Outcome:
            totals = measure(*execution.stage(batch)).numpy()
            return Outcome([None] * np.count_nonzero(batch.lengths), totals, bool(np.isfinite(totals).all()))

        beams, most = self.settings.num_beams, self.settings.max_new_tokens
        generation = generation_for(objective.generator, execution, beams, most)

        def answer(batch: Any) -> Outcome:
            found = beam_search(*generation.begin(batch), beams=beams, max_new_tokens=most, end_ids=self.end_ids)
            finite = all(math.isfinite(beams[0].log_probability) for beams in found)
            return Outcome(found, np.zeros(LEADING + len(objective.metric_names)), finite)

        return Inference(partial(self.evaluation_batcher, execution), validate, answer, objective.metric_names, measure)

    def results(self, examples: Sequence[Example], windows: Prompts, outputs: list[list[Beam]]) -> GeneratedResults:
        settings, wrapped = self.settings, self.wrapping.prompt
        cuts = zip(examples, windows.rows["cut"].tolist(), strict=True)
        return GeneratedResults(
            examples=examples,
            prompts=[wrapped(prompt_of(str(settings.prompt_template), example, cut)) for example, cut in cuts],
            predictions=[prediction_of(map(self._text_and_score, beams)) for beams in outputs],
            allow_null=bool(settings.version_2_with_negative),
            language=settings.language,
            compute_metrics=self.compute_metrics,
        )

    def _text_and_score(self, beam: Beam) -> tuple[str, float]:
        tokens = beam.tokens[:-1] if beam.tokens[-1] in self.end_ids else beam.tokens  # It may not be a special token.
        text = self._decode(list(tokens))
        return ("" if text == NO_ANSWER else text), beam.log_probability

    def _decode(self, tokens: list[int]) -> str:
        return self.source.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def _generator(model: Model, execution: Execution, *, gradients: bool) -> Generator:
    if isinstance(architecture := own_architecture(model.config), Llama):
        return Decoder(architecture, model, execution, gradients=gradients)
    return stock_generator(model, execution.precision)


TASK = Generative
