"""Declares every setting once. Flags, help, config files and the settings page all come from these declarations.

`Config` inherits from every group. A part of the job takes the group that it needs, and mypy holds it to that.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

from squad_job.config.declaration import Check, as_default, setting
from squad_job.errors import InputError
from squad_job.runtime.plugins import plugin_names


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


ENCODING: Check = (_is_text_encoding, "the name of an encoding, such as utf-8, cp1251 or shift_jis")
POSITIVE: Check = (lambda value: value > 0, "above 0")
AT_LEAST_2: Check = (lambda value: value >= 2, "2 or more")
NOT_NEGATIVE: Check = (lambda value: value >= 0, "0 or more")
FROM_0_BELOW_1: Check = (lambda value: 0 <= value < 1, "at least 0 and below 1")
FROM_0_TO_1: Check = (lambda value: 0 <= value <= 1, "from 0 to 1")
ABOVE_0_TO_1: Check = (lambda value: 0 < value <= 1, "above 0 and at most 1")
SEED: Check = (lambda value: 0 <= value < 2**32, "from 0 to 4294967295")
DATASET: Check = (
    # Not tfds's NAMESPACE:NAME, which runs code from the network.
    lambda value: bool(re.fullmatch(r"squadv1|squadv2|debug|tfds:\w+(/[\w.-]+)?(:[\d.*]+)?", value)),
    "squadv1, squadv2, debug or tfds:NAME (for a file, use --train_file)",
)
FILE_NAME: Check = (
    lambda value: not value.startswith(".") and not {"/", "\0"} & set(value) and len(os.fsencode(value)) <= 200,
    "a file name: at most 200 bytes, with no slash and no leading dot",
)
STEP_RANGE: Check = (
    lambda value: bool((steps := re.fullmatch(r"([0-9]+):([0-9]+)", value)) and 0 < int(steps[1]) <= int(steps[2])),
    "a first and a last step, counted from 1, such as 10:15",
)

# Pairs that set the same thing. Giving both is an error, but a flag overrides the other one in a config file.
RIVALS = (("total_steps", "num_train_epochs"), ("warmup_steps", "warmup_ratio"))
DEFAULT_EPOCHS, DEFAULT_WARMUP_RATIO = 3, 0.1
DEFAULT_RETRIEVED, READ_WHOLE_CHARACTERS = 5, 50_000

VALIDATION_TAGS = tuple(f"val_{name}" for name in ("loss", "acc", "exact", "f1", "precision", "recall"))
EVALUATION_TAGS = tuple(f"eval_{part}{name}" for part in ("", "hasans_", "noans_") for name in ("exact", "f1"))
GENERATION_TAGS = ("eval_bleu_4", "eval_rouge_1", "eval_rouge_2", "eval_rouge_l")
SPAN_SET_TAGS = (
    *(f"eval_span_{match}_{name}" for match in ("exact", "overlap") for name in ("precision", "recall", "f1")),
    *("eval_aupr", "eval_precision_at_80_recall", "eval_precision_at_90_recall"),
)
ANSWER_TAGS = EVALUATION_TAGS + GENERATION_TAGS + SPAN_SET_TAGS  # of any task
# The setting that turns a method on, and those that mean nothing without it.
DEPENDENTS = {
    "teacher": ("distill_alpha", "distill_temperature"),
    "lora_rank": ("lora_alpha", "lora_targets", "lora_init"),
    "ensemble": ("ensemble_weights", "fit_ensemble"),
}

# Each needs questions that are held out of the last run, and with --folds there are none.
NOT_WITH_FOLDS = ("validation_file", "max_eval_samples", "early_stopping_patience", "load_best_model_at_end")

_extractive = partial(setting, task="extractive")
_generative = partial(setting, task="generative")


class _Group:
    """Marks a section of --help. A group's docstring is its title, and groups appear in the order of this file."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(_Group):
    """Model"""

    model_name_or_path: str = setting(
        "albert/albert-base-v2",
        "A Hugging Face Hub name, a model folder or a checkpoint.",
        placeholder="MODEL",
        aliases=["model"],
    )
    task: str = setting(
        "auto",
        "Whether answers are spans of the context, or generated. auto chooses by the model.",
        choices=["auto", *(name for name in plugin_names("tasks") if name != "multi_span")],  # That has its own flag.
    )
    model_revision: str | None = setting(None, "A branch, tag or commit on the Hub.", shown="main")
    tokenizer_name: str | None = setting(None, "A Hub name or a folder.", shown="the model's")
    dropout: float | None = setting(
        None, "Replaces every dropout rate.", check=FROM_0_BELOW_1, role="course", shown="the model's"
    )


