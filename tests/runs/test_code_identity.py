import runpy

import pytest

from squad_job.runs.code_identity import described

LOSS = "def loss(a, b):\n    return 0.7 * a + 0.3 * max(b, 0)\n"


@pytest.fixture
def describe(tmp_path):
    def describe(source):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.py").write_text(source)
        return described(runpy.run_path(str(path))["loss"])

    return describe


def test_a_function_is_the_same_whatever_its_comments_layout_or_python(describe):
    dressed = '\n\ndef loss(a, b):\n    """Mostly a."""\n    return (0.7*a  # more\n        + 0.3 * max(b, 0))\n'
    assert describe(dressed) == describe(LOSS) == "loss (7c4ce4af)"  # Checkpoints hold this.


@pytest.mark.parametrize(
    ("old", "new"), [("0.7", "0.6"), ("+", "-"), ("max", "min"), ("0.7 * a + 0.3", "0.7 * (a + 0.3)")]
)
def test_any_change_to_its_code_makes_it_another(describe, old, new):
    assert describe(LOSS.replace(old, new)) != describe(LOSS)


def test_a_lambda_counts_with_the_numbers_that_it_reads_but_not_with_its_line(describe):
    first = describe("RATE = 1\nloss, other = lambda a: RATE * a, 1\n")
    assert first == describe("RATE = 1\nloss, other = lambda a: RATE * a, 2\n")
    assert first != describe("RATE = 2\nloss, other = lambda a: RATE * a, 1\n")
