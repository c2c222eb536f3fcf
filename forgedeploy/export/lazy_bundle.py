"""Present a checkpoint as an FP32 bundle whose files are exported once per machine. Later loads need no torch."""

import hashlib
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from forgedeploy.runtime.bundle import CPU_GRAPH, GOLDEN, GRAPH, Bundle
from forgedeploy.runtime.profiles import DEFAULT_PROFILES
from forgedeploy.utils import cache as disk_cache
from forgedeploy.utils.checkpoint_file import CheckpointFile
from forgedeploy.utils.files import hash_json

if TYPE_CHECKING:
    from forgedeploy.models import Network
    from forgedeploy.models.checkpoint import Checkpoint


@cache
def _hash_exporter_sources() -> str:
    """Return a SHA-256 of the exporter's source files, since a checkout can change without its version number."""
    root = Path(__file__).parent.parent
    source_paths = sorted(path for package in ("export", "graph", "models") for path in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, source_paths))).hexdigest()


class LazyBundle:
    """A lazy bundle exports each file of a checkpoint on first read, and caches it on disk."""

    def __init__(self, checkpoint_file: CheckpointFile) -> None:
        self._checkpoint_file = checkpoint_file

    @cached_property
    def _checkpoint(self) -> "Checkpoint":
        from forgedeploy.models.checkpoint import Checkpoint

        return Checkpoint.from_file(self._checkpoint_file)

    @cached_property
    def _exported_bundle(self) -> Bundle:
        from forgedeploy.export.exporter import Exporter

        return Exporter(self._checkpoint).create_bundle("fp32")

    def load_network(self) -> "Network":
        """Return the checkpoint's PyTorch network. This imports torch."""
        return self._checkpoint.network

    def _read_file(self, name: str, key: str) -> bytes:
        if cached_content := disk_cache.read_entry(key):
            return bytes(cached_content)
        disk_cache.write_entry(key, content=(content := self._exported_bundle.read(name)))
        return content

    def create_bundle(self) -> Bundle:
        """Return a bundle whose digests are cache keys, so that a compiled model is found without any export."""
        checkpoint_file = self._checkpoint_file
        keys = {
            name: hash_json([checkpoint_file.identity, _hash_exporter_sources(), name])
            for name in (GRAPH, CPU_GRAPH, GOLDEN)
        }
        readers = {name: partial(self._read_file, name, key) for name, key in keys.items()}
        profiles = [list(profile) for profile in DEFAULT_PROFILES]
        return Bundle(
            checkpoint_file.card, "fp32", checkpoint_file.identity, profiles, readers=dict(readers), digests=keys
        )
