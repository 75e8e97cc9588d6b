"""The task whose answers are written, by an encoder-decoder or a decoder-only model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.config import EVALUATION_TAGS, GENERATION_TAGS, Config
from squad_job.data.examples import Example
from squad_job.data.prompts import (
    NO_ANSWER,
    PromptBatch,
    PromptBatcher,
    Prompts,
    PromptWindowing,
    prompt_of,
    require_sound_template,
)
from squad_job.data.reader import Labels
from squad_job.errors import InputError
from squad_job.evaluation.beam_search import Beam, Choices, beam_search
from squad_job.evaluation.generated import GeneratedResults, import_scorers
from squad_job.model.dropout import Dropout
from squad_job.model.families import DECODERS, OVERFLOW_IN_FP16
from squad_job.model.writers import GRID, ROWS, State, Writer, writer_for
from squad_job.tasks.token_objective import TokenObjective
from squad_job.training.execution import Execution
from squad_job.training.task import Inference, Outcome, Task
from squad_job.training.totals import LEADING

_T5_TEMPLATE = "question: {question} context: {context}"  # as SQuAD was put to it in pre-training
_DECODER_TEMPLATE = "Context: {context}\nQuestion: {question}\nAnswer:"


class Generative(Task):
    name = "generative"
    labels = Labels.WRITING
    tags = (*EVALUATION_TAGS, *GENERATION_TAGS, "val_loss", "val_acc")
    pipeline_tag = "text-generation"
    must_be_allowed_no_answer = False

    @property
    def auto_class(self) -> str:
        return "AutoModelForCausalLM" if self._decoder_only else "AutoModelForSeq2SeqLM"

    @property
    def _decoder_only(self) -> bool:
        return self._model_config.model_type in DECODERS

    @property
    def _shared_positions(self) -> int | None:
        return self._model_config.max_position_embeddings if self._decoder_only else None

    def with_defaults(self, config: Config, trained_with: dict[str, Any]) -> Config:
        usual = _DECODER_TEMPLATE if self._decoder_only else _T5_TEMPLATE
        return replace(config, prompt_template=config.prompt_template or trained_with.get("prompt_template") or usual)

    def require_workable(self, config: Config) -> None:
        require_sound_template(str(config.prompt_template))
        if self._parts.compute_loss:
            raise InputError("compute_loss takes start and end logits, which the generative task lacks. Drop it.")
        if self._tokenizer.eos_token_id is None:
            raise InputError(
                f"The tokenizer of {config.model_name_or_path} has no token that ends a text. Use another."
            )
        if (positions := self._shared_positions) and config.max_seq_length + config.max_new_tokens > positions:
            raise InputError(
                f"{config.model_name_or_path} has {positions} positions for a prompt and its answer, fewer than "
                f"--max_seq_length {config.max_seq_length} and --max_new_tokens {config.max_new_tokens}. Lower one."
            )

    def require_scoring(self) -> None:
        import_scorers()

    def windowing(self, config: Config) -> PromptWindowing:
        template, end_id = str(config.prompt_template), self._tokenizer.eos_token_id
        return PromptWindowing(self._encoder, template, config.max_seq_length, end_id, self._shared_positions)

    def advice(self, config: Config) -> Iterator[str]:
        if config.precision == "fp16" and self._model_config.model_type in OVERFLOW_IN_FP16:
            yield "T5's activations often overflow in fp16. Use --precision bf16 or fp32."

    def advice_on(self, windows: Prompts, config: Config) -> Iterator[str]:
        if cut := np.count_nonzero(windows.rows["cut"]):
            yield f"{cut} of {len(windows)} had their context cut to fit --max_seq_length {config.max_seq_length}."
        if (long := np.count_nonzero(windows.rows["target_length"] > config.max_new_tokens)) > 0.01 * len(windows):
            yield f"{long} have an answer that is longer than --max_new_tokens {config.max_new_tokens}. Raise it."
        unknown = np.count_nonzero(windows.tokens == self._tokenizer.unk_token_id) / len(windows.tokens)
        if unknown > 0.02 and self._tokenizer.unk_token_id != self._tokenizer.eos_token_id:
            yield f"{unknown:.0%} of the tokens are unknown to the model. Choose one for this script, such as mT5."

    def blind_loss(self, windows: Prompts) -> float:
        return math.log(self._model_config.vocab_size)

    def batcher(self, execution: Execution, windows: Prompts, batch_size: int, grids: object = None) -> PromptBatcher:
        return PromptBatcher(windows, self._decoder_only, batch_size)

    def objective(self, model: Any, execution: Execution) -> TokenObjective:
        return TokenObjective(writer_for(model, execution.precision))

    def inference(self, model: Any, execution: Execution, config: Config) -> Inference:
        objective = self.objective(model, execution)
        measure = execution.traced(lambda batch: objective(batch, Dropout()).totals, [objective.spec])

        def validate(batch: PromptBatch) -> Outcome:
            totals = measure(batch).numpy()
            return Outcome([None] * len(batch.ids), totals, bool(np.isfinite(totals).all()))

        write = _generator(objective.writer, execution, config, self._tokenizer.eos_token_id)

        def answer(batch: PromptBatch) -> Outcome:
            found = write(batch)
            finite = all(math.isfinite(beams[0].log_probability) for beams in found)
            return Outcome(found, np.zeros(LEADING + len(objective.metric_names)), finite)

        return Inference(partial(self.batcher, execution), validate, answer, objective.metric_names, measure)

    def results(
        self, examples: Sequence[Example], windows: Prompts, outputs: list[list[Beam]], config: Config
    ) -> GeneratedResults:
        cuts = zip(examples, windows.rows["cut"].tolist(), strict=True)
        return GeneratedResults(
            examples=examples,
            prompts=[prompt_of(str(config.prompt_template), example, cut) for example, cut in cuts],
            n_best=[[(self._text_of(beam), math.exp(beam.log_probability)) for beam in beams] for beams in outputs],
            allow_null=bool(config.version_2_with_negative),
            language=config.language,
            compute_metrics=self._parts.compute_metrics,
        )

    def _text_of(self, beam: Beam) -> str:
        text = self._tokenizer.decode(list(beam.tokens), skip_special_tokens=True).strip()
        return "" if text == NO_ANSWER else text


def _generator(
    writer: Writer, execution: Execution, config: Config, end_id: int
) -> Callable[[PromptBatch], list[list[Beam]]]:
    """Its graphs are traced once, for any shape. Rows leave the batch as their answers end."""

    def likeliest(logits: tf.Tensor, state: State) -> tuple[Any, State]:
        return tf.math.top_k(tf.nn.log_softmax(logits), 2 * config.num_beams), state

    begin = execution.traced(lambda ids, mask: likeliest(*writer.begin(ids, mask)), [GRID, GRID])
    step = execution.traced(lambda tokens, state: likeliest(*writer.advance(tokens, state)), [ROWS, writer.state_spec])
    pick = execution.traced(writer.pick, [writer.state_spec, ROWS])

    def write(batch: PromptBatch) -> list[list[Beam]]:
        best, state = begin(batch.ids, batch.mask)

        def advance(parents: list[int], tokens: list[int]) -> Choices:
            nonlocal best, state
            if parents != list(range(len(best.values))):
                state = pick(state, np.array(parents, np.int32))
            best, state = step(np.array(tokens, np.int32), state)
            return best.values.numpy(), best.indices.numpy()

        first = (best.values.numpy(), best.indices.numpy())
        return beam_search(first, advance, beams=config.num_beams, max_new_tokens=config.max_new_tokens, end_id=end_id)

    return write


TASK = Generative
