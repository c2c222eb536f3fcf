"""The `demo` command runs the starter model on a few real photos. It needs no training, download or GPU."""

import itertools
import shutil
from pathlib import Path
from typing import Any

from forgedeploy.batch.results import read_rows
from forgedeploy.commands.build import build
from forgedeploy.commands.locate import locate
from forgedeploy.loading import STARTER_FILE
from forgedeploy.utils.files import StrPath
from forgedeploy.utils.output_directory import lock_output_directory
from forgedeploy.utils.progress import log

DEMO_IMAGE_DIRECTORY = STARTER_FILE.with_name("photos")


def demo(out: StrPath = "forgedeploy-demo") -> dict[str, Any]:
    """Build the starter model, run it on the demo images, and return both reports.

    The output directory is `out` or, if that exists and is not empty, the first available of `out-2`, `out-3` and so
    on.
    """
    candidate_paths = itertools.chain([Path(out)], (Path(f"{Path(out)}-{suffix}") for suffix in itertools.count(2)))
    output_directory = next(
        path for path in candidate_paths if not path.exists() or (path.is_dir() and not any(path.iterdir()))
    )
    with lock_output_directory(output_directory, "demo"):
        return _run_demo(output_directory)


def _run_demo(output_directory: Path) -> dict[str, Any]:
    (output_directory / "photos").mkdir()
    for source_path in DEMO_IMAGE_DIRECTORY.iterdir():
        shutil.copyfile(
            source_path, output_directory / ("photos" if source_path.suffix == ".jpg" else "") / source_path.name
        )
    log.info("1/2 Building the starter into an FP16 bundle, and checking it against PyTorch.")
    report = build(STARTER_FILE, "fp16", out=output_directory / "bundle")
    log.info("2/2 Localizing forgeries in images that it was not trained on.")
    locate_summary = locate(output_directory / "bundle", output_directory / "photos", output_directory / "results")
    highest_scoring_row = max(read_rows(output_directory / "results"), key=lambda row: row["score"])
    return {
        "folder": str(output_directory),
        "build": report.to_json(),
        "locate": locate_summary,
        "picture": str(output_directory / "results" / highest_scoring_row["overlay"]),
    }
