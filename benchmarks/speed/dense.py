"""A step's dense products alone, which no other work can make faster: the limit of an encoder's training."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from benchmarks.speed.ours import OnTensorFlow
from benchmarks.speed.workload import Turn, window_cache
from squad_job.config import Config
from squad_job.distributed import joining
from squad_job.model.architectures.base import own_architecture
from squad_job.model.files.finding import ModelFiles
from squad_job.model.kernels.execution import Execution


class Training(OnTensorFlow):
    """Runs each dense layer's three products on the real tokens, with the job's own kernels and equal lanes."""

    def __init__(self, config: Config, key: str) -> None:
        joining.start()
        model_config = ModelFiles.find(config.model_name_or_path).config()
        architecture, self._lengths = own_architecture(model_config), window_cache(config).open(key).lengths
        execution = Execution.choose(config, model_config.model_type, config.max_seq_length, training=True)
        kernels, self._lanes = execution.kernels, execution.lanes
        declared = architecture.declare_weights()
        shapes = [
            weight.shape[::-1]
            for layer in architecture.layers
            for name, weight in declared.items()
            if name.startswith(f"{layer}.") and weight.is_dense_kernel
        ]
        matrices = [tf.cast(tf.random.normal(shape), kernels.dtype) for shape in shapes]
        most, widths = config.per_gpu_batch_size * config.max_seq_length, {size for shape in shapes for size in shape}
        values = {width: tf.cast(tf.random.normal([most, width]), kernels.dtype) for width in widths}

        def products(tokens: tf.Tensor) -> tf.Tensor:
            used = []  # A product with no use would be pruned from the graph.
            for matrix in matrices:
                x, dy = (values[width][:tokens] for width in matrix.shape)  # views, not copies
                for a, b, turns in (
                    (x, matrix, {}),
                    (dy, matrix, {"transpose_b": True}),
                    (x, dy, {"transpose_a": True}),
                ):
                    with tf.control_dependencies(used[-1:]):
                        used.append(kernels.matmul(a, b, **turns)[0, 0])
            return tf.add_n(used)

        self._products = tf.function(products, input_signature=[tf.TensorSpec([], tf.int32)], autograph=False)
        self._threads = ThreadPoolExecutor(self._lanes)

    def warm_up(self, turns: list[Turn]) -> None:
        self.train(turns[0])

    def train(self, turn: Turn) -> None:
        for chosen in turn.shuffled:
            share = np.int32(self._lengths[chosen].sum() // self._lanes)
            list(self._threads.map(lambda tokens: self._products(tokens).numpy(), [share] * self._lanes))
