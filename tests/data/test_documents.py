"""Which files of a folder are documents."""

import gzip
import tracemalloc
from pathlib import Path

import pytest

from squad_job.config import Config
from squad_job.inference import retrieval


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Members pay.")


def documents_in(folder, **settings):
    return [each.name for each in retrieval.documents_in([folder], Config(**settings)).found]


def test_a_linked_folder_is_read_once_and_a_cycle_is_not_followed(caplog):
    write("docs/own/a.txt", "elsewhere/b.txt", "private.txt")
    links = {"docs/linked": "../elsewhere", "docs/twice": "../elsewhere", "docs/alias": "own", "docs/up": ".."}
    for link, target in (links | {"elsewhere/back": "../docs", "docs/own/self": ".", "docs/loop": "loop"}).items():
        Path(link).symlink_to(target)
    assert documents_in("docs") == ["docs/own/a.txt", "docs/linked/b.txt"]
    assert "docs/up is a link to a folder that contains it" in caplog.text


@pytest.mark.parametrize(
    ("settings", "ours"),
    [
        ({"output_dir": "docs/out"}, ["docs/out/predict_table.csv", "docs/out/calibration.json"]),
        ({"output_dir": "docs"}, ["docs/predict_table.csv", "docs/predict_nbest_predictions.json"]),
        ({"output_dir": "."}, ["docs/earlier/predict_table.csv", "docs/model/squad_job.json", "docs/model/vocab.txt"]),
        ({"fsx_prefix": "docs"}, ["docs/logs/bert-squad/run/metrics.jsonl", "docs/cache/windows.json"]),
    ],
)
def test_the_jobs_own_outputs_are_left_out(settings, ours):
    write("docs/a.txt", "docs/logs/b.txt", *ours)
    assert documents_in("docs", **settings) == ["docs/a.txt", "docs/logs/b.txt"]


def test_the_users_documents_in_the_output_folder_are_read():
    write("docs/reports/a.txt", "docs/reports/predict_table.csv", "docs/teams/fire-squad/b.txt")
    found = documents_in("docs", output_dir="docs/reports", fsx_prefix="docs")
    assert found == ["docs/reports/a.txt", "docs/teams/fire-squad/b.txt"]


def test_a_huge_file_is_skipped_without_being_read(caplog):
    write("docs/a.txt")
    with Path("docs/disk.img").open("wb") as file:
        file.truncate(1_900_000_000)
    Path("docs/zeros.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 200)
    tracemalloc.start()
    try:
        assert documents_in("docs") == ["docs/a.txt"]
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()
    assert all(f"{name}: it is too large" in caplog.text for name in ("disk.img", "zeros.gz"))
