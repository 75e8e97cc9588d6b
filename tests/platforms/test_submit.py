import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import boto3
import jsonschema
import pytest
import yaml
from botocore.stub import Stubber
from moto.sagemaker.models import sagemaker_backends
from moto.server import ThreadedMotoServer

from squad_job import cli
from squad_job.config.flags import Parser
from squad_job.config.given import make_config
from squad_job.errors import InputError, JobError
from squad_job.platforms import sagemaker
from squad_job.platforms.sagemaker_host import hyperparameter_args
from tests.harness import ROOT, python
from tests.platforms.test_sagemaker_host import AWKWARD

ROLE = "arn:aws:iam::123456789012:role/train"
FSX = [
    "--fsx_id",
    "fs-0123456789abcdef0",
    "--fsx_path",
    "/mount/squad",
    "--subnets",
    "subnet-1",
    "--security_groups",
    "sg-1",
]
PLATFORMS = {
    "sagemaker": ["--image", "image", "--role", ROLE, "--s3_output", "s3://bucket/out", *FSX],
    "kubernetes": ["--image", "image", "--volume_claim", "data"],
    "slurm": [],
}
JOB = [
    f"--run_name={AWKWARD}",
    "--train_file",
    "a b.json",
    "$(x)\r.csv",
    "--learning_rate",
    "1e-4",
    "--fp16",
    "--save_steps=None",
]


def dry_run(platform, *words):
    return cli.dispatch(["submit", platform, "--dry_run", *PLATFORMS[platform], *words])


def assert_same_job(words):
    parser = Parser("")
    parser.add_settings()
    assert make_config(parser.parse([*words, "--disable_tqdm"])) == make_config(parser.parse([*JOB, "--disable_tqdm"]))


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--restart"], "--restart would discard"),
        (["--learning_rat", "1"], "Did you mean --learning_rate"),
        (["--total_steps", "5", "--warmup_steps", "9"], "only 5 steps"),
        (["--nodes", "0"], "--nodes"),
        (["--env", "HF_TOKEN=x"], "looks like a secret"),
        (["--job_name", "a\n#SBATCH b"], "--job_name"),
    ],
)
def test_a_bad_job_is_refused_before_anything_is_sent(platform, words, phrase):
    with pytest.raises(InputError, match=phrase):
        dry_run(platform, *words)


@pytest.mark.parametrize(
    ("platform", "words", "phrase"),
    [
        ("sagemaker", ["--job_name", "x" * 64], "at most 63"),
        ("sagemaker", ["--train_file", "x" * 2500], "takes 2500"),
        ("sagemaker", ["--output_dir", "out"], "vanish"),
        ("sagemaker", ["--role", "train"], "ARN"),
        ("sagemaker", ["--fsx_path", "squad"], "MOUNT_NAME"),
        ("sagemaker", ["--s3_data", "s3://bucket/data"], "Choose one"),
        ("sagemaker", ["--security_groups", *["sg-2"] * 6], "1 to 5"),
        ("kubernetes", ["--job_name", "x" * 55], "at most 54"),
        ("kubernetes", ["--checkpoint_dir", "/tmp/x"], "not on the volume"),
        ("kubernetes", ["--logging_dir", "/tmp/x"], "not on the volume"),
        ("kubernetes", ["--min_nodes", "1", "--folds", "2", "--train_file", "a.csv"], "fixed number of ranks"),
        ("slurm", ["--folds", "2"], "needs a --train_file"),
        ("slurm", ["--gpus_per_node", "2", "--ranks_per_node", "3"], "one rank for each GPU"),
        ("slurm", ["--time", "2"], "requeue for ever"),
    ],
)
def test_the_platforms_limits_are_checked(platform, words, phrase):
    with pytest.raises(InputError, match=phrase):
        dry_run(platform, *words)


@pytest.fixture(scope="module")
def aws():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_DEFAULT_REGION": "us-east-1"}
    with mock.patch.dict(os.environ, variables, AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}"):
        yield boto3.Session()
    server.stop()


