"""Test the exported model repository, with the real Triton Inference Server that `.ci/triton` installs."""

import io
import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image
from tritonclient.grpc import model_config_pb2 as schema
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor

import forgedeploy
from forgedeploy.export.triton_repository import write_repository
from forgedeploy.loading import open_bundle
from forgedeploy.runtime.bundle import PLAN
from tests.helpers import ROOT, read_directory

BUNDLE, MODEL_NAME = ROOT / "tests/formats/2/bundle", "dfst-unet-small"
HEADER_LENGTH = "Inference-Header-Content-Length"
ONNX_RUNTIME_STEP = """
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.session = onnxruntime.InferenceSession(args["model_repository"] + "/1/model.onnx")

    def execute(self, requests):
        return [self.run_request(request) for request in requests]

    def run_request(self, request):
        names, images = ["probability", "score"], pb_utils.get_input_tensor_by_name(request, "images").as_numpy()
        outputs = self.session.run(names, {"images": images})
        return pb_utils.InferenceResponse(list(map(pb_utils.Tensor, names, outputs)))
"""


def read_config(path):
    return text_format.Parse(path.read_text(), schema.ModelConfig())


def open_bundle_with_unloadable_plan(profiles):
    bundle = open_bundle(BUNDLE)
    bundle.add_file(PLAN, b"a plan from another TensorRT version")
    bundle.report["engines"], bundle.profiles = {PLAN: {"library": "tensorrt 10.3.0"}}, profiles
    return bundle


def replace_backend(config_path):
    """Run the model of `config_path` on ONNX Runtime in the Python backend, which is the only one in the wheel."""
    config = read_config(config_path)
    config.platform, config.backend = "", "python"
    config.ClearField("optimization"), config.ClearField("instance_group")
    config_path.write_text(text_format.MessageToString(config))


@contextmanager
def start_triton(repository, *options):
    """Start the server on `repository`, listening only on 127.0.0.1, and yield a client once all models are ready."""
    prefix = Path(os.environ["FORGEDEPLOY_TRITON"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        prefix / "tritonserver/bin/tritonserver",
        f"--backend-directory={prefix}/tritonserver/backends",
        f"--model-repository={repository}",
        *f"--http-address=127.0.0.1 --http-port={port} --allow-grpc=false --allow-metrics=false".split(),
        "--disable-auto-complete-config",  # Auto-completion would start one more interpreter for each Python model.
        *options,
    ]
    environment = {"PYTHONHOME": prefix, "PYTHONPATH": ROOT, "LD_LIBRARY_PATH": prefix / "lib"}
    log_path, deadline = repository.with_name("server.log"), time.monotonic() + 120
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v2", trust_env=False, timeout=30) as client,
    ):
        try:
            while not is_ready(client):
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()[-4000:]
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()


def is_ready(client):
    try:
        return client.get("/health/ready").is_success
    except httpx.TransportError:
        return False


def post_photos(client, contents):
    """Send the files in `contents` to the ensemble. The request's input and the response's `mask` are binary."""
    data = serialize_byte_tensor(np.array(contents, object)).item()
    photo = {"name": "photo", "shape": [len(contents), 1], "datatype": "BYTES"}
    outputs = [{"name": name, "parameters": {"binary_data": name == "mask"}} for name in ("score", "verdict", "mask")]
    header = json.dumps({"inputs": [photo | {"parameters": {"binary_data_size": len(data)}}], "outputs": outputs})
    return client.post(
        f"/models/{MODEL_NAME}-locate/infer", content=header.encode() + data, headers={HEADER_LENGTH: str(len(header))}
    )


@pytest.mark.slow
@pytest.mark.skipif("FORGEDEPLOY_TRITON" not in os.environ, reason="run `.ci/triton DIR`, and set FORGEDEPLOY_TRITON")
def test_server_loads_repository_and_matches_localizer(varied_image_paths, tmp_path, monkeypatch):
    bundle = open_bundle_with_unloadable_plan([[1, 1, 1], [2, 16, 32]])
    monkeypatch.setattr("forgedeploy.commands.export.open_bundle", lambda _: bundle)
    forgedeploy.export_triton_repository(BUNDLE, tmp_path / "exported")
    repository = tmp_path / "models"
    for name, content in read_directory(tmp_path / "exported").items():  # Copy only files, as Git and S3 do.
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_bytes(content)
    replace_backend(repository / MODEL_NAME / "config.pbtxt")
    (repository / MODEL_NAME / "1/model.py").write_text(ONNX_RUNTIME_STEP)

    with start_triton(repository) as client:
        for content in (b"junk", b""):
            response = post_photos(client, [content])
            assert response.status_code == 400 and "not a readable image" in response.json()["error"]
        response = post_photos(client, [path.read_bytes() for path in varied_image_paths])
    assert response.status_code == 200, response.text
    header_length = int(response.headers[HEADER_LENGTH])
    outputs = {output["name"]: output.get("data") for output in json.loads(response.content[:header_length])["outputs"]}
    with forgedeploy.load(BUNDLE, "onnxruntime") as localizer:
        results = list(localizer.locate_many(varied_image_paths))
    assert outputs["score"] == pytest.approx([result.score for result in results], abs=1e-4)
    assert outputs["verdict"] == [result.forged for result in results]
    for png, result in zip(deserialize_bytes_tensor(response.content[header_length:]), results, strict=True):
        assert np.mean((np.asarray(Image.open(io.BytesIO(png))) > 0) != result.mask) < 0.002


@pytest.mark.parametrize(
    ("profiles", "max_batch_size", "profile_indices"),
    [
        ([[1, 1, 1], [2, 16, 32]], 32, ["0", "1"]),
        ([[16, 16, 32], [3, 4, 4], [1, 1, 2]], 4, ["1", "2"]),
        ([[1, 1, 1], [8, 8, 8]], 1, ["0"]),
    ],
)
def test_tensorrt_config_accepts_only_batch_sizes_of_plan(tmp_path, profiles, max_batch_size, profile_indices):
    write_repository(tmp_path, open_bundle_with_unloadable_plan(profiles))
    network, ensemble = (
        read_config(tmp_path / name / "configs/tensorrt.pbtxt") for name in (MODEL_NAME, f"{MODEL_NAME}-locate")
    )
    assert (network.platform, network.instance_group[0].profile) == ("tensorrt_plan", profile_indices)
    assert network.max_batch_size == ensemble.max_batch_size == max_batch_size
    assert (tmp_path / MODEL_NAME / "1" / PLAN).exists()
    assert "tensorrt_plan" not in {read_config(path).platform for path in tmp_path.glob("*/config.pbtxt")}


def test_plan_without_batch_size_1_is_omitted(tmp_path, warnings):
    write_repository(tmp_path, open_bundle_with_unloadable_plan([[4, 8, 16]]))
    assert not [*tmp_path.rglob("*.plan"), *tmp_path.rglob("tensorrt.pbtxt")] and "batch size 1" in warnings()[0]
