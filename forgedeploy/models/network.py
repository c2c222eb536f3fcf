"""The interface that a network implements to be trained and stored."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from forgedeploy.errors import UsageError


class Network(nn.Module):
    """A module that maps normalized images [batch, 3, size, size] to logits [batch, 1, size, size]."""

    presets: ClassVar[dict[str, Any]]
    """The configuration of each model name: a frozen dataclass with a `size`. The first name is the family name."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def get_family_name(cls) -> str:
        return next(iter(cls.presets))

    @classmethod
    def infer_config(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """Return the configuration fields that can be inferred from a state dict's tensor `shapes`."""
        return {}

    def load_pretrained(self, source: str) -> None:
        """Initialize the network from `source`, a file path or a Hugging Face repository, if the family supports it."""
        raise UsageError(f"{self.get_family_name()} has no pretrained weights. Omit --pretrained.")
