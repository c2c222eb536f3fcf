import hashlib
import io
import json
import subprocess
import sys

import httpx
import pytest
from PIL import Image

from forgedeploy.cli import main
from forgedeploy.images import render
from tests.helpers import make_image

JPEG_BYTES = render.encode_jpeg(make_image())


def create_client(url, **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=30, **options)


def test_options_have_environment_variables_and_requests_are_logged(start_server, bundle, localizer, tmp_path):
    assert all(parameter.envvar for parameter in main.commands["serve"].params)
    environment = {
        "FORGEDEPLOY_API_KEY": "sesame",
        "FORGEDEPLOY_BACKEND": "onnxruntime",
        "FORGEDEPLOY_MAX_UPLOAD_MB": "1",
    }
    with (
        (tmp_path / "log").open("w") as log_file,
        start_server(environment=environment, stdout=log_file) as (process, url),
        create_client(url) as client,
    ):
        auth_headers, files = {"X-API-Key": "sesame"}, {"image": ("secret name.jpg", JPEG_BYTES)}
        responses = [
            client.post("/v1/locate", files=files, headers=auth_headers | {"X-Request-ID": 'claim "7"'}),
            client.post("/v1/locate", files=files, headers={"X-Request-ID": "x" * 500}),
            client.post("/v1/locate", files={"image": bytes(1_100_000)}, headers=auth_headers),
            client.post("/v1/locate-many", files=files, headers=auth_headers),
            client.get("/readyz"),
            client.post("/v1/locate", files={"image": b"junk"}, headers=auth_headers),
        ]
        process.terminate()
        process.wait(30)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert (
        [line["status"] for line in lines]
        == [response.status_code for response in responses]
        == [200, 401, 413, 200, 200, 400]
    )
    assert [line["request_id"] for line in lines] == [response.headers["x-request-id"] for response in responses]
    assert lines[0]["request_id"] == 'claim "7"' and len(lines[1]["request_id"]) == 32
    expected_fields = {"sha256": hashlib.sha256(JPEG_BYTES).hexdigest(), "score": responses[0].json()["score"]}
    assert expected_fields.items() <= lines[0].items() and expected_fields.items() <= lines[3]["photos"][0].items()
    assert lines[5]["sha256"] == hashlib.sha256(b"junk").hexdigest()
    assert all(line["model"] == localizer.identity and line["duration_ms"] >= 0 for line in lines)
    assert responses[4].json()["backend"] == "onnxruntime" and not {"secret", "sesame"} & set(str(lines).split("'"))
    assert "secret" not in str(lines) and max(len(str(line)) for line in lines) < 500


def test_model_endpoint_returns_identity_and_threshold(url, localizer):
    with create_client(url) as client:
        model_info, response = (
            client.get("/v1/model").json(),
            client.post("/v1/locate", files={"image": JPEG_BYTES}).json(),
        )
    assert model_info["threshold"] == response["threshold"] == localizer.card.verdict.threshold
    assert model_info["model"] == response["model"] and model_info["card"]["preprocessing"]["size"] == 128


@pytest.mark.parametrize("path", ["/v1/locate", "/v1/locate-many"])
def test_unknown_parameters_return_422(url, path):
    with create_client(url) as client:
        for request_options in ({"params": {"threshold": 0.1}}, {"data": {"threshold": "0.1"}}):
            response = client.post(path, files={"image": JPEG_BYTES}, **request_options)
            assert response.status_code == 422 and "threshold" in response.text
        assert client.get("/v1/model?verbose=1").status_code == 422


def test_locate_many_returns_one_item_per_page(url, localizer):
    Image.fromarray(make_image(1)).save(
        tiff := io.BytesIO(), "TIFF", save_all=True, append_images=[Image.fromarray(make_image(2))]
    )
    files = [("image", pair) for pair in (("a.jpg", JPEG_BYTES), ("b.jpg", b"junk"), ("c.tif", tiff.getvalue()))]
    with create_client(url) as client:
        results = client.post("/v1/locate-many", files=files).json()["results"]
        assert client.post("/v1/locate-many", files=[("image", ("a", b"x"))] * 101).status_code == 422
    assert [(item["file"], item["name"], item["page"]) for item in results] == [
        (0, "a.jpg", None),
        (1, "b.jpg", None),
        (2, "c.tif", 1),
        (2, "c.tif", 2),
    ]
    assert results.pop(1)["error"].endswith("HEIF.")
    assert [item["result"]["score"] for item in results] == [
        localizer.locate(source).score for source in (JPEG_BYTES, make_image(1), make_image(2))
    ]


def test_api_conforms_to_openapi_schema(start_server, tmp_path):
    with start_server("--api-key", "sesame") as (_, url):
        schema = httpx.get(f"{url}/openapi.json", trust_env=False).json()
        # Random bytes satisfy the schema but are not an image, so 400 is a valid response.
        (tmp_path / "schemathesis.toml").write_text(
            '[checks.positive_data_acceptance]\nexpected-statuses = ["2xx", 400]\n'
        )
        options = f"run {url}/openapi.json --checks all --max-examples 15 --seed 1 --generation-database none".split()
        command = [sys.executable, "-m", "schemathesis.cli", *options, "--header", "Authorization: Bearer sesame"]
        completed_process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert completed_process.returncode == 0 and "6 selected" in completed_process.stdout, (
        completed_process.stdout[-4000:] + completed_process.stderr[-1000:]
    )
    operation = schema["paths"]["/v1/locate"]["post"]
    assert set(operation["responses"]) == {"200", "400", "401", "403", "408", "413", "422", "429", "503"}
    assert [*operation["security"][0], *operation["security"][1]] == list(schema["components"]["securitySchemes"])
