"""The `import` command converts externally trained weights to a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from forgedeploy import models
from forgedeploy.data.formats import DataPaths
from forgedeploy.data.formats.training_lists import read_training_lineage
from forgedeploy.errors import UsageError
from forgedeploy.metadata import ModelMetadata
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.utils.files import StrPath, parse_json, read_text
from forgedeploy.utils.output_directory import get_producer_tag, require_writable_file, write_file
from forgedeploy.utils.validation import validate_range
from forgedeploy.weight_import.normalization import create_preprocessing
from forgedeploy.weight_import.state_dict_loader import WeightsSource, load_tensors, rename_keys, unwrap_state_dict
from forgedeploy.weight_import.state_dict_mapping import (
    ReferenceData,
    check_convolution_settings,
    check_output_error,
    list_top_level_modules,
    load_into_network,
)

_COMMAND = "import"


def import_weights(
    source: WeightsSource,
    model: str,
    out: StrPath,
    *,
    key: str | None = None,
    names: Mapping[str, str] | StrPath | None = None,
    architecture: Mapping[str, Any] | None = None,
    size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    channels: str = "rgb",
    check_input: ReferenceData | None = None,
    check_output: ReferenceData | None = None,
    trained_on: DataPaths = (),
) -> dict[str, Any]:
    """Load the weights in `source` into the network `model`, write the checkpoint `out`, and return a summary.

    `source` is a file, a module or a state dict. `names` maps parts of its parameter names to forgedeploy's.
    `mean` and `std` default to ImageNet's statistics, in the order of `channels`.
    `check_input` and `check_output` are a reference pair that the imported network must reproduce.
    """
    if (check_input is None) != (check_output is None):
        raise UsageError("Specify both --check-input and --check-output, or neither.")
    if size is not None:
        validate_range("--size", size, 1, 4096, integer=True)
    preprocessing = create_preprocessing(mean, std, channels)
    require_writable_file(Path(out), _COMMAND)
    key, state_dict = unwrap_state_dict(
        rename_keys(load_tensors(source), _load_name_mapping(names)), list_top_level_modules(model), key
    )
    matching_modules = (
        module for module in getattr(source, "modules", tuple)() if isinstance(module, models.get_network_class(model))
    )
    settings = next((asdict(module.config) for module in matching_modules), {}) | dict(architecture or {})
    network = load_into_network(model, state_dict, settings | ({} if size is None else {"size": size}))
    preprocessing, output_error = replace(preprocessing, size=network.config.size), None
    if check_input is not None and check_output is not None:
        output_error = check_output_error(network, preprocessing, check_input, check_output)
    elif isinstance(source, nn.Module):
        check_convolution_settings(source, state_dict, network)
    lineage = read_training_lineage(trained_on)
    checkpoint = Checkpoint(
        network, ModelMetadata(model, asdict(network.config), preprocessing), {"imported": {"key": key}}, lineage
    )
    write_file(Path(out), _COMMAND, checkpoint.to_bytes(producer_tag=get_producer_tag(_COMMAND)))
    return {
        "checkpoint": str(out),
        "key": key,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "architecture": asdict(network.config),
        "preprocessing": asdict(preprocessing),
        "check_error": output_error,
        "trained_on": len(lineage.trained),
        "verdict": str(checkpoint.card.verdict),
    }


def _load_name_mapping(names: Mapping[str, str] | StrPath | None) -> Mapping[str, str]:
    if names is None or isinstance(names, Mapping):
        return names or {}
    try:
        return {old_name: new_name + "" for old_name, new_name in parse_json(read_text(Path(names))).items()}
    except (ValueError, TypeError, AttributeError):
        raise UsageError(f'--names {names} is not a JSON object of strings, such as {{"encoder": "rgb"}}.') from None