def test_a_run_that_a_job_is_still_training_is_not_submitted_again(aws):
    def submit(name, run):
        return cli.dispatch(["submit", "sagemaker", *PLATFORMS["sagemaker"], "--job_name", name, "--run_name", run])

    submit("first", "twin")
    first = sagemaker_backends["123456789012"]["us-east-1"].training_jobs["first"]
    first.training_job_status = "InProgress"  # moto's jobs complete at once.
    with pytest.raises(InputError, match="The job first is still training this run"):
        submit("second", "twin")
    assert submit("other", "twin2")["job_name"] == "other"
    first.training_job_status = "Stopped"
    assert submit("second", "twin")["job_name"] == "second"


def test_boto3_submits_the_job_and_follows_its_log(aws):
    logs, place = aws.client("logs"), {"logGroupName": "/aws/sagemaker/TrainingJobs", "logStreamName": "one/algo-1-7"}
    logs.create_log_group(logGroupName=place["logGroupName"])
    logs.create_log_stream(**place)
    logs.put_log_events(**place, logEvents=[{"timestamp": int(time.time() * 1000), "message": "step=10"}])
    words = [
        "submit",
        "sagemaker",
        *PLATFORMS["sagemaker"],
        *JOB,
        "--job_name",
        "one",
        "--nodes",
        2,
        "--spot",
        "--wait",
    ]
    outcome = python("-m", "squad_job", *words, "--env", "NCCL_DEBUG=INFO")
    assert outcome.json["status"] == "Completed"
    assert outcome.stderr.count("step=10") == 1

    job = aws.client("sagemaker").describe_training_job(TrainingJobName="one")
    assert_same_job(hyperparameter_args(job["HyperParameters"]))
    assert job["InputDataConfig"][0]["DataSource"]["FileSystemDataSource"]["FileSystemType"] == "FSxLustre"
    assert job["ResourceConfig"]["InstanceCount"] == 2
    assert job["EnableManagedSpotTraining"]
    assert job["StoppingCondition"]["MaxWaitTimeInSeconds"] >= job["StoppingCondition"]["MaxRuntimeInSeconds"]


@pytest.mark.parametrize(
    ("status", "reason", "code"), [("Failed", "Boom", 1), ("Failed", "Bad, exit code: 2", 2), ("Stopped", "", 143)]
)
def test_waiting_ends_with_the_jobs_result(aws, monkeypatch, status, reason, code):
    client = aws.client("sagemaker")
    client.create_training_job(**dry_run("sagemaker", "--job_name", "two"))
    described = client.describe_training_job(TrainingJobName="two")
    monkeypatch.setattr(sagemaker, "_POLL_SECONDS", 0)
    with Stubber(client) as stubber:  # moto's jobs can only succeed.
        for change in ({"TrainingJobStatus": "InProgress"}, {"TrainingJobStatus": status, "FailureReason": reason}):
            stubber.add_response("describe_training_job", described | change)
        with pytest.raises(JobError, match=reason or "stopped") as caught:
            sagemaker._follow(client, aws.client("logs"), "two")
    assert caught.value.exit_code == code


def test_the_request_keeps_to_the_lengths_and_patterns_of_botocores_model(aws):
    def check(value, shape):
        limits = shape.metadata
        if isinstance(value, str | list | dict) and shape.type_name != "structure":
            assert limits.get("min", 0) <= len(value) <= limits.get("max", len(value)), shape
        if isinstance(value, str):
            assert re.fullmatch(limits.get("pattern", "(?s).*"), value), shape
            assert value in limits.get("enum", [value])
        for key, item in (
            enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
        ):
            check(
                item,
                shape.members[key] if shape.type_name == "structure" else getattr(shape, "member", None) or shape.value,
            )

    first, again = (dry_run("sagemaker", *JOB, "--spot") for _ in range(2))
    check(first, aws.client("sagemaker").meta.service_model.operation_model("CreateTrainingJob").input_shape)
    assert first["CheckpointConfig"] == again["CheckpointConfig"] != dry_run("sagemaker")["CheckpointConfig"]