@dataclass(frozen=True, kw_only=True)
class DataSettings(_Group):
    """Data"""

    dataset: str = setting(
        "squadv2",
        "A public data set, which is downloaded if it is missing: squadv1, squadv2, debug (SQuAD 2.0's dev set alone) "
        "or tfds:NAME. It is ignored if you give your own files.",
        check=DATASET,
    )
    train_file: tuple[str, ...] = setting((), "Files of questions to train on: paths or s3:// URLs.")
    validation_file: tuple[str, ...] = setting(
        (), "Files of questions to score. NAME=FILE scores a set apart; the first set decides what is best."
    )
    validation_split: float = setting(
        0.1,
        "With no validation file, the share of the contexts to set aside for scoring.",
        check=FROM_0_BELOW_1,
        role="variant",
    )
    folds: int | None = setting(
        None,
        "Cross-validate in K folds, and then train on all the questions. The scores are those of the folds.",
        placeholder="K",
        check=AT_LEAST_2,
        role="course",
        shown="off",
    )
    group_column: str | None = setting(
        None,
        "Rows with one value in this column, such as one document's, stay on one side of every split.",
        placeholder="NAME",
        role="variant",
        shown="document, else the context",
    )
    add_unanswerable: float = setting(
        0.0,
        "For each answered question, add R copies about a similar context that lacks its answer.",
        placeholder="R",
        check=NOT_NEGATIVE,
        role="course",
    )
    question_column: str | None = setting(
        None, "The column or nested key of questions.", role="variant", shown="by its name"
    )
    context_column: str | None = setting(
        None, "The column or nested key of contexts.", role="variant", shown="by its name"
    )
    answer_column: str | None = setting(
        None, "The column or nested key of answers.", role="variant", shown="by its name"
    )
    id_column: str | None = setting(None, "The column or nested key of ids.", shown="by its name")
    encoding: str | None = setting(
        None,
        "The encoding of text files, such as cp1251 or shift_jis.",
        placeholder="NAME",
        check=ENCODING,
        role="variant",
        shown="detected",
    )
    strict: bool = _extractive(False, "Refuse a file with any wrong or missing offset, instead of repairing it.")
    max_train_samples: int | None = setting(
        None, "Train on the first N questions.", check=POSITIVE, role="course", shown="all"
    )
    max_eval_samples: int | None = setting(None, "Score the first N questions.", check=POSITIVE, shown="all")


@dataclass(frozen=True, kw_only=True)
class WindowSettings(_Group):
    """Windows"""

    max_seq_length: int = setting(
        384,
        "The most tokens in a window. A generative model is held to it only in training.",
        inherited=True,
        check=POSITIVE,
        role="course",
        shown="384, or more if such a model's prompts need it",
    )
    doc_stride: int = _extractive(
        128, "Tokens of overlap between a context's windows.", inherited=True, check=NOT_NEGATIVE, role="course"
    )
    max_query_length: int = _extractive(
        64, "A question is cut to this many tokens.", inherited=True, check=POSITIVE, role="course"
    )


