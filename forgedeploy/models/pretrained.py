"""ImageNet-pretrained Swin weights for initialization."""

import os
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from forgedeploy.errors import TrainingError
from forgedeploy.utils.files import check_path_permission


def _fetch_weights_file(source: str) -> Path:
    """Return `source` if it is a file, or else the cached or downloaded model.safetensors of that Hub repository."""
    if check_path_permission(source).is_file():
        return Path(source)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached_path = try_to_load_from_cache(source, "model.safetensors")
        return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # The Hub's errors share no base class with its HTTP client's.
        raise TrainingError(
            f"{source} is not a file and could not be downloaded from huggingface.co ({error}). "
            "Pass a local model.safetensors with --pretrained FILE, or use --pretrained none."
        ) from None


class SwinWeights:
    """A Swin state dict with timm's key names, loaded from `source`: a file or a Hugging Face repository."""

    def __init__(self, source: str) -> None:
        self._source = source
        try:
            self._weights = load_file(_fetch_weights_file(source))
        except SafetensorError as error:
            raise self._make_mismatch_error(error) from None

    def _make_mismatch_error(self, error: Exception) -> TrainingError:
        return TrainingError(
            f"{self._source} does not contain Swin weights that match this network ({str(error)[:200]}). "
            "Pass timm's safetensors file of the same width, or use --pretrained none."
        )

    def _load_module(self, module: nn.Module, prefix: str) -> None:
        try:
            module.load_state_dict({key: self._weights[prefix + key] for key in module.state_dict()})
        except (KeyError, RuntimeError) as error:
            raise self._make_mismatch_error(error) from None

    def load_downsampling(self, module: nn.Module, stage: int) -> None:
        """Load the patch embedding or patch merging that precedes `stage` into `module`."""
        # Older files store patch merging at the end of a stage, newer ones at the start of the next.
        is_legacy_layout = "layers.0.downsample.norm.weight" in self._weights
        self._load_module(module, f"layers.{stage - is_legacy_layout}.downsample." if stage else "patch_embed.")

    def load_blocks(self, blocks: nn.Module, stage: int) -> None:
        """Load the Swin blocks of `stage` into `blocks`."""
        self._load_module(blocks, f"layers.{stage}.blocks.")
