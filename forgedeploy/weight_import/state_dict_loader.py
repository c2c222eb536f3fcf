"""Extraction of tensors from a file, a module or a nested mapping. No code in the file is executed."""

import argparse
import pathlib
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from forgedeploy.errors import ArtefactError, UsageError
from forgedeploy.utils.files import StrPath, check_path_permission

WeightsSource = StrPath | nn.Module | Mapping[str, Any]

_WRAPPER_NAMES = {"module", "_orig_mod"}
_AVERAGED_WEIGHTS_PATTERN = re.compile(r"(^|[._])(ema|swa|averaged?|avg)([._]|$)", re.IGNORECASE)
_MAX_NESTING_DEPTH = 8
_LEGACY_FORMAT_MAGIC = b"\x8a\nl\xfc\x9cF\xf9"
_NUMPY_SCALAR, _NUMPY_RECONSTRUCT = np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    *(argparse.Namespace, np.ndarray, np.dtype),
    *((pathlib.PosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),  # The name in 3.13.
    *(
        _NUMPY_SCALAR,
        (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
        _NUMPY_RECONSTRUCT,
        (_NUMPY_RECONSTRUCT, "numpy.core.multiarray._reconstruct"),
    ),
    *(type(np.dtype(code)) for code in "?bBhiIlLqefd"),
]
"""The types that training scripts commonly save with the weights, for their options and their best score."""


def _load_weights_file(path: Path) -> Any:
    """Return the deserialized content of the safetensors or PyTorch file at `path`."""
    if not check_path_permission(path).is_file():
        raise ArtefactError(f"There is no file at {path}. Pass a .pth, .ckpt or .safetensors file.")
    with path.open("rb") as file:
        header = file.read(9)
    if header.endswith(_LEGACY_FORMAT_MAGIC):
        raise ArtefactError(
            f"{path} has the format of PyTorch before 1.6, which cannot be loaded safely. If you trust the file, "
            "convert it: torch.save(torch.load(FILE, weights_only=False), NEW_FILE)."
        )
    try:
        if header[8:] == b"{":
            return load_file(path)
        # Without the invariant check, a corrupt sparse index would write out of bounds in `to_dense`.
        with torch.serialization.safe_globals(_SAFE_GLOBALS), torch.sparse.check_sparse_tensor_invariants():
            return torch.load(path, "cpu", weights_only=True, mmap=header.startswith(b"PK"))
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        if global_match := re.search(r"GLOBAL (\S+)", str(error)):
            raise ArtefactError(
                f"{path} contains a Python object ({global_match[1]}), and loading it could execute code. "
                "In the training environment, save only the weights: torch.save(model.state_dict(), FILE)."
            ) from None
        raise ArtefactError(f"{path} is truncated or is not a PyTorch weights file. Copy it again.") from None


def _flatten_tensors(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield (dotted name, tensor) for each tensor nested in `value`, whose keys so far are `path`."""
    if isinstance(value, Tensor):
        yield ".".join(part for part in ".".join(path).split(".") if part not in _WRAPPER_NAMES), value
    elif isinstance(value, Mapping) and len(path) < _MAX_NESTING_DEPTH:
        for key, child in value.items():
            yield from _flatten_tensors(child, (*path, str(key)))


def load_tensors(source: WeightsSource) -> dict[str, Tensor]:
    """Return the tensors of `source` by dotted name, without the components that DataParallel and torch.compile add."""
    content = source.state_dict(keep_vars=True) if isinstance(source, nn.Module) else source
    if not (
        tensors := dict(
            _flatten_tensors(content if isinstance(content, Mapping) else _load_weights_file(Path(content)))
        )
    ):
        raise ArtefactError(
            "The source contains no named tensors. Save a state_dict: torch.save(model.state_dict(), FILE)."
        )
    return tensors


def rename_keys(tensors: Mapping[str, Tensor], name_mapping: Mapping[str, str]) -> dict[str, Tensor]:
    """Return `tensors` with each key of `name_mapping` replaced by its value, longest key first.

    A key matches only whole dot-separated components of a tensor's name.
    """
    if not (
        name_mapping := {
            old.strip("."): new_names.strip(".") for old, new_names in name_mapping.items() if old.strip(".")
        }
    ):
        return dict(tensors)
    pattern = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, sorted(name_mapping, key=len, reverse=True)))})(?![^.])")
    new_names = [
        re.sub(r"\.+", ".", pattern.sub(lambda match: name_mapping[match[0]], name)).strip(".") for name in tensors
    ]
    if duplicates := [name for name, count in Counter(new_names).items() if count > 1]:
        raise UsageError(f"The name mapping renames two tensors to {duplicates[0]}. Make its entries more specific.")
    return dict(zip(new_names, tensors.values(), strict=True))


def unwrap_state_dict(
    tensors: Mapping[str, Tensor], top_level_modules: set[str], key: str | None
) -> tuple[str, dict[str, Tensor]]:
    """Return the key prefix of one network in `tensors`, and its state dict without that prefix.

    If `key` is None, the prefix is detected from the network's `top_level_modules`, preferring averaged weights.
    """
    tensor_counts: dict[str, int] = defaultdict(int)
    for name in tensors:
        parts = name.split(".")
        if (depth := next((index for index, part in enumerate(parts) if part in top_level_modules), None)) is not None:
            tensor_counts[".".join(parts[:depth])] += 1
    candidates = [
        candidate
        for candidate, tensor_count in tensor_counts.items()
        if tensor_count > 0.8 * max(tensor_counts.values())
    ] or [""]
    if key is None:
        if (
            len(
                preferred := [candidate for candidate in candidates if _AVERAGED_WEIGHTS_PATTERN.search(candidate)]
                or candidates
            )
            > 1
        ):
            raise UsageError(f"The source contains several state dicts: {', '.join(preferred)}. Select one with --key.")
        key = preferred[0]
    prefix = f"{key}." if key else ""
    nested_prefixes = tuple(
        f"{candidate}." for candidate in candidates if candidate != key and candidate.startswith(prefix)
    )
    state_dict = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not name.startswith(nested_prefixes)
    }
    if not state_dict:
        raise UsageError(f"The source has no tensors under {key!r}. Set --key to one of: {', '.join(candidates)}.")
    return key, state_dict
