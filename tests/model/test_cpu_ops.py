"""The C++ ops on bad input, under sanitizers and on Arm, and how their library is built and chosen."""

import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import tensorflow as tf

from squad_job.errors import InputError
from squad_job.model.kernels.cpu import build, library
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.runtime import devices
from tests.harness import ROOT, python
from tests.model.blocks import FLAT_CASES, Draw, after_adamw, both_ways, largest_error
from tests.model.replay import compile_program, recording, replay, run_in_tensorflow, spoiled
from tests.model.test_kernels import cpu

slow = pytest.mark.slow
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates other processors from x86")


@cache
def recorded(seeds, dtypes=(tf.float32, tf.bfloat16), longest=90):
    """Records the baseline library, whose results test_kernels.py holds to `plain`."""
    baseline = library.runnable()[0]
    with recording(baseline) as calls:
        for seed in range(seeds):
            for dtype in dtypes:
                for case in FLAT_CASES.values():
                    both_ways(cpu(baseline, dtype, threads=3), case(Draw(seed, longest=longest)))
            after_adamw(cpu(baseline, threads=3), seed)
    return calls


def one_call_of_each_op():
    """Takes the call that has the most of its inputs given."""
    calls = recorded(1, (tf.float32,), longest=9)
    by_inputs = sorted(calls, key=lambda call: sum(len(x) > 0 for x in call.inputs.values()))
    return list({call.name: call for call in by_inputs}.values())


def is_refused(call):
    try:
        run_in_tensorflow(cpu().ops, call)
    except tf.errors.InvalidArgumentError:
        return True
    return False


def test_an_input_with_a_value_too_few_or_an_axis_too_many_is_refused():
    free_rows = {("AddBias", "x"), ("SumColumns", "x"), ("Gelu", "x"), ("TanhGelu", "x"), ("Relu", "x")}
    free_rows |= {("Multiply", "a"), ("Multiply", "b")}  # whose columns are tried instead
    for call in one_call_of_each_op():
        assert not is_refused(call)
        for key, x in call.inputs.items():
            if key == "weights" or not len(x):
                continue
            wrongs = [x[1:, 1:]] * (call.name == "Multiply") if (call.name, key) in free_rows else [x[1:]]
            wrongs += [] if key in ("m", "v", "gradient") else [x[None]]  # AdamW takes those in any shape.
            for wrong in wrongs:
                assert is_refused(call._replace(inputs=call.inputs | {key: wrong})), (call.name, key, wrong.shape)


@pytest.mark.parametrize(
    ("windows", "message"),
    [
        ([[3, 3, 3]], "must hold all the queries"),
        ([[5, 5, 5]], "must hold all the queries"),
        ([[5, 5, 5], [-1, -1, -1]], "0 <= queries <= keys <= length"),
        ([[4, 2, 4], [0, 2, 2]], "0 <= queries <= keys <= length"),
        ([[4, 4, 2**31 - 1]], "0 <= queries <= keys <= length"),
        ([[4, 4, 4]], "longer than the span"),
    ],
)
def test_wrong_windows_are_refused_with_the_reason(windows, message):
    call = next(call for call in one_call_of_each_op() if call.name == "Attend")
    inputs = dict.fromkeys(["query", "key", "value"], tf.ones([4, 8])) | {"windows": windows}
    inputs |= {"keys": np.uint32([]), "query_table": tf.ones([2, 6, 4]), "key_table": []}
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        cpu().ops("Attend", **inputs, **call.attributes | {"heads": 2})


