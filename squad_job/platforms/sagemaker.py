"""`submit sagemaker`: creates one training job through boto3, and can follow its log."""

import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from squad_job.config.flags import Parser
from squad_job.config.given import is_on
from squad_job.config.groups import ANSWER_TAGS, VALIDATION_TAGS
from squad_job.data.selection import data_files
from squad_job.errors import InputError, JobError, Terminated
from squad_job.platforms.submission import Submission, count, require_match
from squad_job.runtime.plugins import import_extra

log = logging.getLogger(__name__)

_METRICS = (
    "step",
    "epoch",
    "learning_rate",
    "train_loss",
    "train_f1",
    "grad_norm",
    "windows_per_second",
    "tokens_per_second",
    *VALIDATION_TAGS,
    *ANSWER_TAGS,
)
METRIC_DEFINITIONS = [{"Name": tag, "Regex": rf"\b{tag}=([-+.0-9e]+)"} for tag in _METRICS]
_POLL_SECONDS = 20
_S3_URL = (r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.{0,850})?", "an s3://BUCKET/PREFIX URL")
_FORMS = {  # the pattern that a flag's value must match, and how an error describes it
    "job_name": (r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?", "at most 63 letters, digits and inner hyphens"),
    "role": (r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]{1,1900}", "a role's ARN, arn:aws:iam::ACCOUNT:role/NAME"),
    "image": (r"\S{1,255}", "the image's name in ECR"),
    "instance_type": (r"ml\.[\w-]+\.\w+", "ml.FAMILY.SIZE"),
    "s3_output": _S3_URL,
    "s3_data": _S3_URL,
    "fsx_id": (r"fs-[0-9a-f]{8,18}", "fs-ID"),
    "fsx_path": (r"/[^/\n].{0,4094}", "/MOUNT_NAME/FOLDER"),
    "subnets": (r"subnet-[0-9a-z]{1,25}", "subnet-ID"),
    "security_groups": (r"sg-[0-9a-z]{1,29}", "sg-ID"),
}


def add_flags(parser: Parser) -> None:
    add = parser.add
    add("--role", metavar="ARN", help="The job's IAM role.")
    add("--region", help="(default: your AWS configuration's)")
    add("--instance_type", default="ml.p4d.24xlarge", metavar="TYPE", help="(default: %(default)s)")
    add(
        "--volume_gb",
        type=count,
        default=100,
        metavar="N",
        help="Each host's disk, unless its type has NVMe disks of its own. (default: %(default)s)",
    )
    add("--s3_output", metavar="URL", help="For the model, checkpoints and events.")
    add("--s3_data", metavar="URL", help="An S3 prefix to be the job's --fsx_prefix.")
    add("--fsx_id", metavar="ID", help="Or an FSx for Lustre file system,")
    add("--fsx_path", metavar="PATH", help="and a folder on it, starting with its mount name.")
    parser.add_switch("fsx_writable", "Mount it for writing, so that the job can fill its cache.")
    add("--subnets", nargs="+", default=[], metavar="ID", help="Of the VPC. FSx needs one.")
    add("--security_groups", nargs="+", default=[], metavar="ID", help="They must allow all traffic among members.")
    parser.add_switch("spot", "Use spot instances. An interrupted job resumes.")
    add("--max_hours", type=count, default=24, metavar="N", help="Of training; spot waits as long again. (default: 24)")
    parser.add_switch("wait", "Follow the job, and exit with its result.")


def submit(job: Submission, flags: dict[str, Any]) -> Any:
    request = make_request(job, flags)
    if job.dry_run:
        return request
    boto3 = import_extra("boto3", "sagemaker", "Submitting to SageMaker")
    name = request["TrainingJobName"]
    with _aws_errors(InputError, f"SageMaker did not take the job {name}"):
        session = boto3.Session(region_name=flags["region"])
        client = session.client("sagemaker")
        _require_not_running(client, request["CheckpointConfig"]["S3Uri"])
        arn = client.create_training_job(**request)["TrainingJobArn"]
    submitted = {"job_name": name, "arn": arn}
    if not is_on(flags, "wait"):
        return submitted
    log.info("Submitted %s. Ctrl-C stops following it, and leaves it running", name)
    with _aws_errors(JobError, f"Lost sight of {name}, which may still be running"):
        return submitted | _follow(client, session.client("logs"), name)


def _require_not_running(client: Any, checkpoints: str) -> None:
    """Refuses a run that another job is training. Both would write the same checkpoints, as S3 gets no lock."""
    try:
        for status in ("InProgress", "Stopping"):
            pages = client.get_paginator("list_training_jobs").paginate(StatusEquals=status)
            for name in pages.search("TrainingJobSummaries[].TrainingJobName"):
                other = client.describe_training_job(TrainingJobName=name)
                if (other.get("CheckpointConfig") or {}).get("S3Uri") == checkpoints:
                    raise InputError(
                        f"The job {name} is still training this run, with its checkpoints in {checkpoints}. Wait for "
                        "it, stop it, or choose another --run_name."
                    )
    except client.exceptions.ClientError as error:  # A user may be allowed to create jobs, but not to list them.
        log.warning("Cannot tell whether another job is training this run: %s", error)


def make_request(job: Submission, flags: dict[str, Any]) -> dict[str, Any]:
    """Builds and checks the request. botocore checks no length or pattern, and SageMaker does only after the upload."""
    output = _checked("s3_output", flags["s3_output"]).rstrip("/")
    name = job.job_name or f"{job.label(47)}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}"
    if flags["max_hours"] > 28 * 24:
        raise InputError(
            "--max_hours is past SageMaker's limit of 672. Submit the job again when it stops: it resumes."
        )
    _require_persistent_folders(job, flags)
    seconds, spot = 3600 * flags["max_hours"], is_on(flags, "spot")
    request: dict[str, Any] = {
        "TrainingJobName": _checked("job_name", name),
        "RoleArn": _checked("role", flags["role"]),
        "AlgorithmSpecification": {
            "TrainingImage": _checked("image", job.image),
            "TrainingInputMode": "File",
            "MetricDefinitions": METRIC_DEFINITIONS,
            "EnableSageMakerMetricsTimeSeries": True,
        },
        # As SageMaker's SDK encodes them. It keeps lists and line breaks, and text that looks like a number.
        "HyperParameters": _check_limits({name: json.dumps(value) for name, value in job.settings.items()}, 2500, "--"),
        "Environment": _check_limits(job.environment, 512, "--env "),
        "ResourceConfig": {
            "InstanceType": _checked("instance_type", flags["instance_type"]),
            "InstanceCount": job.nodes,
            "VolumeSizeInGB": flags["volume_gb"],
        },
        "OutputDataConfig": {"S3OutputPath": output},
        # By the run and not the job, so that submitting the same command again resumes. S3 matches a prefix letter by
        # letter, so without the slash, the run `a` would also get the objects of `ab`.
        "CheckpointConfig": {"S3Uri": f"{output}/checkpoints/{job.label(63)}/", "LocalPath": "/opt/ml/checkpoints"},
        "TensorBoardOutputConfig": {"S3OutputPath": f"{output}/logs", "LocalPath": "/opt/ml/output/tensorboard"},
        "EnableManagedSpotTraining": spot,
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds} | ({"MaxWaitTimeInSeconds": 2 * seconds} if spot else {}),
    }
    if flags["subnets"] or flags["security_groups"] or flags["fsx_id"]:
        request["VpcConfig"] = _vpc(flags["subnets"], flags["security_groups"])
    if source := _data_source(job, flags):
        request["InputDataConfig"] = [{"ChannelName": "training", "InputMode": "File", "DataSource": source}]
    return request


