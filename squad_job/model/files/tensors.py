"""Weights on the disk: safetensors or TensorFlow's files, whole or sharded. Never a pickle."""

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from squad_job.errors import InputError, clipped
from squad_job.runtime.files import require_known_version, share_like_folder

WEIGHTS = "model.safetensors"


def read_tensors(paths: list[Path]) -> Mapping[str, np.ndarray]:
    """Reads these files as one mapping, under PyTorch's names and layouts."""
    files: list[Any] = []
    for path in paths:
        with _explaining_damage(path):
            files.append(_read_h5(path) if path.suffix == ".h5" else _read_safetensors(path))
    return ChainMap(*reversed(files))


def read_versioned(path: Path, known_version: int) -> Mapping[str, np.ndarray]:
    """Reads a safetensors file, and refuses it if its metadata has a later format version than `known_version`."""
    require_known_version(path, int(read_metadata(path)["format_version"]), known_version)
    return read_tensors([path])


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, framework="np") as file:
        return file.metadata() or {}


class _TensorFile(Mapping[str, np.ndarray]):
    """Reads each tensor when it is asked for, so that loading holds no second copy of a model."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, framework="np") as file:
            self._path, self._names = path, dict.fromkeys(file.keys())

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(name)
        # While the file is open, all that has been read from it counts as this process's memory.
        with _explaining_damage(self._path), safe_open(self._path, framework="np") as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the weights in {path} ({error}). If the file was cut short, or is a Git LFS pointer, "
            "download it again."
        ) from None


def _read_safetensors(path: Path) -> Mapping[str, np.ndarray]:
    tensors = _TensorFile(path)
    return _from_tensorflow(tensors) if read_metadata(path).get("format") == "tf" else tensors


def _read_h5(path: Path) -> dict[str, np.ndarray]:
    tensors = {}

    def collect(name: str, node: object) -> None:
        if isinstance(node, h5py.Dataset):
            tensors[name] = node[()]

    require_self_contained(path)
    with h5py.File(path, "r") as file:
        file.visititems(collect)
        # Unlike a shard, a whole file puts a layer's name and the model's before each variable's.
        skipped = 2 if all("weight_names" in group.attrs for group in file.values()) else 0
    return _from_tensorflow({name.split("/", skipped)[-1]: value for name, value in tensors.items()})


def require_self_contained(path: Path) -> None:
    """Refuses each of HDF5's ways of reading another file: external links, external storage and virtual datasets."""

    def if_external(name: str, link: object) -> str | None:
        if not isinstance(link, h5py.HardLink):  # A soft link leads only to what is visited under another name.
            return None if isinstance(link, h5py.SoftLink) else name
        node = file[name]
        return name if isinstance(node, h5py.Dataset) and (node.is_virtual or node.external) else None

    if not h5py.is_hdf5(path):  # The caller's read then reports the damage.
        return
    with _explaining_damage(path), h5py.File(path, "r") as file:
        name = file.visititems_links(if_external)
    if name:
        raise InputError(
            f"{path} keeps {clipped(name)} in external storage, so loading it would copy another file of this machine "
            "into the weights. transformers never saves a model so. Use a copy from a source that you trust."
        )


def _from_tensorflow(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    converted = {}
    for tensorflow_name, value in tensors.items():
        name, transposed = pytorch_name(f"model/{tensorflow_name}", value.shape)
        converted[name] = value.T if transposed else value
    return converted


def pytorch_name(tensorflow_name: str, shape: tuple[int, ...]) -> tuple[str, bool]:
    """Returns a variable's name in PyTorch, and whether its axes are reversed there, as a dense matrix's are."""
    from transformers.modeling_tf_pytorch_utils import TransposeType, convert_tf_weight_name_to_pt_weight_name

    name, layout = convert_tf_weight_name_to_pt_weight_name(tensorflow_name, tf_weight_shape=shape)
    return name, layout is not TransposeType.NO


def write_tensors(path: Path, tensors: dict[str, np.ndarray], **metadata: str) -> None:
    for name, value in tensors.items():  # In place, so that no second copy of them all is held.
        tensors[name] = np.asarray(value, order="C")
    try:
        save_file(tensors, path, metadata={"format": "pt"} | metadata)
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(os.strerror(int(number[1])) if number else str(error)) from error
    share_like_folder(path)
