"""Evaluate a model on held-out images of CASIA v1: overall, by forgery type, and after recompression at JPEG 70.

python -m benchmarks.casia starter CASIA1/ [--half steering]
python -m benchmarks.casia runs/dfst CASIA1/

A model that was not trained on CASIA is scored on one half. Choices are made on the steering half, and the other is
only ever reported. A run that trained on CASIA is scored on all of its held-out images.
"""

import argparse
import hashlib
from dataclasses import replace

import forgedeploy
from benchmarks.targets import Targets
from forgedeploy.cli.terminal import print_table
from forgedeploy.data.distortions import DISTORTIONS
from forgedeploy.data.eval_samples import from_samples
from forgedeploy.data.formats import read_dataset
from forgedeploy.data.samples import Sample
from forgedeploy.data.splits import exclude_training_samples
from forgedeploy.evaluation.scoring import SampleResult, score_samples, split_image_scores, summarize_results
from forgedeploy.evaluation.tables import make_comparison_table
from forgedeploy.evaluation.threshold_calibration import fit_threshold, measure_error_rates
from forgedeploy.metadata import DataLineage, Rate

HALVES = "steering", "reported"


def get_half(sample: Sample) -> str:
    """Return the half that `sample` belongs to, from a hash of its source image's name, such as ani0042."""
    return HALVES[hashlib.sha256(sample.source_id.removeprefix("CASIA:").encode()).digest()[0] % 2]


def exclude_calibration_verdicts(
    results: list[SampleResult], samples: list[Sample], lineage: DataLineage
) -> list[SampleResult]:
    """Return `results` without the verdicts of the `samples` that set the threshold, according to `lineage`."""
    pairs = zip(results, samples, strict=True)
    return [
        replace(result, predicted_forged=None) if sample.digest in lineage.threshold else result
        for result, sample in pairs
    ]


def compute_detection_rate(false_alarm_rate: float, results: list[SampleResult]) -> Rate:
    """Return the detection rate at `false_alarm_rate`, with a threshold fitted to the authentic images in `results`.

    The model's own threshold is ignored, so that a low one gains nothing.
    """
    threshold = fit_threshold(split_image_scores(results)[1], false_alarm_rate, "")
    detection_rate = measure_error_rates(
        threshold, [result for result in results if result.sample.forged], ""
    ).detection_rate
    assert detection_rate, threshold.reason
    return detection_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--half", choices=HALVES, default="reported")
    arguments, targets = parser.parse_args(), Targets()
    localizer, all_samples = forgedeploy.load(arguments.model), read_dataset(arguments.data).samples
    samples = exclude_training_samples(all_samples, localizer.lineage)
    # Only exact copies count here, so that one chance near-duplicate cannot change the protocol.
    is_trained_on_casia = any(sample.digest in localizer.lineage.trained for sample in all_samples)
    if not is_trained_on_casia:
        samples = [sample for sample in samples if get_half(sample) == arguments.half]
    original_results, recompressed_results = (
        exclude_calibration_verdicts(
            score_samples(localizer, from_samples(samples), distortion=distortion), samples, localizer.lineage
        )
        for distortion in (None, DISTORTIONS["jpeg 70"])
    )
    groups = {"All": original_results}
    for name, directory_name in (("Splices", "Sp"), ("Copy-moves", "CM")):
        pairs = zip(original_results, samples, strict=True)
        groups[name] = [
            result for result, sample in pairs if not sample.mask or sample.mask.parent.name == directory_name
        ]
    groups["All, saved again at JPEG 70"] = recompressed_results
    if is_trained_on_casia:  # The steering half chose the recipe of the starter, which a run may be initialized from.
        pairs = zip(original_results, samples, strict=True)
        groups["All in the reported half"] = [result for result, sample in pairs if get_half(sample) == "reported"]
    summaries = {name: summarize_results(results, intervals=True) for name, results in groups.items()}
    print_table(make_comparison_table("", "Forgeries", summaries).rows)
    detection_rates = {name: compute_detection_rate(0.05, results) for name, results in groups.items()}
    for name, rate in detection_rates.items():
        print(f"{name}: {rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%}) caught at 5% false alarms")
    targets.check_minimum("pixel F1", summaries["All"]["pixel_f1"], 0.5 if is_trained_on_casia else 0.42)
    if is_trained_on_casia:
        targets.check_minimum("image AUC", summaries["All"]["image_auc"], 0.8)
        targets.check_minimum("forgeries caught at 5% false alarms", detection_rates["All"].value, 0.25)
    else:
        targets.check_minimum("pixel AUC", summaries["All"]["pixel_auc"], 0.88)
        targets.check_minimum("image AUC on splices", summaries["Splices"]["image_auc"], 0.88)
        targets.check_minimum("forgeries caught", summaries["All"]["detection_rate"]["value"], 0.3)
    targets.exit()


if __name__ == "__main__":
    main()
