import pytest

from tests.platforms.network import two_machines


@pytest.fixture
def machines(tmp_path):
    yield from two_machines(tmp_path)
