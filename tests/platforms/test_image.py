"""The CPU image, built with buildah on a Debian that debootstrap makes."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.harness import ROOT, free_ports
from tests.platforms.network import require
from tests.test_demo import assert_only_training_gives_the_demos_score

CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
ASK_THE_SERVER = """
import sys, time, urllib.request
body = b'{"inputs": {"question": "Where does the bus stop?", "context": "The bus stops at the old mill."}}'
for _ in range(120):
    try:
        sys.exit(print(urllib.request.urlopen(f"http://127.0.0.1:{sys.argv[1]}/invocations", body).read().decode()))
    except OSError:
        time.sleep(1)
"""


@pytest.mark.slow
def test_the_cpu_image_runs_the_demo_as_a_plain_user_serves_its_model_and_holds_no_key_or_compiler(tmp_path):
    require("buildah", "debootstrap")

    def buildah(*words):
        store = ["--root", tmp_path / "store", "--runroot", tmp_path / "run"]
        done = subprocess.run(
            ["buildah", *store, *words],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"BUILDAH_ISOLATION": "chroot"},
        )
        assert done.returncode == 0, done.stdout[-3000:]
        return done.stdout.strip()

    base = buildah("from", "scratch")
    root = Path(buildah("mount", base))
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True, capture_output=True)
    # This machine may reach its package mirrors through a proxy with its own certificate.
    shutil.copy(CERTIFICATES, root / "etc/mirror.crt")
    variables = {"PIP_CERT": "/etc/mirror.crt", "REQUESTS_CA_BUNDLE": "/etc/mirror.crt", "PATH": "/usr/sbin:/usr/bin"}
    variables |= {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    buildah("config", *(f"--env={name}={value}" for name, value in variables.items()), base)
    buildah("commit", "--rm", base, "base")
    buildah(
        "build",
        "--pull=never",
        "--file",
        ROOT / "docker/Dockerfile",
        "--target=cpu",
        "--build-arg=CPU_BASE=localhost/base",
        "--tag=job",
        ROOT,
    )

    entry_point = json.loads(buildah("inspect", "--type=image", "job"))["OCIv1"]["config"]["Entrypoint"]
    container = buildah("from", "job")
    root = Path(buildah("mount", container))
    try:
        assert (
            not list(root.glob("etc/ssh/*key*"))
            + list(root.glob("root/.ssh/*"))
            + list(root.glob("usr/bin/[gc][c+][c+]"))
        )
        run = ["run", "--user=squad", container, "--", *entry_point]
        assert "with Gloo, MPI" in buildah(*run, "doctor")
        assert_only_training_gives_the_demos_score(buildah(*run, "demo"))

        (model,) = (path.parent for path in root.glob("work/runs/models/*/*/model.safetensors"))
        export = ["export", "--model", f"/{model.relative_to(root)}", "--output_dir", "/opt/ml/model", "--quantize"]
        buildah("run", container, "--", *entry_point, *export)
        (port,) = free_ports(1)
        asking = f"/opt/venv/bin/python -c {shlex.quote(ASK_THE_SERVER)} {port}"
        script = f"SAGEMAKER_BIND_TO_PORT={port} {shlex.join(entry_point)} serve & {asking}; kill $!; wait"
        assert "mill" in json.loads(buildah("run", container, "--", "sh", "-c", script))["answer"]
    finally:
        buildah("rm", "--all")
        buildah("rmi", "--all")
