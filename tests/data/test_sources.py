"""S3 against a real SeaweedFS on loopback, and a local TensorFlow Datasets folder."""

import gzip
import logging
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

import boto3
import pytest

from squad_job import Config, Trainer
from squad_job.data.reading.reader import read_examples
from squad_job.data.selection import select_examples
from squad_job.errors import InputError
from tests import tiny

EAGER = True


@pytest.fixture(autouse=True)
def _whole_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("squad_job"), "propagate", True)
    caplog.set_level(logging.INFO, "squad_job")


def trainer(job, **flags):
    settings = job.flags | flags
    return Trainer(Config(model_name_or_path=settings.pop("model"), report_to="none", **settings))


@cache
def client():
    return boto3.Session().client("s3")


def test_a_file_on_s3_reads_like_the_file(aws_environment):
    client().put_object(Bucket="team", Key="a b/dev.json.gz", Body=gzip.compress(tiny.DEV.read_bytes()))
    assert read_examples("s3://team/a b/dev.json.gz") == read_examples(tiny.DEV)
    with pytest.raises(InputError, match=r"Cannot read s3://team/missing\.json: .*NoSuchKey"):
        read_examples("s3://team/missing.json")


def test_a_team_tokenizes_once(aws_environment, new_job, caplog):
    client().put_object(Bucket="team", Key="dev.json", Body=tiny.DEV.read_bytes())

    def evaluate():
        caplog.clear()
        return trainer(new_job(), validation_file="s3://team/dev.json", cache_dir="s3://team/cache").evaluate()

    first = evaluate()
    assert "Tokenizing" in caplog.text
    assert evaluate() == first
    assert "Tokenizing" not in caplog.text

    (entry,) = client().list_objects_v2(Bucket="team", Prefix="cache/")["Contents"]
    whole = client().get_object(Bucket="team", Key=entry["Key"])["Body"].read()
    client().put_object(Bucket="team", Key=entry["Key"], Body=whole[:500] + b"!" + whole[501:])
    assert evaluate() == first
    assert "is damaged" in caplog.text


def test_a_team_runs_a_teacher_once(aws_environment, new_job, tiny_model, caplog):
    def log_of(job):
        caplog.clear()
        trainer(job, teacher=tiny_model, cache_dir="s3://team/teaching", max_eval_samples=1).train()
        return caplog.text

    jobs = [new_job(total_steps=steps) for steps in (3, 3, 5)]
    first, second, longer = map(log_of, jobs)
    assert "over 18 windows" in first
    assert "Running the teacher" not in second
    assert "over 12 windows" in longer
    assert jobs[0].series("train_loss") == jobs[1].series("train_loss")


def test_without_list_bucket_a_missing_cache_entry_is_no_error(job, monkeypatch):
    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.end_headers()
            self.wfile.write(b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")

        def do_PUT(self):
            uploads.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    uploads = []
    with HTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        environment |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        trainer(job, cache_dir="s3://team/cache").evaluate()
        with pytest.raises(InputError, match="s3:ListBucket"):
            trainer(job, validation_file="s3://team/q.csv").evaluate()
        server.shutdown()
    assert len(uploads) == 1


def test_tfds_squad_gives_the_questions_that_it_was_prepared_from(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    files = {"train": tiny.TRAIN, "dev": tiny.DEV}
    with monkeypatch.context() as patch:
        patch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda self, urls: files)
        tfds.builder("squad", data_dir=tmp_path / "tensorflow_datasets").download_and_prepare()

    chosen = select_examples(Config(dataset="tfds:squad", fsx_prefix=tmp_path), training=True)
    assert set(chosen.train) == set(read_examples(tiny.TRAIN))
    assert set(chosen.held_out[""]) == set(read_examples(tiny.DEV))
    with pytest.raises(InputError, match="Cannot load tfds:sqaud"):
        select_examples(Config(dataset="tfds:sqaud", fsx_prefix=tmp_path), training=True)


def test_after_prepare_a_file_on_s3_is_not_needed(aws_environment, job):
    client().put_object(Bucket="team", Key="train.json", Body=tiny.TRAIN.read_bytes())
    job.run("prepare", train_file="s3://team/train.json", environment=aws_environment).succeeded()
    client().delete_object(Bucket="team", Key="train.json")
    assert select_examples(Config(train_file="s3://team/train.json", fsx_prefix=job.prefix), training=True).train