def _checked(flag: str, value: str | None) -> str:
    pattern, expected = _FORMS[flag]
    return require_match(pattern, value, flag, expected)


def _require_persistent_folders(job: Submission, flags: dict[str, Any]) -> None:
    for flag in ("fsx_prefix", "output_dir", "checkpoint_dir", "logging_dir"):
        place = getattr(job.config, flag)
        in_channel = place and not place.startswith(("/", "~", ".."))
        channel_persists = flag == "fsx_prefix" or (flags["fsx_id"] and is_on(flags, "fsx_writable"))
        if place and not (place.startswith("/opt/ml/") or (in_channel and channel_persists)):
            raise InputError(
                f"--{flag} {place} would be on the instance's own disk, and vanish with it. Drop it: the job uses the "
                "folders that SageMaker provides and collects."
            )


def _check_limits(values: dict[str, str], length: int, flag: str) -> dict[str, str]:
    if len(values) > 100:
        raise InputError(f"SageMaker takes at most 100 {flag}NAME values. Drop some.")
    for name, value in values.items():
        if len(value) > length:
            raise InputError(f"{flag}{name} has {len(value)} characters, and SageMaker takes {length}. Shorten it.")
    return values


def _vpc(subnets: list[str], groups: list[str]) -> dict[str, Any]:
    if not (0 < len(subnets) <= 16 and 0 < len(groups) <= 5):
        raise InputError("A VPC, which FSx needs, takes 1 to 16 --subnets and 1 to 5 --security_groups. Give both.")
    return {
        "Subnets": [_checked("subnets", each) for each in subnets],
        "SecurityGroupIds": [_checked("security_groups", each) for each in groups],
    }


