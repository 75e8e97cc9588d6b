"""Finds a model's layers, and how far below the head each weight lies."""

import re

from squad_job.model.architectures.base import own_architecture
from squad_job.model.weights import Model, Weight

_NUMBERED = re.compile(r".*?\.(\d+)(?=\.)")
_EMBEDDINGS = re.compile(r"embed|^(shared|wte|wpe|encoder\.LayerNorm|encoder\.conv)\.")  # The last two are DeBERTa's.


def layers_of(model: Model) -> list[str]:
    """Lists the layers' name prefixes, lowest first. In a stock model, a prefix ends at a name's first number."""
    if architecture := own_architecture(model.config):
        return architecture.layers
    found = filter(None, (_NUMBERED.match(model.short_name(weight.name)) for weight in model.weights))
    in_order = sorted(found, key=lambda match: (match[0].startswith("decoder."), int(match[1])))
    return list(dict.fromkeys(match[0] for match in in_order))


def depths_of(weights: list[Weight], model: Model) -> list[int]:
    """Gives the head the depth 0, the top layer 1, and so on down to the embeddings. Shared layers count as one."""
    from_the_top = list(dict.fromkeys(reversed(layers_of(model))))

    def depth_of(name: str) -> int:
        outside = len(from_the_top) + 1 if _EMBEDDINGS.search(name) else 0
        return next((depth for depth, layer in enumerate(from_the_top, 1) if name.startswith(f"{layer}.")), outside)

    return [depth_of(model.short_name(weight.name)) for weight in weights]
