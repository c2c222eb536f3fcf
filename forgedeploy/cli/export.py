"""Define the `forgedeploy export` command."""

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import print_lines, print_result


@click.command()
@click.argument("model")
@click.option("--out", metavar="FILE.onnx", help="Write one ONNX file.")
@click.option("--triton-repository", metavar="DIR", help="Write a model repository for Triton Inference Server.")
@click.option("--precision", type=click.Choice(["fp32", "fp16"]), default="fp32", help="Applies to checkpoints only.")
@click.option(
    "--input",
    "layout",
    type=click.Choice(["uint8-nhwc", "float-nchw"]),
    default="uint8-nhwc",
    help="The input layout for --out. DeepStream's nvinfer needs float-nchw.",
)
@options.as_json
def export(
    model: str, out: str | None, triton_repository: str | None, precision: str, layout: str, as_json: bool
) -> None:
    """Export a checkpoint to ONNX, or a checkpoint or bundle for Triton Inference Server."""
    if not (out or triton_repository):
        raise click.UsageError("Specify --out or --triton-repository.")
    output_paths = {}
    if out:
        output_paths["onnx"] = str(forgedeploy.export_onnx(model, out, precision, layout=layout))
    if triton_repository:
        output_paths["triton_repository"] = str(
            forgedeploy.export_triton_repository(model, triton_repository, precision)
        )
    print_result(output_paths, as_json, lambda paths: print_lines(f"Wrote {' and '.join(paths.values())}."))