def test_a_wrong_type_is_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in the list of allowed values"):
        cpu().ops("SumColumns", x=tf.ones([2, 2], tf.float16), threads=1)
    weight, moments = tf.Variable(tf.ones([4], tf.bfloat16)), [tf.Variable(tf.zeros([4])) for _ in "mv"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be float32"):
        cpu().adamw([weight], [False], moments, tf.ones([4]), [1.0] * 8)


def assert_replays_alike(command, calls):
    for call, found in zip(calls, replay(command, calls), strict=True):
        arrays = [np.frombuffer(data, x.dtype).reshape(x.shape) for data, x in zip(found, call.results, strict=True)]
        if call.name == "AdamW":
            assert all(map(np.array_equal, arrays, call.results))
        pairs = [(a.astype(float), b.astype(float)) for a, b in zip(arrays, call.results, strict=True) if b.size]
        is_16_bit = any(x.dtype == tf.bfloat16.as_numpy_dtype for x in [*call.results, *tf.nest.flatten(call.inputs)])
        assert largest_error(*zip(*pairs, strict=True)) < (1e-2 if is_16_bit else 3e-6), call.name


@slow
@pytest.mark.parametrize("instruction_set", build.instruction_sets())
def test_no_op_leaves_its_tensors_under_the_address_sanitizer(instruction_set, tmp_path):
    cpu(instruction_set)
    flags = [*build.instruction_sets()[instruction_set], "-O1", "-g", "-fno-sanitize-recover=all"]
    program = compile_program(tmp_path / "replay", "c++", *flags, "-fsanitize=address,undefined")
    assert_replays_alike([program], recorded(4))
    wrong = [each for call in one_call_of_each_op() for each in spoiled(call)]
    refusals = [results is None for results in replay([program], wrong)]
    assert refusals == list(map(is_refused, wrong))
    assert sum(refusals) > 0.7 * len(wrong)


@slow
def test_no_two_tasks_race_under_the_thread_sanitizer(tmp_path):
    flags = build.instruction_sets()[library.runnable()[-1]]
    program = compile_program(tmp_path / "replay", "c++", *flags, "-O1", "-g", "-fsanitize=thread")
    # The sanitizer of GCC 12 cannot start where addresses are as random as recent kernels make them.
    assert_replays_alike(["setarch", "--addr-no-randomize", program], recorded(4))


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{missing[0]} is missing (`scripts/system_packages.sh test` installs it)")


@slow
@on_x86
def test_arm_gives_the_same_results_under_emulation(tmp_path):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    flags = build.INSTRUCTION_SETS["aarch64"]["neon"]
    program = compile_program(tmp_path / "replay", "aarch64-linux-gnu-g++", *flags, "-static")
    assert_replays_alike(["qemu-aarch64", program], recorded(2))
    binding = [build.SOURCES / "tensorflow.cc", '-DOP_PREFIX="Neon"', "-c", "-o", tmp_path / "binding.o"]
    subprocess.run(["aarch64-linux-gnu-g++", *build.FLAGS, *flags, *binding], check=True)


ASK = """
import ctypes, sys
baseline = ctypes.CDLL(sys.argv[1])
print(*(name for name in sys.argv[2:] if getattr(baseline, f"runs_{name}")() & 1))
"""


@slow
@on_x86
@pytest.mark.parametrize(("processor", "expected"), [("Nehalem", ""), ("SandyBridge", ""), ("Haswell", "avx2")])
def test_an_older_processor_is_offered_only_what_it_has(processor, expected):
    need("qemu-x86_64")
    baseline, *others = build.instruction_sets()
    path = build.BUILT / build.folder_name() / f"{baseline}.so"
    command = ["qemu-x86_64", "-cpu", processor, os.path.realpath(sys.executable), "-c", ASK, path, *others]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == expected


@pytest.fixture
def built_elsewhere(monkeypatch, tmp_path):
    """Has the libraries looked for in an empty folder. Those that are loaded stay known to TensorFlow."""
    monkeypatch.setattr(build, "BUILT", tmp_path)
    for name in ("runnable", "_loaded"):
        monkeypatch.setattr(library, name, cache(getattr(library, name).__wrapped__))
    return tmp_path


@pytest.mark.parametrize("content", [None, b"\x7fELF from another machine"])
def test_with_no_library_that_loads_the_job_runs_on_plain(built_elsewhere, content):
    if content:
        (folder := built_elsewhere / build.folder_name()).mkdir()
        for name in build.instruction_sets():
            (folder / f"{name}.so").write_bytes(content)
    assert type(Execution("flat", "fp32", 8).kernels) is Kernels


def test_a_build_replaces_a_library_that_does_not_load(monkeypatch, tmp_path):
    for folder in (build.folder_name(), f"{platform.machine()}-older", "riscv64-other"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{library.runnable()[0]}.so").write_text("from another machine")
    monkeypatch.setattr(build, "_compile", lambda name, target: target.write_text("new"))
    assert {path.read_text() for path in build.build(tmp_path).iterdir()} == {"new"}
    assert {path.name for path in tmp_path.iterdir()} == {build.folder_name(), "riscv64-other"}


def count_libraries_that_threads_load():
    assert library._loaded.cache_info().currsize == 0
    return len(set(ThreadPoolExecutor(4).map(lambda _: Execution("flat", "fp32", 8).kernels.ops, range(4))))


def test_threads_that_begin_at_once_share_one_library():
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:  # as the harness starts ranks
        assert fresh.submit(count_libraries_that_threads_load).result() == 1


def test_a_library_of_other_source_or_another_machine_is_not_looked_at(monkeypatch, tmp_path):
    names = {build.folder_name()}
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "src"))
    assert build.folder_name() in names
    with (build.SOURCES / "simd.h").open("a") as header:
        header.write("\n")
    names.add(build.folder_name())
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert len(names | {build.folder_name()}) == 3


def test_the_user_may_name_an_instruction_set_that_runs_here(monkeypatch):
    monkeypatch.setenv(library.VARIABLE, library.runnable()[0])
    assert Execution("flat", "fp32", 8).kernels.ops is library.load(library.runnable()[0])
    monkeypatch.setenv(library.VARIABLE, "altivec")
    with pytest.raises(InputError, match="is 'altivec', but only these run here: plain, "):
        library.chosen()


def test_a_build_with_no_compiler_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match=r"no-such-compiler is not installed.*apt-get install g\+\+"):
        build.build(tmp_path)
    assert not list(tmp_path.iterdir())


@slow
@pytest.mark.parametrize("compiler", ["c++", "no-such-compiler"])
def test_pip_builds_the_libraries_where_there_is_a_compiler(compiler, tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "squad_job", source / "squad_job", ignore=shutil.ignore_patterns("built", "__pycache__"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    environment = os.environ | {"CXX": compiler}
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source, env=environment).succeeded()
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(installed)
    doctor = subprocess.run(
        [sys.executable, "-m", "squad_job", "doctor"], cwd=installed, capture_output=True, text=True
    )
    (line,) = (line for line in doctor.stdout.splitlines() if "cpu kernels" in line)
    if compiler == "c++":
        assert line.startswith("ok") and library.runnable()[-1] in line
    else:
        assert line.startswith("warning") and library.BUILD_COMMAND in line


@pytest.mark.parametrize(
    ("files", "ranks", "expected"),
    [
        ({}, 1, 64),
        ({}, 4, 16),
        ({"cpu.max": "max 100000"}, 1, 64),
        ({"cpu.max": "800000 100000"}, 2, 4),
        ({"cpu.max": "150000 100000"}, 1, 2),
        ({"cpu.max": "50000 100000"}, 2, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 1, 64),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 1, 3),
    ],
)
def test_a_rank_takes_its_share_of_a_containers_cpu_limit(monkeypatch, tmp_path, files, ranks, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(devices._claim, "local_size", ranks)
    assert devices.own_cores() == expected
