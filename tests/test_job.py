import json
import shutil

import pytest

from tests import tiny
from tests.harness import horovodrun, python
from tests.tracking.events import scalars

PROGRAM = """
import json, sys
import numpy as np
from squad_job import load_model, run_squad_and_get_results

folder, prefix = sys.argv[1:]

def run(model):
    results = run_squad_and_get_results(
        model, tokenizer, "probe", prefix, 4, None, 2, None, 1e-3, 1, 4, "squadv2", dummy_eval=True
    )
    return {"results": results, "head": model.qa_outputs.kernel.numpy().tolist()}

from transformers import BertTokenizer
model, _ = load_model(folder)
tokenizer = BertTokenizer(folder + "/vocab.txt")  # a slow one
calls = [run(model), run(model), run(load_model(folder)[0])]
import horovod.tensorflow as hvd
json.dump(calls, open(f"{prefix}/rank{hvd.rank()}.json", "w"))
"""
SPAN_METRICS = ["loss", "acc", "exact", "f1", "precision", "recall"]
TAGS = {"epoch", "learning_rate", "grad_norm", "loss_scale", "windows_per_second", "tokens_per_second"}
TAGS |= {"padding_share", "data_wait_seconds", "final_exact", "final_f1"}
TAGS |= {f"{stage}_{name}" for stage in ("train", "val") for name in SPAN_METRICS}
TAGS |= {f"eval_{part}{name}" for part in ("", "hasans_", "noans_") for name in ("exact", "f1")}


@pytest.fixture
def model(tmp_path):
    """With the data beside it."""
    model = tiny.save_model(tmp_path / "model", "bert", layers=1, positions=384)
    (tmp_path / "squad_data").mkdir()
    shutil.copy(tiny.TRAIN, tmp_path / "squad_data" / "train-v2.0.json")
    ferry = ("The ferry leaves at seven.", ("When does it leave?", "seven"), ("Who owns it?", None))
    tiny.write_squad(tmp_path / "squad_data" / "dev-v2.0.json", ferry)
    return model


def test_the_function_runs_again_in_one_process_under_horovodrun(model, tmp_path, forking):
    (tmp_path / "program.py").write_text(PROGRAM)

    outcome = horovodrun(2, tmp_path / "program.py", model, tmp_path).succeeded()

    calls, on_rank_1 = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    first, second, repeat = calls
    assert calls == on_rank_1
    assert second["head"] != first["head"], "the second call goes on from the first's weights"
    assert repeat == first, "the same weights and settings recall the finished run, weights and all"
    taken, suffixed = sorted((tmp_path / "models" / "bert-squad").iterdir())
    assert taken.name == "probe"
    assert f"so this run is {suffixed.name}" in outcome.stderr
    for call, folder in ((first, taken), (second, suffixed)):
        assert call["results"] == json.loads((folder / "eval_results.json").read_text())
        assert set(scalars(tmp_path / "logs" / "bert-squad" / folder.name)) == TAGS


TEN_CALLS = """
import ctypes, gc, json, sys
import tensorflow as tf
from squad_job import load_model, run_squad_and_get_results

# The process's size swings by tens of megabytes with what malloc keeps in reserve, so this counts what is in use.
class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f in_use g h".split()]
(mallinfo := ctypes.CDLL(None).mallinfo2).restype = Heap

model, tokenizer = load_model(sys.argv[1])
kept = []
for call in range(10):
    run_squad_and_get_results(model, tokenizer, f"r{call}", sys.argv[2], 4, None, 2, None, 1e-3, 1, 4, "squadv2")
    graphs = sum(issubclass(type(each), tf.Graph) for each in gc.get_objects())
    heap, python_objects = mallinfo(), 100 * sys.getallocatedblocks()
    kept.append({"graphs": graphs, "megabytes": (heap.mapped + heap.in_use + python_objects) / 2**20})
print(json.dumps(kept))
"""


@pytest.mark.slow
def test_ten_calls_keep_no_more_memory_than_three(model, tmp_path):
    kept = python("-c", TEN_CALLS, model, tmp_path).json
    assert kept[-1]["graphs"] == kept[2]["graphs"], kept
    assert kept[-1]["megabytes"] - kept[2]["megabytes"] < 35, kept
