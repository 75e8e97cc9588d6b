import pytest

from tests.elastic.fleet import Fleet

FLAGS = {"total_steps": 12, "global_batch_size": 12, "checkpoint_frequency": 0, "max_eval_samples": 16}


@pytest.fixture
def twins(new_job):
    """A run that nothing has disturbed, and a fleet for the same run."""

    def make(hosts, **flags):
        calm, job = (new_job(**FLAGS | flags) for _ in range(2))
        calm.run().succeeded()
        return calm, Fleet(job, hosts)

    return make
