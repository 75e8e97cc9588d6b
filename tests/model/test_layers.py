from squad_job import Config
from squad_job.inference.weights import load_weights
from squad_job.model.layers import depths_of
from squad_job.model.source import open_source
from tests import tiny


def test_only_the_head_of_a_deberta_lies_above_its_layers(tmp_path):
    folder = tiny.save_model(tmp_path, "deberta-v2", changes={"conv_kernel_size": 3})
    model = load_weights(open_source(Config(model_name_or_path=folder)), seed=0, stock=False)
    depths = dict(zip((weight.name for weight in model.weights), depths_of(model.weights, model), strict=True))
    assert {name for name, depth in depths.items() if depth == 0} == {"qa_outputs.weight", "qa_outputs.bias"}
    assert depths["deberta.encoder.LayerNorm.weight"] == depths["deberta.embeddings.word_embeddings.weight"] == 3
