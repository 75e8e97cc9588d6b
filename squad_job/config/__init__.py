"""Declares, parses, checks and saves the job's settings."""

from dataclasses import dataclass, fields

from squad_job.config import groups
from squad_job.config.declaration import checked, is_default
from squad_job.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Config(
    groups.RunnerSettings,
    groups.EnsembleSettings,
    groups.LoopSettings,
    groups.ResumeSettings,
    groups.ScheduleSettings,
    groups.StepSettings,
    groups.TaskSettings,
    groups.SelectionSettings,
    groups.SourceSettings,
):
    """Holds all the job's settings. Each field is a flag, and takes text as well as its own type."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            object.__setattr__(self, declared.name, checked(declared, getattr(self, declared.name)))
        for first, second in groups.RIVALS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise InputError(f"--{first} and --{second} set the same thing. Give one of them.")
        if self.global_batch_size and self.gradient_accumulation_steps > 1:
            raise InputError("--global_batch_size decides the accumulation. Drop --gradient_accumulation_steps.")
        if self.end_learning_rate > self.learning_rate and not is_default(self.learning_rate):
            raise InputError("--end_learning_rate is above --learning_rate, so the rate would never decay. Lower it.")
        for name in ("fsx_prefix", "output_dir", "checkpoint_dir", "logging_dir"):
            if "://" in (getattr(self, name) or ""):
                raise InputError(f"--{name} must be a folder. Only data files and --cache_dir can be s3:// URLs.")
        if self.restart and self.resume_from_checkpoint:
            raise InputError("--restart and --resume_from_checkpoint contradict each other. Give one of them.")
        if self.lora_rank and self.badam_switch_steps:
            raise InputError("--lora_rank and --badam_switch_steps each choose which weights learn. Give one of them.")
        if self.badam_switch_steps and self.layerwise_lr_decay != 1:
            raise InputError("--badam_switch_steps trains each layer at the full rate. Drop --layerwise_lr_decay.")
        if self.add_unanswerable and self.version_2_with_negative is False:
            raise InputError("--add_unanswerable teaches 'no answer', which --version_2_with_negative false forbids.")
        for name in ("teacher", "ensemble") if self.multi_span else ():
            if getattr(self, name):
                raise InputError(
                    f"--{name} combines models that give one answer, so it cannot go with --multi_span or with a model "
                    "that was trained so. Drop one of them."
                )
        for switch, dependents in groups.DEPENDENTS.items():
            for name in dependents:
                if not getattr(self, switch) and getattr(self, name) != getattr(Config, name):
                    raise InputError(f"--{name} does nothing without --{switch}. Give that too, or drop it.")
