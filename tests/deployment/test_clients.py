"""Test that clients without forgedeploy reproduce the outputs of `locate`."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import forgedeploy
from forgedeploy.export.onnx_model import with_score
from forgedeploy.loading import open_bundle
from forgedeploy.metadata import ModelMetadata, Preprocessing
from forgedeploy.runtime.score import compute_image_score
from forgedeploy.runtime.trt_library import select_builder_library
from forgedeploy.utils.telemetry import import_onnxruntime
from tests.helpers import ROOT, make_image, read_result_rows, run_cli, run_python
from tests.serving.conftest import start_server, url  # noqa: F401

WITHOUT_FORGEDEPLOY = (
    "import sys, runpy; sys.modules['forgedeploy'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0])"
)


def create_session(model):
    return import_onnxruntime().InferenceSession(model, providers=["CPUExecutionProvider"])


def assert_matches_locate(stdout, model, image_paths, output_directory, tolerance):
    forgedeploy.locate(
        model, image_paths, output_directory, outputs=[], backend="onnxruntime" if tolerance < 1e-3 else None
    )
    for line, row in zip(map(json.loads, stdout.splitlines()), read_result_rows(output_directory), strict=True):
        assert (line["score"], line["forged"]) == (pytest.approx(row["score"], abs=tolerance), row["forged"]), row[
            "name"
        ]


@pytest.mark.parametrize("is_format_1", [False, True], ids=["current format", "format 1"])
def test_onnx_client_matches_locate(bundle, varied_image_paths, tmp_path, is_format_1):
    if is_format_1:
        forgedeploy.build(
            ROOT / "tests/formats/1/fltnet.safetensors", "fp32", out=(bundle := tmp_path / "b"), gate_photos=1
        )
    stdout = run_python(WITHOUT_FORGEDEPLOY, ROOT / "examples/onnx_client.py", bundle, *varied_image_paths)
    assert_matches_locate(stdout, bundle, varied_image_paths, tmp_path / "out", 1e-5)


def test_http_client_matches_locate(bundle, url, varied_image_paths, tmp_path):  # noqa: F811
    stdout = run_python(WITHOUT_FORGEDEPLOY, ROOT / "examples/http_client.py", url, *varied_image_paths)
    assert_matches_locate(stdout, bundle, varied_image_paths, tmp_path / "out", 1e-3)


def test_sample_detects_skipped_preprocessing_step(bundle, localizer):
    sample = open_bundle(bundle).client["sample"]
    with Image.open(bundle / sample["file"]) as image:
        incorrect_result = localizer.locate(np.asarray(image.resize((128, 128))))
    correct_result = forgedeploy.load(bundle, "onnxruntime").locate(bundle / sample["file"])
    assert (
        abs(correct_result.score - sample["score"])
        < sample["tolerance"]
        < abs(incorrect_result.score - sample["score"])
    )


@pytest.mark.parametrize("pooling", ["logits", "probabilities"])
@pytest.mark.parametrize("size", [20, 448])
def test_onnx_score_matches_numpy_score(size, pooling):
    tensor_type = f"float[batch,{size},{size}]"
    text = f'<ir_version: 9, opset_import: ["" : 20]> g ({tensor_type} x) => ({tensor_type} p) {{ p = Identity(x) }}'
    graph = with_score(
        onnx.parser.parse_model(text).SerializeToString(), ModelMetadata("", {}, Preprocessing(size), pooling=pooling)
    )
    probability_maps = (
        (np.random.default_rng(0).random((3, size, size)) * np.array([0.01, 1, 1.005])[:, None, None])
        .clip(0, 1)
        .astype(np.float32)
    )
    assert create_session(graph).run(["score"], {"x": probability_maps})[0] == pytest.approx(
        [compute_image_score(probability, pooling) for probability in probability_maps], abs=1e-5
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_float_nchw_export_for_deepstream_matches_pytorch(checkpoint, tmp_path, precision):
    assert (
        run_cli(
            "export", checkpoint, "--out", tmp_path / "m.onnx", "--input", "float-nchw", "--precision", precision
        ).exit_code
        == 0
    )
    input_batch = np.stack([make_image(seed, 128, 128) for seed in range(2)])
    scores = create_session(tmp_path / "m.onnx").run(
        ["score"], {"images": input_batch.transpose(0, 3, 1, 2).astype(np.float32)}
    )[0]
    assert scores == pytest.approx(
        [forgedeploy.load(checkpoint, "pytorch").locate(image).score for image in input_batch], abs=2e-3
    )
    if not isinstance(library := select_builder_library(0), str):  # Build the file with its score, as trtexec would.
        builder = library.trt.Builder(library.logger)
        network, config, profile = (
            builder.create_network(0),
            builder.create_builder_config(),
            builder.create_optimization_profile(),
        )
        assert (parser := library.trt.OnnxParser(network, library.logger)).parse((tmp_path / "m.onnx").read_bytes()), (
            parser.get_error(0)
        )
        profile.set_shape("images", *((batch, 3, 128, 128) for batch in (1, 2, 4)))
        config.add_optimization_profile(profile)
        assert network.num_outputs == 2 and builder.build_serialized_network(network, config)
