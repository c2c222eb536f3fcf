"""The reader for labelme's JSON files, each of which annotates one image."""

import json
import os
from pathlib import Path
from typing import Any

from forgedeploy.data.formats.columns import LABELS, is_forgery_class
from forgedeploy.data.formats.paths import PathResolver
from forgedeploy.data.samples import Sample
from forgedeploy.data.vector_masks import VectorMask


def read_labelme(path: Path, content: dict[str, Any], resolver: PathResolver) -> Sample:
    """Return the sample in `content`, the parsed labelme file at `path`. `resolver` finds its image file."""
    listed_path = resolver.resolve_name(path.parent, content["imagePath"] or path.stem)
    candidates = [listed_path, path.with_suffix(listed_path.suffix)]  # The files may have been moved or renamed.
    image_path = next(filter(os.path.isfile, candidates), path if content.get("imageData") else listed_path)
    shapes = [shape | {"forged": is_forgery_class(shape.get("label"))} for shape in content["shapes"]]
    has_forged_flag = any(is_set and LABELS.get(flag.lower()) for flag, is_set in (content.get("flags") or {}).items())
    height, width = (int(content.get(key) or 0) for key in ("imageHeight", "imageWidth"))
    return Sample(
        image_path,
        VectorMask(path, "labelme", height, width, json.dumps(shapes))
        if any(shape["forged"] for shape in shapes)
        else None,
        image_path.stem,
        mask_frame="upright",
        labelled_forged=has_forged_flag,
    )
