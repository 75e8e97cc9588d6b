"""S3 against a real SeaweedFS on loopback, and a local TensorFlow Datasets folder."""

import gzip
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import boto3
import botocore.exceptions
import pytest

from squad_job.config import Config
from squad_job.data.reading.reader import read_examples
from squad_job.data.selection import select_examples
from squad_job.errors import InputError
from tests import tiny
from tests.harness import free_ports, wait_until

EAGER = True


@pytest.fixture(scope="module")
def aws_environment(tmp_path_factory):
    weed = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin{os.pathsep}{os.environ['PATH']}")
    if not weed:
        pytest.skip("SeaweedFS is not installed: `make setup` installs it where micromamba is")
    folder = tmp_path_factory.mktemp("seaweedfs")
    names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "1",
    }
    command = [
        weed,
        "server",
        "-s3",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]
    command += ["-master.volumeSizeLimitMB=16", "-volume.max=32", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)

        def takes_objects():
            assert server.poll() is None, (folder / "log").read_text()[-2000:]
            try:
                if not client().list_buckets()["Buckets"]:
                    client().create_bucket(Bucket="team")
                return client().put_object(Bucket="team", Key="ready", Body=b"yes")
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                time.sleep(0.5)

        try:
            wait_until(takes_objects)
            yield environment
        finally:
            server.kill()
            server.wait()


def client():
    return boto3.Session().client("s3")


def test_a_file_on_s3_reads_like_the_file(aws_environment):
    client().put_object(Bucket="team", Key="a b/dev.json.gz", Body=gzip.compress(tiny.DEV.read_bytes()))
    assert read_examples("s3://team/a b/dev.json.gz") == read_examples(tiny.DEV)
    with pytest.raises(InputError, match=r"Cannot read s3://team/missing\.json: .*NoSuchKey"):
        read_examples("s3://team/missing.json")


def test_a_team_tokenizes_once(aws_environment, new_job):
    client().put_object(Bucket="team", Key="dev.json", Body=tiny.DEV.read_bytes())

    def evaluate():
        flags = {"validation_file": "s3://team/dev.json", "cache_dir": "s3://team/cache"}
        return new_job(**flags).run("evaluate", environment=aws_environment).succeeded()

    first, second = evaluate(), evaluate()
    assert "Tokenizing" in first.stderr
    assert "Tokenizing" not in second.stderr
    assert first.json == second.json

    (entry,) = client().list_objects_v2(Bucket="team", Prefix="cache/")["Contents"]
    whole = client().get_object(Bucket="team", Key=entry["Key"])["Body"].read()
    client().put_object(Bucket="team", Key=entry["Key"], Body=whole[:500] + b"!" + whole[501:])
    third = evaluate()
    assert "is damaged" in third.stderr
    assert third.json == first.json


def test_a_team_runs_a_teacher_once(aws_environment, new_job, tiny_model):
    jobs = [new_job(teacher=tiny_model, cache_dir="s3://team/teaching", total_steps=steps) for steps in (3, 3, 5)]
    first, second, longer = (job.run(environment=aws_environment).succeeded().stderr for job in jobs)
    assert "over 18 windows" in first
    assert "Running the teacher" not in second
    assert "over 12 windows" in longer
    assert jobs[0].series("train_loss") == jobs[1].series("train_loss")


def test_without_list_bucket_a_missing_cache_entry_is_no_error(job):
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
        job.run("evaluate", cache_dir="s3://team/cache", environment=environment).succeeded()
        job.run("evaluate", validation_file="s3://team/q.csv", environment=environment).refused("s3:ListBucket")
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
