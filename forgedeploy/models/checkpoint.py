"""A network together with the metadata of its checkpoint file."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from forgedeploy import models
from forgedeploy.metadata import DataLineage, ModelMetadata, Preprocessing
from forgedeploy.utils.checkpoint_file import CheckpointFile
from forgedeploy.utils.files import StrPath, write_bytes


@dataclass
class Checkpoint:
    """A loaded checkpoint. The fields are those of `CheckpointFile`, with a network instead of raw weights."""

    network: models.Network
    card: ModelMetadata
    training: dict[str, Any] = field(default_factory=dict)
    lineage: DataLineage = field(default_factory=DataLineage)
    identity: str = ""

    @classmethod
    def create_untrained(cls, model: str, tiled: bool = False, **architecture: Any) -> "Checkpoint":
        """Return a checkpoint of the preset `model` with random weights and the `architecture` overrides applied."""
        network = models.create(model, **architecture).eval()
        return cls(
            network, ModelMetadata(model, asdict(network.config), Preprocessing(network.config.size, tiled=tiled))
        )

    def save(self, path: StrPath) -> None:
        write_bytes(Path(path), self.to_bytes())  # safetensors' save_file would make the file owner-readable only.

    def to_bytes(self, half: bool = False, producer_tag: str = "") -> bytes:
        """Return the serialized checkpoint and update `identity`. `half` stores the weights in FP16."""
        weights = {
            name: (value.half() if half and value.is_floating_point() else value).cpu().contiguous().numpy()
            for name, value in self.network.state_dict().items()
        }
        content = (checkpoint_file := CheckpointFile(weights, self.card, self.training, self.lineage)).to_bytes(
            producer_tag
        )
        self.identity = checkpoint_file.identity
        return content

    @classmethod
    def load(cls, path: StrPath) -> "Checkpoint":
        return cls.from_file(CheckpointFile.read(Path(path)))

    @classmethod
    def from_file(cls, checkpoint_file: CheckpointFile) -> "Checkpoint":
        """Return the checkpoint in `checkpoint_file`, with its network in FP32 and in evaluation mode."""
        with torch.device("meta"):
            network = models.create(checkpoint_file.card.model, **checkpoint_file.card.architecture)
        network.load_state_dict(
            {name: torch.tensor(value) for name, value in checkpoint_file.weights.items()}, assign=True
        )
        return cls(
            network.float().eval(),
            checkpoint_file.card,
            checkpoint_file.training,
            checkpoint_file.lineage,
            checkpoint_file.identity,
        )
