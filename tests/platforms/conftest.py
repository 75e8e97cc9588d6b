import pytest

from tests.platforms.network import new_machines


@pytest.fixture
def machines(tmp_path):
    yield from new_machines(tmp_path)
