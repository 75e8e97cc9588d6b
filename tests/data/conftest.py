import os
import shutil
import subprocess
import sys
import time

import boto3
import botocore.exceptions
import pytest

from tests.harness import free_ports, wait_until


@pytest.fixture(scope="session", autouse=True)
def _seaweedfs(request, tmp_path_factory):
    """Starts SeaweedFS on loopback, if it is installed and a chosen test needs it.

    It stalls uploads for its first 15 seconds, so it starts before this folder's other tests, which fill that time.
    """
    weed = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin{os.pathsep}{os.environ['PATH']}")
    if not (weed and any("aws_environment" in item.fixturenames for item in request.session.items)):
        yield None
        return
    folder = tmp_path_factory.mktemp("seaweedfs")
    names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
    command = [weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.raftHashicorp", "-master.electionTimeout=1s"]
    command += ["-master.volumeSizeLimitMB=16", "-volume.max=32", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | keys)
        yield server, folder / "log", keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}"}
        server.kill()
        server.wait()


@pytest.fixture(scope="module")
def aws_environment(_seaweedfs):
    """Points boto3 at SeaweedFS, once that has a bucket named `team`, and returns the variables that do so."""
    if not _seaweedfs:
        pytest.skip("SeaweedFS is not installed: `make setup` installs it where micromamba is")
    server, log, environment = _seaweedfs
    environment = environment | {"AWS_DEFAULT_REGION": "us-east-1", "AWS_MAX_ATTEMPTS": "1"}

    def takes_objects():
        assert server.poll() is None, log.read_text()[-2000:]
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="team")
            return client.put_object(Bucket="team", Key="ready", Body=b"yes")
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            time.sleep(0.2)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        client = boto3.Session().client("s3")
        wait_until(takes_objects)
        yield environment
