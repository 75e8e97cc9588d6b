"""What a run learns, from which batches, and with which weights. A method changes any of the three."""

from dataclasses import dataclass

import numpy as np

from squad_job.data.order import update_windows
from squad_job.training.task import Batches, Objective
from squad_job.training.trainable import Trainable


@dataclass(frozen=True)
class Learning:
    objective: Objective
    batcher: Batches
    trainable: Trainable


@dataclass(frozen=True)
class Visits:
    """The stretch of the shuffled stream that a whole run takes."""

    seed: int
    count: int

    def distinct(self, window_count: int) -> np.ndarray:
        """In the order in which the run first meets them."""
        return update_windows(0, global_batch=min(self.count, window_count), window_count=window_count, seed=self.seed)
