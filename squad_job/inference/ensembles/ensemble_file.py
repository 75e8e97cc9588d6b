"""ensemble.json: an ensemble's members, and the weights that were fitted for them."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import get_origin, get_type_hints

from squad_job.config.paths import identity_of
from squad_job.data.examples import Example
from squad_job.errors import InputError
from squad_job.inference.ensembles.saved_logits import question_key
from squad_job.runtime.files import read_json, require_known_version, write_json

FORMAT_VERSION = 1
NAME = "ensemble.json"
_HASH_DIGITS = 12


@dataclass(frozen=True)
class FittedEnsemble:
    members: list[str]
    weights: list[float]
    member_sha256: list[str]
    fitted_on: str
    scores: dict[str, float]  # on those questions
    question_marks: str  # a short hash of each, end to end

    @staticmethod
    def hashes_of(examples: Sequence[Example]) -> list[str]:
        return [question_key(example).hex()[:_HASH_DIGITS] for example in examples]

    def ids_seen(self, examples: Sequence[Example]) -> set[str]:
        seen = set(re.findall(f".{{{_HASH_DIGITS}}}", self.question_marks))
        return {
            example.id for example, digest in zip(examples, self.hashes_of(examples), strict=True) if digest in seen
        }

    def write(self, staging: Path, folder: Path) -> None:
        """`folder` is where the file will be. Members that move together with it are found there again."""
        nearby = [os.path.relpath(name, folder) if Path(name).is_absolute() else None for name in self.members]
        write_json(staging / NAME, {"format_version": FORMAT_VERSION} | asdict(self) | {"relative_members": nearby})

    @classmethod
    def find(cls, name: str) -> "FittedEnsemble | None":
        """`name` may be the file, or a folder that holds it and no model."""
        path = Path(name)
        if path.is_dir() and not (path / "config.json").exists():
            path /= NAME
        if path.suffix.lower() != ".json" or not path.is_file():
            return None
        saved = read_json(path)
        try:
            require_known_version(path, saved["format_version"], FORMAT_VERSION)
            fit = cls(**{declared.name: saved[declared.name] for declared in fields(cls)})
            kinds = get_type_hints(cls).items()
            kinds_hold = all(isinstance(getattr(fit, field), get_origin(kind) or kind) for field, kind in kinds)
            if not (kinds_hold and fit.members and len(fit.members) == len(fit.weights)):
                raise TypeError
            nearby = [name and str(path.parent / name) for name in saved["relative_members"]]
            pairs = zip(nearby, fit.members, strict=True)
            return replace(
                fit, members=[identity_of(near) if near and Path(near).exists() else far for near, far in pairs]
            )
        except (KeyError, TypeError, ValueError):
            raise InputError(
                f"{path} is not an {NAME} with a weight for each member. Run --fit_ensemble again."
            ) from None
