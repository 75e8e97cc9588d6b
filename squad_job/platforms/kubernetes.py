"""`submit kubernetes`: makes an MPIJob for Kubeflow's MPI Operator."""

import sys
from functools import partial
from typing import Any

import yaml

from squad_job.config.checks import require_fit_for_elastic
from squad_job.config.flags import Parser
from squad_job.config.given import is_on
from squad_job.data.order import BatchSplit
from squad_job.errors import InputError
from squad_job.platforms import pods
from squad_job.platforms.submission import Submission, count, count_from_0, flags_from, pipe_to, require_match

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = rf"{_LABEL}(\.{_LABEL})*"
_NAME_RULE = "a Kubernetes name: lower-case letters, digits and hyphens"
_require_size = partial(require_match, r"[1-9][0-9]*(\.[0-9]+)?([KMGT]i|[kMGT])?", expected="a size such as 16Gi")
_USER, _HOME = 1000, "/home/squad"  # as in the image


def add_flags(parser: Parser) -> None:
    add = parser.add
    add("--gpus_per_node", type=count_from_0, default=8, metavar="N", help="0 is one CPU rank. (default: %(default)s)")
    add("--min_nodes", type=count, metavar="N", help="Makes the job elastic: it trains on N to --nodes workers.")
    add("--volume_claim", metavar="NAME", help="A claim that all the pods can write to. It is mounted as /fsx.")
    add("--cpus", type=count, metavar="N", help="That each worker asks for. (default: 2 a rank)")
    add("--memory", metavar="SIZE", help="That each worker asks for. (default: 8Gi a rank)")
    add("--namespace", metavar="NAME", help="(default: kubectl's)")
    add("--shared_memory", default="16Gi", metavar="SIZE", help="For NCCL. (default: %(default)s)")
    add("--restarts", type=count_from_0, default=6, metavar="N", help="Each resumes the run. (default: %(default)s)")
    add("--secret", metavar="NAME", help="A Secret whose keys become variables, such as HF_TOKEN.")
    parser.add_switch("non_root", f"Run as the image's user {_USER}.")


def submit(job: Submission, flags: dict[str, Any]) -> Any:
    manifest = make_manifest(job, flags)
    text = yaml.safe_dump(manifest, sort_keys=False, width=1 << 20)
    if job.dry_run:
        sys.stdout.write(text)
        return None
    reply = pipe_to(["kubectl", "create", "--filename", "-"], text)
    return {"job_name": manifest["metadata"]["name"], "kubectl": reply}


def make_manifest(job: Submission, flags: dict[str, Any]) -> dict[str, Any]:
    longest = 63 - len(f"-worker-{job.nodes - 1}")  # A worker's host name must fit in a DNS label.
    expected = f"at most {longest} lower-case letters, digits and hyphens, starting with a letter"
    pattern = rf"[a-z]([a-z0-9-]{{0,{longest - 2}}}[a-z0-9])?"
    metadata = {"name": require_match(pattern, job.job_name or job.label(longest), "job_name", expected)}
    if flags["namespace"]:
        metadata["namespace"] = require_match(_LABEL, flags["namespace"], "namespace", _NAME_RULE)
    for flag in ("fsx_prefix", "output_dir", "checkpoint_dir", "logging_dir"):
        place = getattr(job.config, flag) or ""
        if place.startswith(("/", "~", "..")) and not f"{place}/".startswith("/fsx/"):
            raise InputError(
                f"--{flag} {place} is not on the volume, so it would vanish with its pod. Put it under /fsx."
            )
    is_elastic = flags["min_nodes"] is not None
    launcher = {"name": "launcher", "args": list(map(_literal, _launcher_args(job, flags)))}
    launcher |= {} if is_elastic else _variables(job, flags, HOSTFILE="/etc/mpi/hostfile")
    worker = _worker(flags) | (_variables(job, flags) if is_elastic else {})
    return {
        "apiVersion": "kubeflow.org/v2beta1",
        "kind": "MPIJob",
        "metadata": metadata,
        "spec": {
            "slotsPerWorker": flags["gpus_per_node"] or 1,
            "launcherCreationPolicy": "AtStartup" if is_elastic else "WaitForWorkersReady",
            "sshAuthMountPath": f"{_HOME if is_on(flags, 'non_root') else '/root'}/.ssh",
            "runPolicy": {"cleanPodPolicy": "Running", "backoffLimit": flags["restarts"]},
            "mpiReplicaSpecs": {
                "Launcher": _replicas(1, job, flags, launcher),
                "Worker": _replicas(job.nodes, job, flags, worker),
            },
        },
    }


