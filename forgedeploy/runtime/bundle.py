"""Read and write bundles: a model's artifacts and a manifest with the SHA-256 of each."""

import hashlib
import io
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from forgedeploy.errors import ArtefactError
from forgedeploy.metadata import DataLineage, ModelMetadata
from forgedeploy.runtime.golden import GoldenSamples
from forgedeploy.utils.concurrency import map_ordered
from forgedeploy.utils.files import encode_json, hash_json, parse_json

if TYPE_CHECKING:
    from forgedeploy.utils.output_directory import OutputDirectory

FORMAT = 3
MANIFEST = "manifest.json"
GRAPH = "model.onnx"
CPU_GRAPH = "model.cpu.onnx"
PLAN = "model.plan"
PLUGIN_PLAN = "model.plugins.plan"
GOLDEN = "golden.npz"
LINEAGE = "seen.npz"
SAMPLE = "sample.jpg"
FILES = (GRAPH, CPU_GRAPH, PLAN, PLUGIN_PLAN, GOLDEN, LINEAGE, SAMPLE)

_CORRUPTION_REMEDY = "Copy the whole bundle again, or rebuild it."


class _VerifiedFile:
    """Reads a file and verifies its digest.

    The file stays open, so reads still return the bytes listed in the manifest after the directory is rebuilt.
    """

    def __init__(self, path: Path, digest: str) -> None:
        if not path.is_file():
            raise ArtefactError(f"{path} is missing. {_CORRUPTION_REMEDY}")
        self._path, self._digest, self._lock = path, digest, threading.Lock()
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._verify_digest(hashlib.file_digest(self._file, "sha256").hexdigest())

    def _verify_digest(self, digest: str) -> None:
        if digest != self._digest:
            raise ArtefactError(
                f"{self._path} is truncated or modified: its SHA-256 does not match the manifest. {_CORRUPTION_REMEDY}"
            )

    def __call__(self) -> bytes:
        with self._lock:
            self._file.seek(0)
            content = self._file.read()
        self._verify_digest(hashlib.sha256(content).hexdigest())
        return content


@dataclass
class Bundle:
    """A model's deployable artifacts and metadata, in memory or backed by a directory."""

    card: ModelMetadata
    precision: str
    checkpoint: str
    """The identity of the source checkpoint."""
    profiles: list[list[int]] = field(default_factory=list)
    allow_bf16: bool = True
    """False if OpenVINO failed the parity check in BF16 and must compute in FP32."""
    report: dict[str, Any] = field(default_factory=dict)
    """The build report: package versions, engines, and where each artifact was verified."""
    client: dict[str, Any] = field(default_factory=dict)
    """The steps that a client without forgedeploy must follow to reproduce the output."""
    readers: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    """A function for each artifact name that returns the artifact's bytes."""
    digests: dict[str, str] = field(default_factory=dict)
    identity: str = ""
    """The digest of the manifest that the bundle was opened from."""
    version: int = FORMAT

    @classmethod
    def open(cls, directory: Path) -> "Bundle":
        """Open the bundle in `directory` and verify the digest of every file."""
        manifest = read_manifest(directory)
        digests, identity = manifest.pop("files"), manifest.pop("sha256")
        version = manifest.pop("format")
        verified_files = map_ordered(lambda name: _VerifiedFile(directory / name, digests[name]), digests)
        manifest |= {
            "card": ModelMetadata.from_json(manifest["card"], version),
            "readers": dict(zip(digests, verified_files, strict=True)),
        }
        return cls(**manifest, digests=digests, identity=identity, version=version)

    @property
    def golden(self) -> GoldenSamples:
        """The inputs and reference outputs that each backend must reproduce before its first image."""
        return GoldenSamples.from_bytes(self.read(GOLDEN))

    @property
    def lineage(self) -> DataLineage:
        """The digests of the images that were used for training or calibration."""
        if LINEAGE not in self.readers:  # Format 1 did not record the lineage.
            return DataLineage()
        with np.load(io.BytesIO(self.read(LINEAGE))) as arrays:
            return DataLineage.from_arrays(arrays)

    @lineage.setter
    def lineage(self, lineage: DataLineage) -> None:
        arrays: dict[str, Any] = lineage.to_arrays()
        np.savez(buffer := io.BytesIO(), **arrays)
        self.add_file(LINEAGE, buffer.getvalue())

    def read(self, name: str) -> bytes:
        """Return the bytes of the artifact `name`."""
        return self.readers[name]()

    def get_digest(self, name: str) -> str:
        """Return the SHA-256 hex digest of the artifact `name`, computing it on first use."""
        if name not in self.digests:
            self.digests[name] = hashlib.sha256(self.read(name)).hexdigest()
        return self.digests[name]

    def add_file(self, name: str, content: bytes) -> None:
        """Add or replace the artifact `name` in memory."""
        self.remove_file(name)
        self.readers[name] = lambda: content

    def remove_file(self, name: str) -> None:
        """Remove the artifact `name` from memory, if present."""
        self.readers.pop(name, None)
        self.digests.pop(name, None)

    def _create_manifest(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "card": self.card.to_json(),
            "client": self.client,
            **{key: getattr(self, key) for key in ("precision", "checkpoint", "profiles", "allow_bf16", "report")},
            "files": {name: self.get_digest(name) for name in FILES if name in self.readers},
        }

    def write(self, output_directory: "OutputDirectory") -> None:
        """Write all files to `output_directory`, with the manifest last."""
        with output_directory.stage_files(MANIFEST) as staging_directory:
            for name, content in self.serialize_files().items():
                (staging_directory / name).write_bytes(content)

    def serialize_files(self) -> dict[str, bytes]:
        """Return the contents of the bundle's files by name, with the manifest last."""
        manifest = self._create_manifest()
        encoded_manifest = encode_json(manifest | {"sha256": hash_json(manifest)})
        return {name: self.read(name) for name in manifest["files"]} | {MANIFEST: encoded_manifest}


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest in `directory`, after validating its format version and checksum."""
    try:
        manifest: dict[str, Any] = parse_json((directory / MANIFEST).read_bytes())
        version = manifest["format"]
        is_newer_format = version > FORMAT
    except (FileNotFoundError, NotADirectoryError):
        raise ArtefactError(
            f"{directory} has no {MANIFEST}. Pass a directory that `forgedeploy build` wrote."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise ArtefactError(
            f"{directory / MANIFEST} is truncated or is not a bundle manifest. {_CORRUPTION_REMEDY}"
        ) from None
    if is_newer_format:
        raise ArtefactError(
            f"{directory} has format {version}; this release reads up to {FORMAT}. Upgrade forgedeploy."
        )
    checksummed_fields = {key: value for key, value in manifest.items() if key != "sha256"}
    if manifest.get("sha256") != hash_json(checksummed_fields) or not set(manifest["files"]) <= set(FILES):
        raise ArtefactError(f"{directory / MANIFEST} was modified after the build. {_CORRUPTION_REMEDY}")
    return manifest
