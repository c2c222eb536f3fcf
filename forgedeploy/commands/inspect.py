"""The `inspect` command describes or compares checkpoints and bundles. It runs no inference and needs no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from forgedeploy.loading import resolve_model_path
from forgedeploy.runtime.bundle import Bundle
from forgedeploy.utils.checkpoint_file import CheckpointFile
from forgedeploy.utils.files import StrPath


def inspect(model: StrPath, other: StrPath | None = None) -> dict[str, Any]:
    """Return a description of `model`.

    With `other`, return both descriptions, the fields that differ, and how the two models are related.
    """
    paths = [resolve_model_path(path) for path in (model, other) if path is not None]
    artifacts = [Bundle.open(path) if path.is_dir() else CheckpointFile.read(path) for path in paths]
    descriptions = [_describe_artifact(*pair) for pair in zip(paths, artifacts, strict=True)]
    if other is None:
        return descriptions[0]
    first_fields, second_fields = (dict(flatten_fields(description)) for description in descriptions)
    differing_keys = [
        key
        for key in first_fields | second_fields
        if first_fields.get(key) != second_fields.get(key) and key != "verdict"
    ]
    is_same_type = type(artifacts[0]) is type(artifacts[1])
    return {
        "models": descriptions,
        "differences": {
            key: [first_fields.get(key), second_fields.get(key)]
            for key in differing_keys
            if is_same_type or (key in first_fields and key in second_fields)
        },
        "relation": _describe_relation(*artifacts),
    }


def flatten_fields(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a (dotted key, value) pair for each leaf of the nested dict `value`, with keys starting at `prefix`."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from flatten_fields(child, f"{prefix}.{key}" if prefix else key)
    else:
        yield prefix, list(value) if isinstance(value, tuple) else value


def _describe_artifact(path: Path, artifact: Bundle | CheckpointFile) -> dict[str, Any]:
    metadata = artifact.card.to_json()
    common_fields: dict[str, Any] = {
        "kind": "bundle" if isinstance(artifact, Bundle) else "checkpoint",
        "format": artifact.version,
        "identity": artifact.identity,
        **{key: metadata[key] for key in ("model", "architecture", "preprocessing", "pooling")},
        "mask_threshold": metadata["threshold"],
        "verdict": str(artifact.card.verdict),
        "calibration": metadata["verdict"],
        "seen_photos": {usage: len(getattr(artifact.lineage, usage)) for usage in ("trained", "threshold", "reserved")},
    }
    if isinstance(artifact, CheckpointFile):
        float_weights = [array for array in artifact.weights.values() if array.dtype.kind == "f"]
        weight_fields: dict[str, Any] = {
            "parameters": sum(array.size for array in float_weights),
            "stored_as": str(float_weights[0].dtype),
        }
        return common_fields | weight_fields | {"bytes": path.stat().st_size, "training": artifact.training}
    report, file_sizes = artifact.report, {name: (path / name).stat().st_size for name in artifact.digests}
    checks = report.get("checks", ())
    bundle_fields: dict[str, Any] = {
        "precision": artifact.precision,
        "built_from": artifact.checkpoint,
        "bytes": sum(file_sizes.values()),
        "files": file_sizes,
        "profiles": artifact.profiles,
        "checks": {
            f"{check['artefact']} on {check['backend']} in {check['precision']}": check["status"] for check in checks
        },
        **{key: report[key] for key in ("shortcuts", "engines", "versions") if key in report},
    }
    return common_fields | bundle_fields


def _describe_relation(first: Bundle | CheckpointFile, second: Bundle | CheckpointFile) -> str:
    """Return a sentence that states how the weights or source checkpoints of `first` and `second` are related."""
    if first.identity == second.identity:
        return "They are the same model."
    if isinstance(first, CheckpointFile) and isinstance(second, CheckpointFile):
        first_weights, second_weights = first.weights, second.weights
        if {name: array.shape for name, array in first_weights.items()} != {
            name: array.shape for name, array in second_weights.items()
        }:
            return "Their networks have different shapes."
        max_differences = {
            name: float(np.abs(first_weights[name].astype(float) - second_weights[name]).max(initial=0))
            for name in first_weights
        }
        worst_name, changed_count = (
            max(max_differences, key=max_differences.__getitem__),
            np.count_nonzero(list(max_differences.values())),
        )
        if not changed_count:
            return "They have the same weights."
        return (
            f"{changed_count} of {len(max_differences)} tensors differ, "
            f"by at most {max_differences[worst_name]:.3g}, in {worst_name}."
        )
    identities = {
        artifact.checkpoint if isinstance(artifact, Bundle) else artifact.identity for artifact in (first, second)
    }
    if isinstance(first, Bundle) and isinstance(second, Bundle):
        return f"They were built from {'the same checkpoint' if len(identities) == 1 else 'different checkpoints'}."
    return f"The bundle was {'' if len(identities) == 1 else 'not '}built from this checkpoint."
