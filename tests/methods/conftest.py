import pytest

from tests import tiny


@pytest.fixture(scope="session")
def others(tmp_path_factory):
    """Two more models that share the tiny one's tokenizer."""
    folder = tmp_path_factory.mktemp("others")
    return [tiny.save_model(folder / kind, kind, layers=1, seed=n) for n, kind in enumerate(["bert", "distilbert"], 1)]
