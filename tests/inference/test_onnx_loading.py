import numpy as np
import onnx
import pytest

from squad_job import InputError
from squad_job.inference.onnx.running import OUTPUTS, open_session


def model_with(weights):
    make, tensor = onnx.helper, onnx.numpy_helper.from_array(np.ones((1, 2), np.float32), weights)
    nodes = [make.make_node("Identity", [weights], [name]) for name in OUTPUTS]
    outputs = [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 2]) for name in OUTPUTS]
    graph = make.make_graph(nodes, "graph", [], outputs, [tensor])
    return make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8)


def test_external_data_is_refused_even_if_the_length_of_its_key_is_padded(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(model_with("weights"), path, save_as_external_data=True, location="data1", size_threshold=0)
    path.write_bytes(path.read_bytes().replace(b"\x08location\x12\x05data1", b"\x88\x00location\x12\x04data"))
    entry = onnx.load(path, load_external_data=False).graph.initializer[0].external_data[0]
    assert (entry.key, entry.value) == ("location", "data")
    with pytest.raises(InputError, match="external data"):
        open_session(path, 1)


@pytest.mark.parametrize("name", ["allocation", "location_embeddings", "encoder/location"])
def test_a_weights_name_is_not_taken_for_external_data(tmp_path, name):
    onnx.save(model_with(name), path := tmp_path / "model.onnx")
    open_session(path, 1)


@pytest.mark.parametrize("content", [None, b"", b"not a model"])
def test_a_missing_or_damaged_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"Cannot load .*model\.onnx"):
        open_session(tmp_path / "model.onnx", 1)