def _data_source(job: Submission, flags: dict[str, Any]) -> dict[str, Any] | None:
    """Describes the job's input channel. It needs none if it downloads all of its data."""
    if flags["fsx_id"] or flags["fsx_path"]:
        if flags["s3_data"]:
            raise InputError("--s3_data and --fsx_id both give the job's data. Choose one.")
        file_system = {
            "FileSystemId": _checked("fsx_id", flags["fsx_id"]),
            "FileSystemType": "FSxLustre",
            "FileSystemAccessMode": "rw" if is_on(flags, "fsx_writable") else "ro",
            "DirectoryPath": _checked("fsx_path", flags["fsx_path"]),
        }
        return {"FileSystemDataSource": file_system}
    if flags["s3_data"]:
        url = _checked("s3_data", flags["s3_data"])
        if url.rpartition("/")[2] not in data_files(job.config):  # or it names one object
            url = url.rstrip("/") + "/"
        return {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": url, "S3DataDistributionType": "FullyReplicated"}}
    for name in (*job.config.train_file, *job.config.validation_file):
        if not re.match(r"([\w.-]+=)?s3://", name):
            raise InputError(f"The job cannot see {name}. Put it under --s3_data or on FSx, or give an s3:// URL.")
    return None


def _follow(client: Any, logs: Any, name: str) -> dict[str, Any]:
    stage, tokens = None, dict[str, str]()
    while True:
        job = client.describe_training_job(TrainingJobName=name)
        if stage != (stage := job.get("SecondaryStatus")):
            log.info("%s: %s", name, stage)
        with suppress(logs.exceptions.ClientError):  # There is no log at first, and the user may not be allowed it.
            for line in _new_lines(logs, name, tokens):
                log.info("%s", line)
        status = job["TrainingJobStatus"]
        if status == "Completed":
            metrics = {metric["MetricName"]: metric["Value"] for metric in job.get("FinalMetricDataList", [])}
            model = job.get("ModelArtifacts", {}).get("S3ModelArtifacts")
            return {"status": status, "model": model, "metrics": metrics}
        if status == "Stopped":
            raise Terminated(f"{name} was stopped ({stage}). Submit the same command again to resume.")
        if status == "Failed":
            reason = job.get("FailureReason", "no reason is given")
            raise (InputError if re.search(r"exit code: 2\b", reason) else JobError)(f"{name} failed: {reason}")
        time.sleep(_POLL_SECONDS)


def _new_lines(logs: Any, name: str, tokens: dict[str, str]) -> Iterator[str]:
    """Yields the new log lines of the first host, which runs rank 0. Each restart has a stream of its own."""
    group = {"logGroupName": "/aws/sagemaker/TrainingJobs"}
    for stream in logs.describe_log_streams(**group, logStreamNamePrefix=f"{name}/algo-1-")["logStreams"]:
        stream_name = stream["logStreamName"]
        while True:
            place = {"nextToken": tokens[stream_name]} if stream_name in tokens else {}
            page = logs.get_log_events(**group, logStreamName=stream_name, startFromHead=True, **place)
            tokens[stream_name] = page["nextForwardToken"]
            yield from (event["message"] for event in page["events"])
            if tokens[stream_name] == place.get("nextToken"):  # An empty page is not yet the end.
                break


@contextmanager
def _aws_errors(kind: type[JobError], context: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise kind(f"{context}: {error} Check your AWS credentials, their permissions and --region.") from None