@pytest.mark.parametrize(
    ("given", "sent"),
    [("s3://bucket/a", "s3://bucket/a/"), ("s3://bucket/a/", "s3://bucket/a/"), ("s3://bucket/q.csv",) * 2],
)
def test_a_prefix_takes_no_objects_of_a_longer_name(given, sent):
    words = [*PLATFORMS["sagemaker"][:6], "--s3_data", given, "--train_file", "q.csv", "--run_name", "a"]
    request = cli.dispatch(["submit", "sagemaker", "--dry_run", *words])
    assert request["CheckpointConfig"]["S3Uri"] == "s3://bucket/out/checkpoints/a/"
    assert request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] == sent


def test_an_empty_page_does_not_end_the_log(aws):
    logs = aws.client("logs")
    with Stubber(logs) as pages:
        pages.add_response("describe_log_streams", {"logStreams": [{"logStreamName": "one/algo-1-7"}]})
        for token, messages in (("a", ["first"]), ("b", []), ("c", ["last"]), ("c", [])):
            events = [{"message": message} for message in messages]
            pages.add_response("get_log_events", {"events": events, "nextForwardToken": token})
        assert list(sagemaker._new_lines(logs, "one", {})) == ["first", "last"]


def test_a_pyxis_container_is_writable_and_has_the_users_model_cache(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    dry_run("slurm", "--image", "image")
    script = capsys.readouterr().out
    assert "--container-writable" in script
    assert f"{tmp_path}/hub:{tmp_path}/hub" in re.search(r"--container-mounts=(\S+)", script)[1].split(",")
    assert script.index(f"mkdir -p {tmp_path}/hub") < script.index("(srun")
    assert f"export HF_HOME={tmp_path}/hub" in script


def test_the_manifest_carries_the_job_whole(capsys):
    dry_run("kubernetes", *JOB, "--nodes", "3", "--gpus_per_node", "4")
    replicas = yaml.safe_load(capsys.readouterr().out)["spec"]["mpiReplicaSpecs"]
    launcher, worker = (replicas[role]["template"]["spec"]["containers"][0] for role in ("Launcher", "Worker"))
    # Kubernetes's rule: $$ is $, and $(NAME) is a variable.
    expanded = [re.sub(r"\$(\$|\(\w+\))", lambda m: "$" if m[1] == "$" else "?", word) for word in launcher["args"]]
    assert_same_job(expanded[1:])
    assert (replicas["Worker"]["replicas"], worker["resources"]["limits"]) == (3, {"nvidia.com/gpu": 4})


def test_an_elastic_manifest_gives_horovodrun_its_flags_and_the_workers_the_secrets(capsys, monkeypatch):
    from horovod.runner.launch import parse_args

    more = ["--nodes", "3", "--min_nodes", "2", "--gpus_per_node", "4", "--secret", "hub"]
    dry_run("kubernetes", *more, "--batch_size", "5", "--gradient_accumulation_steps", "2")
    replicas = yaml.safe_load(capsys.readouterr().out)["spec"]["mpiReplicaSpecs"]
    launcher, worker = (replicas[role]["template"]["spec"]["containers"][0] for role in ("Launcher", "Worker"))
    divide = launcher["args"].index("--")
    monkeypatch.setattr(sys, "argv", ["horovodrun", *launcher["args"][1:divide], "python"])
    flags = parse_args()
    assert (flags.num_proc, flags.min_num_proc, flags.max_num_proc, flags.slots) == (8, 8, 12, 4)
    parser = Parser("")
    parser.add_settings()
    config = make_config(parser.parse(launcher["args"][divide + 2 :]))
    assert (config.global_batch_size, config.per_gpu_batch_size) == (120, 5)
    assert ("envFrom" in launcher, worker["envFrom"]) == (False, [{"secretRef": {"name": "hub"}}])
    with pytest.raises(InputError, match="--min_nodes is 4, above --nodes 3"):
        dry_run("kubernetes", "--nodes", "3", "--min_nodes", "4")


def test_kubernetes_forwards_the_variables_that_the_user_names(capsys):
    dry_run("kubernetes", "--env", "A=1", "FORWARD=FROM_A_SECRET")
    launcher = yaml.safe_load(capsys.readouterr().out)["spec"]["mpiReplicaSpecs"]["Launcher"]
    variables = {each["name"]: each["value"] for each in launcher["template"]["spec"]["containers"][0]["env"]}
    assert {"A", "FROM_A_SECRET"} <= set(variables["FORWARD"].split())


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["--min_nodes", "1", "--secret", "hub"],
        [*JOB, "--non_root", "--secret", "hub", "--namespace", "ml", "--env", "A=1", "--gpus_per_node", "0"],
    ],
)
def test_the_manifest_meets_the_operators_schema(capsys, words):
    if not (path := os.environ.get("SQUAD_JOB_TEST_MPIJOB_CRD")):
        pytest.skip("set SQUAD_JOB_TEST_MPIJOB_CRD to the MPI Operator's manifests/base/kubeflow.org_mpijobs.yaml")

    def closed(schema):  # The API server refuses unknown fields, which JSON Schema allows by default.
        for child in (*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")):
            if isinstance(child, dict):
                closed(child)
        schema.setdefault("additionalProperties", "properties" not in schema)
        return schema

    (version,) = (
        each for each in yaml.safe_load(Path(path).read_text())["spec"]["versions"] if each["name"] == "v2beta1"
    )
    schema = closed(version["schema"]["openAPIV3Schema"])
    dry_run("kubernetes", *words)
    manifest = yaml.safe_load(capsys.readouterr().out)
    jsonschema.validate(manifest, schema)
    manifest["spec"]["runPolicy"]["backofLimit"] = 1
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, schema)


