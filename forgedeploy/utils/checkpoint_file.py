"""This module reads and writes checkpoints without torch.

A checkpoint is one safetensors file that holds the weights, the metadata, and a digest of both.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from forgedeploy.errors import ArtefactError
from forgedeploy.metadata import DataLineage, ModelMetadata
from forgedeploy.utils.files import hash_json, parse_json

FORMAT = 3
_LINEAGE_ARRAY_NAMES = {
    "trained": "forgedeploy.trained_on",
    "threshold": "forgedeploy.threshold",
    "reserved": "forgedeploy.reserved",
    "dhashes": "forgedeploy.dhashes",
}
_IMPORT_HINT = "If it holds weights that were trained elsewhere, convert it with `forgedeploy import`."


@dataclass
class CheckpointFile:
    """This class holds the contents of a checkpoint, with the weights as NumPy arrays."""

    weights: dict[str, np.ndarray]
    card: ModelMetadata
    training: dict[str, Any] = field(default_factory=dict)
    """The recipe, the step and the validation scores."""
    lineage: DataLineage = field(default_factory=DataLineage)
    identity: str = ""
    """The digest of the file's content, set when it is read or serialized."""
    version: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> "CheckpointFile":
        """Return the checkpoint at `path`. Raise ArtefactError if it is invalid or its digest does not match."""
        from safetensors import safe_open

        header = read_header(path)
        with safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        identity = header.pop("sha256", None)
        if identity != _compute_digest(header, arrays):
            raise ArtefactError(f"{path} was altered after it was saved: its digest does not match. Copy it again.")
        lineage = DataLineage.from_arrays(
            {field_name: arrays.pop(name) for field_name, name in _LINEAGE_ARRAY_NAMES.items() if name in arrays}
        )
        metadata = ModelMetadata.from_json(header["card"], header["format"])
        return cls(arrays, metadata, header["training"], lineage, identity, header["format"])

    def to_bytes(self, producer_tag: str = "") -> bytes:
        """Return the safetensors bytes and update `identity`. `producer_tag` is stored outside the digest."""
        from safetensors.numpy import save

        lineage_arrays = {_LINEAGE_ARRAY_NAMES[name]: array for name, array in self.lineage.to_arrays().items()}
        header = {"format": FORMAT, "card": self.card.to_json(), "training": self.training}
        self.identity, self.version = _compute_digest(header, self.weights | lineage_arrays), FORMAT
        stored_header = {"note": producer_tag} | header | {"sha256": self.identity}
        return save(self.weights | lineage_arrays, {"forgedeploy": json.dumps(stored_header)})


def _compute_digest(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    layout = {name: [f"torch.{value.dtype}", *value.shape] for name, value in arrays.items()}
    digest = hashlib.sha256(hash_json([header, layout]).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def read_header(path: Path) -> dict[str, Any]:
    """Return the JSON header of the checkpoint at `path`, without loading the weights or verifying the digest."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise ArtefactError(
            f"There is no checkpoint file at {path}. Pass a RUN/best.safetensors from `forgedeploy train`."
        )
    with path.open("rb") as raw_file:
        # The zip and legacy formats of torch.save.
        if raw_file.read(4).startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")):
            raise ArtefactError(f"{path} is a PyTorch file, and not a forgedeploy checkpoint. {_IMPORT_HINT}")
    try:
        with safe_open(path, "np") as file:
            header: dict[str, Any] = parse_json((file.metadata() or {})["forgedeploy"])
        is_newer_format = header["format"] > FORMAT
    except (SafetensorError, ValueError, TypeError) as error:
        raise ArtefactError(f"{path} is truncated or is not a safetensors file ({error}). Copy it again.") from None
    except KeyError:
        raise ArtefactError(f"{path} is not a forgedeploy checkpoint. {_IMPORT_HINT}") from None
    if is_newer_format:
        raise ArtefactError(
            f"{path} has format {header['format']}; this release reads up to {FORMAT}. Upgrade forgedeploy."
        )
    header.pop("note", None)
    return header
