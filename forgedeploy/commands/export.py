"""Implement `export`, which writes one ONNX file or a model repository for Triton Inference Server."""

from pathlib import Path
from typing import TYPE_CHECKING

from forgedeploy.errors import UsageError
from forgedeploy.loading import open_bundle, open_checkpoint, resolve_model_path
from forgedeploy.runtime.precisions import get_precision
from forgedeploy.utils.files import StrPath
from forgedeploy.utils.output_directory import (
    get_producer_tag,
    lock_output_directory,
    require_writable_file,
    write_file,
)
from forgedeploy.utils.validation import make_unknown_name_error

if TYPE_CHECKING:
    from forgedeploy.export.exporter import Exporter

LAYOUTS = "uint8-nhwc", "float-nchw"


def _create_exporter(checkpoint: StrPath, precision: str) -> "Exporter":
    if get_precision(precision).quantized:
        raise UsageError(
            f"--precision must be fp32 or fp16 to export a checkpoint, got {precision}. "
            "For INT8, use `forgedeploy build --precision int8`."
        )
    loaded_checkpoint = open_checkpoint(checkpoint)
    from forgedeploy.export.exporter import Exporter

    return Exporter(loaded_checkpoint)


def export_onnx(checkpoint: StrPath, out: StrPath, precision: str = "fp32", *, layout: str = "uint8-nhwc") -> Path:
    """Write `checkpoint` in `precision` to `out` as one self-contained ONNX file, and return its path.

    The batch size is dynamic. `layout`, one of `LAYOUTS`, selects the dtype and axis order of the input.
    """
    if layout not in LAYOUTS:
        raise make_unknown_name_error("input", layout, LAYOUTS)
    if (path := Path(out)).suffix.lower() != ".onnx":
        raise UsageError(f"{out} must end in .onnx. Choose another --out.")
    require_writable_file(path, "export")
    model = _create_exporter(checkpoint, precision).export_model("gpu", precision)
    if layout == "float-nchw":
        from forgedeploy.export.onnx_model import convert_input_to_nchw

        convert_input_to_nchw(model)
    model.doc_string = get_producer_tag("export")
    write_file(path, "export", model.SerializeToString())
    return path


def export_triton_repository(model: StrPath, out: StrPath, precision: str = "fp32") -> Path:
    """Write a Triton model repository to the new or empty directory `out`, and return its path.

    `model` is a bundle, or a checkpoint to export in `precision`.
    """
    from forgedeploy.export.triton_repository import write_repository

    with lock_output_directory(Path(out), "export") as output_directory:
        output_directory.require_new()
        bundle = (
            open_bundle(model)
            if resolve_model_path(model).is_dir()
            else _create_exporter(model, precision).create_bundle(precision)
        )
        with output_directory.stage_files() as staging_directory:
            write_repository(staging_directory, bundle)
    return Path(out)