def test_bash_reads_each_value_in_the_slurm_script_whole(capsys, tmp_path, monkeypatch):
    (folder := tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(folder)
    dry_run("slurm", *JOB, "--env", f"NOTE={AWKWARD}")
    script = capsys.readouterr().out
    assert "\r" not in script
    (tmp_path / "srun").write_text(
        f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([os.getcwd(), os.environ['NOTE'], *sys.argv]))"
    )
    (tmp_path / "srun").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    cwd, note, *words = json.loads(subprocess.check_output(["bash", "-c", script], env=environment, cwd="/"))
    assert (cwd, note) == (str(folder), AWKWARD)
    assert_same_job(words[words.index("squad_job") + 1 :])


@pytest.mark.parametrize(
    ("srun", "code", "requeued"),
    [
        ("echo {}", 0, False),
        ("echo 'srun: error: task 0 launch failed' >&2; echo Welcome", 1, False),
        ("exit 2", 2, False),
        ("notice; exit 143", 143, True),
        ("notice", 1, True),
        ("notice; echo {}", 0, False),
    ],
)
def test_the_slurm_script_exits_0_only_for_a_finished_run(capsys, tmp_path, monkeypatch, srun, code, requeued):
    monkeypatch.chdir(tmp_path)
    dry_run("slurm", *JOB)
    programs = {"srun": srun, "scancel": "touch told", "squeue": "echo RUNNING", "scontrol": "touch $1"}
    programs["notice"] = "kill $BATCH; until [ -e told ]; do sleep 0.02; done"
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = f"export BATCH=$$\n{capsys.readouterr().out}"
    done = subprocess.run(["bash", "-c", script], env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, timeout=60)
    assert (done.returncode, (tmp_path / "requeue").exists()) == (code, requeued)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("recipe", sorted((ROOT / "launch/recipes").iterdir()), ids=lambda path: path.stem)
def test_the_examples_work_with_each_recipe(platform, recipe, tmp_path, capsys):
    (program := tmp_path / "python").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")  # It prints its arguments.
    program.chmod(0o755)
    variables = {"IMAGE": "image", "ROLE": ROLE, "S3_OUTPUT": "s3://bucket", "FSX_ID": FSX[1], "FSX_MOUNT_NAME": "m"}
    variables |= {"SUBNET": "subnet-1", "SECURITY_GROUP": "sg-1", "CLAIM": "data", "PYTHON": str(program)}
    command = [ROOT / "launch" / f"{platform}.sh", "--dry_run", "--config", recipe]
    words = subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()
    assert words[:2] == ["-m", "squad_job"]
    request = cli.dispatch(words[2:])
    assert yaml.safe_load(recipe.read_text())["model"] in capsys.readouterr().out + json.dumps(request)
