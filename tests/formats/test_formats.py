"""Each numbered directory here holds checkpoints and a bundle in a released format. Never change those files."""

from pathlib import Path

import numpy as np
import pytest

import forgedeploy
from forgedeploy.metadata import DataLineage
from forgedeploy.runtime import bundle
from forgedeploy.utils import checkpoint_file

FORMAT_DIRECTORIES = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdigit())


def test_current_format_has_stored_files():
    assert int(FORMAT_DIRECTORIES[-1].name) == max(checkpoint_file.FORMAT, bundle.FORMAT)


@pytest.mark.parametrize("model", ["dfst-unet.safetensors", "fltnet.safetensors", "bundle"])
@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda path: path.name)
def test_stored_model_reproduces_recorded_outputs(directory, model):
    with np.load(directory / "answers.npz") as expected:
        result = forgedeploy.load(directory / model, "onnxruntime").locate(expected["photo"])
        np.testing.assert_allclose(result.probability, expected[model], atol=1e-4)
        top_probabilities = np.sort(result.raw, axis=None)[-round(result.raw.size / 50) :]
        assert result.score == pytest.approx(
            top_probabilities.mean() if directory.name == "1" else expected[f"{model} score"], abs=1e-4
        )
    assert result.card.verdict.photos == 40 and isinstance(result.forged, bool)


@pytest.mark.parametrize("model", ["dfst-unet.safetensors", "bundle"])
def test_format_2_preserves_data_lineage(model):
    assert forgedeploy.load(FORMAT_DIRECTORIES[1] / model).lineage == DataLineage(
        frozenset({1, 2}), frozenset({3}), frozenset({4})
    )


@pytest.mark.parametrize("model", ["dfst-unet.safetensors", "bundle"])
def test_format_3_preserves_perceptual_hashes(model):
    assert forgedeploy.load(FORMAT_DIRECTORIES[2] / model).lineage.dhashes == {bytes(range(32)), bytes(32)}


@pytest.mark.parametrize("model", ["dfst-unet.safetensors", "bundle"])
def test_format_1_does_not_report_target_rate_as_measured(model):
    metadata = forgedeploy.load(FORMAT_DIRECTORIES[0] / model).card
    assert "False alarms on other photos: not measured" in str(metadata.verdict)
    assert (metadata.preprocessing.scaling, metadata.preprocessing.min_decode_size) == ("area", None)
