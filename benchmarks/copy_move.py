"""Measure the copy-move detector's false alarms, detection rate, pixel F1 and CPU time.

OMP_NUM_THREADS=1 python -m benchmarks.copy_move PHOTOS/... [--casia CASIA1/] [--half steering] [--fit]

PHOTOS are directories of authentic photos. They are scored as they are, with benign edits, and with synthetic
copy-moves. Choices are made on the steering half, and the other is only ever reported. `--fit` also prints new weights
for copy_move/scoring.py and their threshold. CASIA never enters that fit, because its licence is for research only.
"""

import argparse
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.casia import HALVES, get_half
from benchmarks.copy_move_forgeries import POSTPROCESSING, TRANSFORM_KINDS, forge_copy_move
from benchmarks.targets import Targets
from forgedeploy.cli.terminal import print_table
from forgedeploy.copy_move import DEFAULT_THRESHOLD, WORKING_SIZE, find_copy_moves
from forgedeploy.copy_move.evidence import CopyEvidence
from forgedeploy.data.benign_edits import BENIGN_EDITS
from forgedeploy.data.distortions import apply_jpeg_compression
from forgedeploy.data.formats import read_dataset
from forgedeploy.errors import ImageError
from forgedeploy.evaluation.metrics import compute_mean_interval, compute_rate
from forgedeploy.images.decode import read_image
from forgedeploy.images.discovery import find_images_recursive
from forgedeploy.images.masks import read_mask

_EDIT_NAMES = "camera stamp", "watermark", "caption", "markup", "margins", "shaped crop"
_CROP_COUNT = 8
_FALSE_ALARM_RATE = 0.02
_CASIA_FORGERIES = "CASIA copy-moves (F1 on the copy alone)"


class Case(NamedTuple):
    """A grayscale image, the table rows that it counts in, and its mask if it is forged."""

    groups: tuple[str, ...]
    image: np.ndarray
    mask: np.ndarray | None = None


class Measurement(NamedTuple):
    groups: tuple[str, ...]
    is_forged: bool
    is_flagged: bool
    pixel_f1: float
    milliseconds: float
    candidates: list[tuple[CopyEvidence, float]]
    """The evidence of each copy-move that was found, with the fraction of its pixels that are forged."""