def _launcher_args(job: Submission, flags: dict[str, Any]) -> list[str]:
    settings, fewest, slots = {"disable_tqdm": True} | job.settings, flags["min_nodes"], flags["gpus_per_node"] or 1
    if fewest is None:
        return ["train", *flags_from(settings)]
    require_fit_for_elastic(job.config)
    if fewest > job.nodes:
        raise InputError(f"--min_nodes is {fewest}, above --nodes {job.nodes}, which is the most. Raise --nodes.")
    # Otherwise it would follow from however many workers happen to be there at the start.
    settings["global_batch_size"] = BatchSplit.of(job.config, job.nodes * slots).global_batch
    settings.pop("gradient_accumulation_steps", None)
    return [
        *("elastic", "--min-np", str(fewest * slots), "--max-np", str(job.nodes * slots)),
        *("--host-discovery-script", "/etc/mpi/discover_hosts.sh", "--slots-per-host", str(slots)),
        *("--network-interface", "eth0"),  # Or horovodrun would wait for a second host, to try the interfaces out.
        # A failed worker's name must be retried, as its replacement has it too. Retrying too soon stalls the others.
        *("--blacklist-cooldown-range", "60", "600"),
        *("--", "train", *flags_from(settings)),
    ]


def _variables(job: Submission, flags: dict[str, Any], **more: str) -> dict[str, Any]:
    """Returns the `env` of the container that forwards variables to the ranks, as ssh starts those with none."""
    forwarded = [*job.environment, *job.environment.get("FORWARD", "").split()]  # which may name a Secret's keys
    variables = job.environment | more | {"FORWARD": " ".join(forwarded)}
    container: dict[str, Any] = {"env": [{"name": name, "value": _literal(value)} for name, value in variables.items()]}
    if flags["secret"]:
        container["envFrom"] = [{"secretRef": {"name": require_match(_NAME, flags["secret"], "secret", _NAME_RULE)}}]
    return container


def _worker(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the worker container. A pod that requests no CPUs or memory is evicted first, which fails the job."""
    ranks = flags["gpus_per_node"] or 1
    memory = _require_size(flags["memory"] or f"{8 * ranks}Gi", "memory")
    resources = {"requests": {"cpu": flags["cpus"] or 2 * ranks, "memory": memory}}
    resources |= {"limits": {"nvidia.com/gpu": ranks}} if flags["gpus_per_node"] else {}
    return {
        "name": "worker",
        "args": ["worker"],
        "resources": resources,
        "readinessProbe": {"tcpSocket": {"port": pods.SSH_PORT}},
    }


def _replicas(replicas: int, job: Submission, flags: dict[str, Any], container: dict[str, Any]) -> dict[str, Any]:
    claim = require_match(
        _NAME, flags["volume_claim"], "volume_claim", "a PersistentVolumeClaim's name, for checkpoints"
    )
    shared_memory = _require_size(flags["shared_memory"], "shared_memory")
    common = {
        "image": require_match(r"\S+", job.image, "image", "the image's name"),
        "workingDir": "/fsx",
        "volumeMounts": [{"name": "fsx", "mountPath": "/fsx"}, {"name": "shm", "mountPath": "/dev/shm"}],
    }
    pod = {
        "terminationGracePeriodSeconds": 120,
        "containers": [container | common],
        "volumes": [
            {"name": "fsx", "persistentVolumeClaim": {"claimName": claim}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}},
        ],
    }
    if is_on(flags, "non_root"):
        pod["securityContext"] = {"runAsNonRoot": True, "runAsUser": _USER, "runAsGroup": _USER, "fsGroup": _USER}
    # A launcher that fails is replaced by a new pod, and its log stays.
    policy = "Never" if container["name"] == "launcher" else "OnFailure"
    return {"replicas": replicas, "restartPolicy": policy, "template": {"spec": pod}}


def _literal(text: str) -> str:
    """Escapes $, as Kubernetes expands $(NAME) in arguments and variables, and turns $$ into $."""
    return text.replace("$", "$$")