@dataclass(frozen=True, kw_only=True)
class PathSettings(_Group):
    """Paths"""

    fsx_prefix: str | None = setting(
        None, "The root of data, cache, checkpoints, logs and models.", shown="/fsx if it exists, else ./runs"
    )
    run_name: str | None = setting(
        None,
        "Names the run's folders.",
        aliases=["name"],
        check=FILE_NAME,
        shown="model, data and a hash of the settings",
    )
    output_dir: str | None = setting(
        None, "The folder for the model and its results.", shown="PREFIX/models/TYPE-squad/RUN"
    )
    checkpoint_dir: str | None = setting(None, "The folder for checkpoints.", shown="PREFIX/checkpoints/TYPE-squad")
    logging_dir: str | None = setting(
        None, "The folder for TensorBoard's events and metrics.jsonl.", shown="PREFIX/logs/TYPE-squad/RUN"
    )
    cache_dir: str | None = setting(
        None, "Tokenized windows: a folder or an s3:// URL. Safe to delete.", shown="PREFIX/cache"
    )
    overwrite_cache: bool = setting(False, "Tokenize again, even if the windows are cached.", role="action")
    overwrite_output_dir: bool = setting(
        False, "Replace another run's outputs. Other files stay, and the run still resumes.", role="action"
    )
    restart: bool = setting(False, "Discard this run's checkpoints and start again.", role="action")