def _convert_to_grayscale(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _make_forged_case(rng: np.random.Generator, image: np.ndarray) -> Case:
    kind, postprocessing = str(rng.choice(TRANSFORM_KINDS)), str(rng.choice(list(POSTPROCESSING)))
    forged, mask = forge_copy_move(rng, _convert_to_grayscale(image), kind)
    groups = "Synthetic copy-moves", f"Synthetic copy-moves, {kind}", f"Synthetic copy-moves, then {postprocessing}"
    return Case(groups, POSTPROCESSING[postprocessing](rng, forged), mask)


def _make_edited_case(rng: np.random.Generator, image: np.ndarray) -> Case:
    edit, _ = BENIGN_EDITS[rng.choice(_EDIT_NAMES)]
    edited, _ = edit(rng, image, np.zeros(image.shape[:2], np.uint8))
    edited = apply_jpeg_compression(edited, int(rng.integers(70, 101)))
    return Case(("Authentic, with text, markup or margins",), _convert_to_grayscale(edited))


def generate_photo_cases(directory: Path, half: str) -> Iterator[Case]:
    """Yield the cases made from the photos in `half` of `directory`. A camera's original also gives several crops."""
    for path in find_images_recursive(directory):
        digest = hashlib.sha256(path.name.encode()).digest()
        if HALVES[digest[0] % 2] != half:
            continue
        try:
            image = read_image(path, 2 * WORKING_SIZE)
        except ImageError as error:
            print(f"Skipped: {error}")
            continue
        rng = np.random.default_rng(list(digest))
        yield Case(("Authentic", f"Authentic, {directory.name}"), _convert_to_grayscale(image))
        if min(image.shape[:2]) < 2 * WORKING_SIZE:
            yield (_make_forged_case if rng.random() < 0.5 else _make_edited_case)(rng, image)
            continue
        for index in range(_CROP_COUNT):
            size = int(min(image.shape[:2]) * rng.uniform(0.5, 1))
            top, left = rng.integers(np.subtract(image.shape[:2], size - 1))
            output_size = min(size, int(rng.choice([512, 512, 880])))
            crop = image[top : top + size, left : left + size]
            crop = cv2.resize(crop, (output_size, output_size), interpolation=cv2.INTER_AREA)
            yield _make_forged_case(rng, crop)
            if index < len(POSTPROCESSING):
                postprocess = list(POSTPROCESSING.values())[index]
                yield Case(("Authentic, postprocessed crops",), postprocess(rng, _convert_to_grayscale(crop)))
            elif index % 2:
                yield _make_edited_case(rng, crop)


def generate_casia_cases(directory: Path, half: str) -> Iterator[Case]:
    """Yield the authentic images and copy-moves in `half` of CASIA v1."""
    for sample in read_dataset(directory).samples:
        if get_half(sample) == half and (not sample.mask or sample.mask.parent.name == "CM"):
            image = _convert_to_grayscale(read_image(sample.image))
            if sample.mask:
                yield Case((_CASIA_FORGERIES,), image, read_mask(sample.mask, sample.image, sample.mask_encoding))
            else:
                yield Case(("Authentic", "Authentic, CASIA"), image)


def generate_stress_cases() -> Iterator[Case]:
    """Yield the images that cost the most: noise has the most keypoints, and tilings the most matches and pixels."""
    rng = np.random.default_rng(0)
    for tile_size, count in (512, 1), (256, 2), (64, 8), (16, 32), (1024, 4):
        tile = cv2.GaussianBlur(rng.integers(0, 256, (tile_size, tile_size), np.uint8), (0, 0), 1)
        yield Case((), np.tile(tile, (count, count)))


def measure_case(case: Case, threshold: float) -> Measurement:
    """Run the detector on `case`, and count the copy-moves whose score exceeds `threshold`."""
    start = time.process_time()
    copy_moves = find_copy_moves(case.image)
    milliseconds = 1000 * (time.process_time() - start)
    expected = np.zeros(case.image.shape, bool) if case.mask is None else case.mask
    predicted, candidates = np.zeros_like(expected), []
    for copy_move in copy_moves:
        masks = [
            cv2.resize(mask.view(np.uint8), expected.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
            for mask in (copy_move.source_mask, copy_move.target_mask)
        ]
        # CASIA marks only the pasted region, and the detector cannot tell which of the two that is.
        is_single_region = _CASIA_FORGERIES in case.groups
        mask = max(masks, key=lambda mask: (mask & expected).sum()) if is_single_region else masks[0] | masks[1]
        candidates.append((copy_move.evidence, (mask & expected).sum() / max(mask.sum(), 1)))
        predicted |= mask & (copy_move.score > threshold)
    pixel_f1 = 2 * (predicted & expected).sum() / max(predicted.sum() + expected.sum(), 1)
    return Measurement(case.groups, case.mask is not None, bool(predicted.any()), pixel_f1, milliseconds, candidates)


def _format_mean(values: list[float]) -> str:
    interval = compute_mean_interval(values)
    return f"{np.mean(values):.2f} ({interval[0]:.2f} to {interval[1]:.2f})" if interval else ""


def print_measurements(measurements: list[Measurement]) -> None:
    """Print one row for each group of `measurements`, with 95% intervals."""
    rows = [["Images", "Count", "Flagged", "Pixel F1", "Pixel F1 if flagged"]]
    for group in sorted({group for measurement in measurements for group in measurement.groups}):
        members = [measurement for measurement in measurements if group in measurement.groups]
        rate, forged = compute_rate([each.is_flagged for each in members]), [each for each in members if each.is_forged]
        rows.append(
            [
                group,
                str(len(members)),
                f"{rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%})",
                _format_mean([each.pixel_f1 for each in forged]),
                _format_mean([each.pixel_f1 for each in forged if each.is_flagged]),
            ]
        )
    print_table(rows)


def fit_weights(measurements: list[Measurement]) -> None:
    """Print the logistic regression of correct copy-moves against those in authentic images, and its threshold."""
    examples = [
        (evidence, each.is_forged)
        for each in measurements
        for evidence, precision in each.candidates
        if precision > 0.5 or not each.is_forged
    ]
    model = LogisticRegression(max_iter=5000).fit(*map(np.array, zip(*examples, strict=True)))
    authentic_scores = [
        model.predict_proba([evidence for evidence, _ in each.candidates])[:, 1].max() if each.candidates else 0
        for each in measurements
        if not each.is_forged
    ]
    print(CopyEvidence(*model.coef_[0].round(2).tolist()), f"intercept {model.intercept_[0]:.2f}")
    print(f"threshold {np.quantile(authentic_scores, 1 - _FALSE_ALARM_RATE):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--casia", type=Path)
    parser.add_argument("--half", choices=HALVES, default="reported")
    parser.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    if arguments.fit and arguments.half != "steering":
        parser.error("--fit needs --half steering, so that the reported half stays held out.")
    targets = Targets()
    cv2.setNumThreads(1)
    measurements = [
        measure_case(case, arguments.threshold)
        for directory in arguments.photos
        for case in generate_photo_cases(directory, arguments.half)
    ]
    if arguments.fit:
        fit_weights(measurements)
    if arguments.casia:
        cases = generate_casia_cases(arguments.casia, arguments.half)
        measurements += [measure_case(case, arguments.threshold) for case in cases]
    print_measurements(measurements)
    milliseconds = [each.milliseconds for each in measurements]
    stress_milliseconds = [measure_case(case, 1).milliseconds for case in generate_stress_cases()]
    print(f"CPU ms: mean {_format_mean(milliseconds)}, maximum {max(milliseconds):.0f}")
    print(f"CPU ms on noise and tilings: {np.round(stress_milliseconds).tolist()}")
    forged = [each for each in measurements if each.is_forged]
    false_alarm_rate = np.mean([each.is_flagged for each in measurements if not each.is_forged])
    targets.check_maximum("false alarms", false_alarm_rate, _FALSE_ALARM_RATE)
    targets.check_minimum("copy-moves caught", np.mean([each.is_flagged for each in forged]), 0.85)
    targets.check_minimum("pixel F1", np.mean([each.pixel_f1 for each in forged]), 0.75)
    targets.check_maximum("CPU ms, 95th percentile", np.percentile(milliseconds, 95), 80)
    targets.exit()


if __name__ == "__main__":
    main()
