"""The viewer: a self-contained HTML page with inline scripts and styles. Every template value is escaped."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from forgedeploy.metadata import ModelMetadata

_SCRIPT_NAMES = "common", "exports", "linked_files", "viewport", "list", "detail_view", "uploads", "viewer"
"""The scripts in dependency order, in which they are concatenated."""


@cache
def _get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    package_directory = resources.files(__name__)
    script = "".join((package_directory / "scripts" / f"{name}.js").read_text("utf-8") for name in _SCRIPT_NAMES)
    environment.globals |= {
        "styles": (package_directory / "viewer.css").read_text("utf-8"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return environment


def render_page(
    template_name: str,
    metadata: ModelMetadata,
    identity: str,
    palette: Sequence[Sequence[int]],
    records: Iterable[Mapping[str, Any]],
    upload_settings: Mapping[str, Any] | None = None,
    image_index_url: str | None = None,
    **template_variables: Any,
) -> Iterator[bytes]:
    """Return the page as UTF-8 chunks, because its inline images can total many megabytes.

    Args:
        template_name: "report", "evaluation" or "server".
        metadata: The model's metadata, which supplies the thresholds.
        identity: The model identifier.
        palette: The heatmap's 256 RGB colors.
        records: One mapping per image, with the fields that scripts/common.js lists. None values are omitted.
        upload_settings: The settings of scripts/uploads.js, for the server's page only.
        image_index_url: The index that scripts/linked_files.js reads, for a page that links to images.
        template_variables: Additional variables for the template.
    """
    data = {
        "modelIdentity": identity,
        "threshold": metadata.verdict.threshold,
        "maskThreshold": metadata.threshold,
        "palette": palette,
        "imageIndexUrl": image_index_url,
        "uploadSettings": upload_settings,
    }
    compact_records = ({key: value for key, value in record.items() if value is not None} for record in records)
    chunks = (
        _get_template_environment()
        .get_template(f"{template_name}.html")
        .generate(template_variables, metadata=metadata, data=data, records=compact_records)
    )
    return (chunk.encode(errors="backslashreplace") for chunk in chunks)
