"""The request and response schemas of the HTTP API."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from forgedeploy.images.header import MAX_DIMENSION, MAX_PAGES

MAX_BATCH_IMAGES = 100

ERROR_DESCRIPTIONS = {
    400: "The upload is not one readable image, or not a multipart form",
    401: "The API key is missing or invalid",
    403: "The server has no API key, and the Host header is not a loopback name",
    408: "The upload timed out",
    413: "The upload exceeds the limit on bytes, pixels or pages",
    429: "The queue is full. Retry-After says when to try again.",
    503: "The inference backend failed or the temporary directory is full, so there is no result",
}
SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


def complete_openapi_components(components: dict[str, Any]) -> None:
    """Add to the OpenAPI `components` the security schemes and form constraints that FastAPI cannot infer."""
    components["securitySchemes"] = SECURITY_SCHEMES
    for form in (schema for name, schema in components["schemas"].items() if name.startswith("Body_")):
        form["additionalProperties"], image = False, form["properties"]["image"]
        image.get("items", image)["format"] = "binary"


class ErrorResponse(BaseModel):
    """The body of an error response."""

    detail: str = Field(description="The cause and the remedy")


def describe_error_responses(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    """Return an endpoint's `responses` argument for `status_codes`, or for all error codes if none is passed."""
    return {
        code: {"model": ErrorResponse, "description": ERROR_DESCRIPTIONS[code]}
        for code in status_codes or ERROR_DESCRIPTIONS
    }


class NoParameters(BaseModel):
    """A query string that rejects unknown parameters."""

    model_config = ConfigDict(extra="forbid")


class OutputOptions(NoParameters):
    """The query parameters that select the optional output images."""

    mask: bool = Field(False, description="Also return the mask")
    heatmap: bool = Field(False, description="Also return the probabilities")
    preview: bool = Field(False, description="Also return the decoded image")
    preview_side: int = Field(1024, ge=16, le=MAX_DIMENSION, description="The preview's maximum width and height")


class LocateOptions(OutputOptions):
    """The query parameters of /v1/locate."""

    page: int = Field(None, ge=1, le=MAX_PAGES, description="The 1-based page of a multi-page file")  # type: ignore[assignment]


class ResponseRegion(BaseModel):
    """The bounding box and pixel count of a connected region of the mask."""

    x: int
    y: int
    width: int
    height: int
    pixels: int


class LocateResponse(BaseModel):
    """The result for one image."""

    score: float = Field(description="From 0 to 1; higher is more suspicious")
    forged: bool | None = Field(description="Null if the model has no threshold")
    threshold: float | None = Field(description="A score above this is classified as forged")
    verdict: str = Field(description="How the threshold and its rates were calibrated, or why there is no threshold")
    width: int
    height: int
    marked_share: float
    regions: list[ResponseRegion]
    model: str
    sha256: str = Field(description="The SHA-256 digest of the uploaded file")
    mask: str | None = Field(None, description="A PNG in base64: 255 where forged")
    heatmap: str | None = Field(None, description="A grayscale PNG in base64: 255 × probability")
    preview: str | None = Field(None, description="A JPEG in base64: the image with EXIF orientation applied")


class BatchItem(BaseModel):
    """The result or the error for one page of one file."""

    file: int = Field(description="The 0-based index of the file in the request")
    name: str | None
    page: int | None = Field(description="The 1-based page number, for a multi-page file")
    result: LocateResponse | None
    error: str | None = Field(description="Why there is no result")


class BatchResponse(BaseModel):
    """The response of /v1/locate-many."""

    results: list[BatchItem] = Field(description="In the order of the files")
    warning: str | None = Field(description="Set if the flagged fraction far exceeds the expected false-positive rate")


class Health(BaseModel):
    """The response of /healthz and /readyz."""

    status: str
    backend: str
    precision: str


class ModelInfo(BaseModel):
    """The response of /v1/model."""

    model: str = Field(description="The model identifier that each response includes")
    network: str
    backend: str
    precision: str
    threshold: float | None = Field(description="A score above this is classified as forged")
    mask_threshold: float
    verdict: str
    card: dict[str, Any] = Field(description="The architecture, the preprocessing and the threshold's error rates")