@dataclass(frozen=True, kw_only=True)
class LengthSettings(_Group):
    """Length"""

    total_steps: int | None = setting(
        None, "Steps to train for, in place of epochs.", aliases=["max_steps"], check=POSITIVE, role="course"
    )
    num_train_epochs: float | None = setting(
        None, "Passes over the data.", check=POSITIVE, role="course", shown=f"{DEFAULT_EPOCHS}"
    )
    warmup_steps: int | None = setting(
        None, "Steps over which the learning rate rises from 0, in place of a ratio.", check=NOT_NEGATIVE, role="course"
    )
    warmup_ratio: float | None = setting(
        None, "Warmup as a share of the run.", check=FROM_0_TO_1, role="course", shown=f"{DEFAULT_WARMUP_RATIO}"
    )
    per_gpu_batch_size: int = setting(
        as_default(6),
        "Windows that each rank trains on at once.",
        aliases=["batch_size", "per_device_train_batch_size"],
        check=POSITIVE,
    )
    per_device_eval_batch_size: int = setting(
        32, "Windows in one evaluation pass.", aliases=["per_gpu_eval_batch_size"], check=POSITIVE
    )
    gradient_accumulation_steps: int = setting(1, "Batches that each rank adds up for one step.", check=POSITIVE)
    global_batch_size: int | None = setting(
        None,
        "Windows in a step, on any number of ranks. --per_gpu_batch_size is then the most that a rank takes at once.",
        placeholder="G",
        check=POSITIVE,
        role="variant",
        shown="ranks × batch size × accumulation",
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(_Group):
    """Optimizer"""

    learning_rate: float = setting(
        as_default(3e-5),
        "The rate at the end of warmup.",
        check=NOT_NEGATIVE,
        role="course",
        shown="one that suits the model and the method; 3e-5 for ALBERT",
    )
    lr_scheduler_type: str = setting(
        "polynomial", "How the rate falls after warmup.", choices=["polynomial", "cosine", "constant"], role="course"
    )
    end_learning_rate: float = setting(0.0, "The rate that the decay ends at.", check=NOT_NEGATIVE, role="course")
    poly_power: float = setting(1.0, "The power of a polynomial decay; 1 is linear.", check=NOT_NEGATIVE, role="course")
    layerwise_lr_decay: float = setting(
        1.0,
        "Each layer's rate is this times that of the layer above. The head has --learning_rate.",
        placeholder="D",
        check=ABOVE_0_TO_1,
        role="course",
    )
    weight_decay: float = setting(
        0.0, "AdamW's decay, times the learning rate. Spares biases and LayerNorm.", check=NOT_NEGATIVE, role="course"
    )
    adam_beta1: float = setting(0.9, "Decay of Adam's first moment.", check=FROM_0_BELOW_1, role="course")
    adam_beta2: float = setting(0.999, "Decay of Adam's second moment.", check=FROM_0_BELOW_1, role="course")
    adam_epsilon: float = setting(1e-7, "Adam's epsilon, in Keras's form.", check=POSITIVE, role="course")
    max_grad_norm: float = setting(1.0, "Clips the global norm; 0 turns it off.", check=NOT_NEGATIVE, role="course")
    seed: int = setting(42, "Decides the data order, dropout and a new head's weights.", check=SEED, role="course")


@dataclass(frozen=True, kw_only=True)
class CadenceSettings(_Group):
    """Cadence (in steps; 0 or None means only at the end)"""

    checkpoint_frequency: int | None = setting(
        500, "Steps between checkpoints.", aliases=["save_steps"], check=NOT_NEGATIVE
    )
    validate_frequency: int | None = setting(
        as_default(1000), "Steps between measurements of the held-out loss (the val_* tags).", check=NOT_NEGATIVE
    )
    evaluate_frequency: int | None = setting(
        0, "Steps between scorings of EM and F1 (the eval_* tags).", aliases=["eval_steps"], check=NOT_NEGATIVE
    )
    logging_steps: int | None = setting(10, "Steps between logs of the training metrics.", check=NOT_NEGATIVE)


@dataclass(frozen=True, kw_only=True)
class KeepingSettings(_Group):
    """Keeping"""

    checkpoint_minutes: float | None = setting(
        None, "Also save when this long has passed since the last save.", check=NOT_NEGATIVE, shown="off"
    )
    save_total_limit: int | None = setting(
        3, "Checkpoints to keep; 0 keeps all. The best and the newest always stay.", check=NOT_NEGATIVE
    )
    metric_for_best_model: str = setting(
        "eval_f1",
        "The eval_* or val_* tag that selects the best model. A loss is minimised.",
        placeholder="TAG",
        role="judging",
    )
    load_best_model_at_end: bool = setting(False, "Export the best model instead of the last.", role="judging")
    early_stopping_patience: int | None = setting(
        None, "Stop after this many evaluations with no new best.", check=POSITIVE, role="course", shown="off"
    )
    resume_from_checkpoint: str | None = setting(
        None,
        "A checkpoint folder to continue from. It also takes the output or search folder of an earlier release's run, "
        "to continue that with the data as it is read today.",
        role="action",
        shown="the run's newest good checkpoint",
    )
    stall_timeout: float = setting(
        1800.0, "Fail after this many seconds with no progress; 0 waits for ever.", check=NOT_NEGATIVE
    )


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(_Group):
    """Answers"""

    version_2_with_negative: bool | None = setting(
        None, "Allow 'no answer'.", role="judging", shown="as the model was trained, else as the data needs"
    )
    n_best_size: int = _extractive(
        20, "Candidates kept for each question.", inherited=True, check=POSITIVE, role="judging"
    )
    max_answer_length: int = _extractive(
        30,
        "Tokens in the longest answer.",
        inherited=True,
        check=POSITIVE,
        role="judging",
        shown="30, or more if the labelled answers need it",
    )
    align_to_words: bool | None = _extractive(
        None,
        "Widen an answer to whole words, in scripts with spaces.",
        role="judging",
        shown="as the model was scored, else on",
    )
    null_score_diff_threshold: float | Literal["best"] = _extractive(
        0.0,
        "Give no answer when the score for that beats the best span's by more than this. `best` uses the threshold "
        "that was saved with the model.",
        inherited=True,
        role="judging",
    )
    language: str = setting(
        "squad",
        "Whose scoring rules to use: SQuAD's, the MLQA benchmark's for a language, JSQuAD's (ja) or KorQuAD's (ko).",
        inherited=True,
        choices=["squad", "ar", "de", "en", "es", "hi", "ja", "ko", "vi", "zh"],
        role="judging",
    )


@dataclass(frozen=True, kw_only=True)
class LongDocumentSettings(_Group):
    """Long documents"""

    multi_span: bool | None = _extractive(
        None,
        "All of a question's answers are wanted, not any one.",
        role="course",
        shown="as the model was trained, else off",
    )
    span_threshold: float | None = _extractive(
        None,
        "With --multi_span, give the spans that are at least this probable.",
        placeholder="P",
        check=FROM_0_TO_1,
        role="judging",
        shown="fitted on the validation data, and saved with the model",
    )
    negative_ratio: float | None = _extractive(
        None,
        "Each epoch takes at most this many windows with no answer for each that has one.",
        placeholder="R",
        check=NOT_NEGATIVE,
        role="course",
        shown="all windows",
    )


@dataclass(frozen=True, kw_only=True)
class UseSettings(_Group):
    """Using a trained model"""

    top_k: int | None = setting(
        None,
        "Give a list of up to this many distinct answers. For predict and serve.",
        check=POSITIVE,
        shown="one, not in a list",
    )
    retrieve: int | None = setting(
        None,
        "Of the documents in --context_file, read only the N passages that match a question best. 0 reads all.",
        check=NOT_NEGATIVE,
        shown=f"{DEFAULT_RETRIEVED}, or all up to {READ_WHOLE_CHARACTERS:,} characters",
    )
    min_confidence: float | None = setting(
        None, "Give no answer where the confidence is below this.", check=FROM_0_TO_1, shown="off"
    )
    calibration: str | None = setting(
        None, "The calibration.json that gives answers their confidence.", placeholder="FILE", shown="the model's"
    )


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(_Group):
    """Generation"""

    prompt_template: str | None = _generative(
        None, "The prompt, with {question} and {context}.", role="course", shown="the model's own, or one for its kind"
    )
    max_new_tokens: int = _generative(
        32,
        "Tokens in the longest generated answer.",
        inherited=True,
        check=POSITIVE,
        role="judging",
        shown="32, or more if the labelled answers need it",
    )
    close_reasoning: bool | None = _generative(
        None, "Close a <think> that the chat template opens.", shown="as the model was trained, else on"
    )
    num_beams: int = _generative(
        1, "Beams in beam search; 1 is greedy.", inherited=True, check=POSITIVE, role="judging"
    )


@dataclass(frozen=True, kw_only=True)
class MethodSettings(_Group):
    """Methods"""

    teacher: tuple[str, ...] = _extractive(
        (), "Fine-tuned models to distil. They must share the student's tokenizer.", placeholder="MODEL", role="variant"
    )
    distill_alpha: float = _extractive(
        0.5, "The labels' share of the loss; the teacher has the rest.", check=FROM_0_TO_1, role="course"
    )
    distill_temperature: float = _extractive(2.0, "Softens both models' logits.", check=POSITIVE, role="course")
    lora_rank: int | None = setting(
        None, "Train adapters of this rank, and the head.", check=POSITIVE, role="course", shown="off"
    )
    lora_alpha: float | None = setting(
        None, "Adapters are scaled by alpha / rank.", check=POSITIVE, role="course", shown="the rank"
    )
    lora_targets: tuple[str, ...] = setting(
        (), "Endings of the names of the dense layers to adapt, or `all`.", role="course", shown="query and value"
    )
    lora_init: str = setting(
        "default", "pissa starts from each matrix's main singular vectors.", choices=["default", "pissa"], role="course"
    )
    badam_switch_steps: int | None = setting(
        None, "Update one layer at a time, each for this many steps.", check=POSITIVE, role="course", shown="off"
    )


@dataclass(frozen=True, kw_only=True)
class EnsembleSettings(_Group):
    """Ensembles (for evaluate and predict)"""

    ensemble: tuple[str, ...] = _extractive(
        (),
        "Models or saved logits to combine, in place of --model. Or one ensemble.json.",
        placeholder="MODEL",
        role="variant",
    )
    ensemble_weights: tuple[float, ...] = _extractive(
        (), "The weight of each member.", check=NOT_NEGATIVE, role="variant", shown="equal"
    )
    fit_ensemble: str | None = _extractive(
        None,
        "A file of held-out questions to learn the weights on. Writes ensemble.json.",
        placeholder="FILE",
        role="variant",
    )


@dataclass(frozen=True, kw_only=True)
class SpeedSettings(_Group):
    """Speed"""

    precision: str = setting(
        "auto",
        "The type of matrix products. auto takes the fastest that the device supports.",
        choices=["auto", "fp32", "fp16", "bf16"],
        role="variant",
    )
    batching: str = setting(
        "auto",
        "How windows are laid out: flat (end to end, for a CPU), packed (fixed shapes, for a GPU) or padded (on "
        "transformers' own model). auto chooses by the device and the model.",
        choices=["auto", "flat", "packed", "padded"],
        role="variant",
    )
    gradient_checkpointing: bool = setting(
        False, "Compute each layer again in the backward pass. It saves memory, costs time, and gives the same run."
    )
    skip_xla: bool = setting(False, "Compile nothing with XLA.")
    fp16_allreduce: bool = setting(
        False, "Send gradients between ranks as fp16, under a dynamic loss scale. Halves the traffic.", role="variant"
    )
    full_determinism: bool = setting(False, "Use only kernels that repeat exactly. A GPU needs it for an exact resume.")
    eager: bool = setting(False, "Run op by op, for debugging.")
    profile_steps: str | None = setting(
        None,
        "A:B traces steps A to B on rank 0, for TensorBoard's Profile tab.",
        placeholder="A:B",
        check=STEP_RANGE,
        shown="off",
    )


@dataclass(frozen=True, kw_only=True)
class ReportSettings(_Group):
    """Reports"""

    report_to: tuple[str, ...] = setting(
        ("tensorboard",),
        "Trackers, beside the console and metrics.jsonl.",
        placeholder="NAME",
        choices=[*plugin_names("tracking/services"), "none"],
    )
    log_model: bool = setting(False, "Upload the output folder to the trackers.")
    debug: bool = setting(False, "Give TensorBoard the graph of the training step.")
    disable_tqdm: bool = setting(False, "Print log lines instead of a progress bar.")


GROUPS: Sequence[Any] = _Group.__subclasses__()
READING_SETTINGS = ("question_column", "context_column", "answer_column", "id_column", "encoding", "language")
_TRAINING_GROUPS = (LengthSettings, OptimizerSettings, CadenceSettings, KeepingSettings, MethodSettings, ReportSettings)
# Other commands accept these, so that one config file serves all, but leave them out of --help.
TRAINING_SETTINGS = frozenset(
    {f.name for group in _TRAINING_GROUPS for f in fields(group)}
    - {"per_device_eval_batch_size", "stall_timeout", "disable_tqdm"}
    | {"gradient_checkpointing", "negative_ratio", "folds"}
    | {"dropout", "max_train_samples", "checkpoint_dir", "logging_dir", "restart", "fp16_allreduce", "profile_steps"}
)


# For the parts that need more than one group.
class SourceSettings(ModelSettings, PathSettings): ...


class InputSettings(DataSettings, PathSettings): ...


class SelectionSettings(InputSettings, MethodSettings): ...


class TaskSettings(WindowSettings, AnswerSettings, LongDocumentSettings, UseSettings, GenerationSettings): ...


class ScheduleSettings(LengthSettings, OptimizerSettings): ...


class RunnerSettings(ReportSettings, LengthSettings, PathSettings): ...


class ResumeSettings(KeepingSettings, PathSettings): ...


class StepSettings(OptimizerSettings, SpeedSettings, ModelSettings): ...


class LoopSettings(CadenceSettings, KeepingSettings): ...


def require_known_metric(metric: str, flag: str, tags: Sequence[str] = ANSWER_TAGS + VALIDATION_TAGS) -> None:
    if metric not in tags and metric in SPAN_SET_TAGS:
        raise InputError(f"{flag} is {metric!r}, which only a run with --multi_span has. Give that, or another tag.")
    if metric not in tags:
        raise InputError(f"{flag} is {metric!r}, but it must be one of {', '.join(tags)}.")
