"""Select the samples of a dataset that a model can be evaluated on."""

from collections.abc import Sequence
from typing import NamedTuple

from forgedeploy.data.samples import Sample
from forgedeploy.data.splits import exclude_training_samples
from forgedeploy.errors import DataError
from forgedeploy.metadata import DataLineage
from forgedeploy.utils.progress import log
from forgedeploy.utils.validation import make_unknown_name_error

SPLITS = "test", "validation", "train", "all"


class Selection(NamedTuple):
    """This tuple holds the selected samples and the exclusion counts that the evaluation reports."""

    samples: list[Sample]
    counts: dict[str, int | None]


def select_eval_samples(
    samples: Sequence[Sample], lineages: Sequence[DataLineage], split: str | None, include_seen: bool
) -> Selection:
    """Return the `samples` in `split`, which defaults to `test` if any sample is in it, and otherwise to `all`.

    Unless `include_seen` is set, exclude the samples that any of `lineages` records as training or calibration data.
    """
    if split not in (None, *SPLITS):
        raise make_unknown_name_error("split", str(split), SPLITS)
    split = split or ("test" if any(sample.split_name == "test" for sample in samples) else "all")
    if not (requested := [sample for sample in samples if split in ("all", sample.split_name)]):
        raise DataError(f"No image has {split} in its split column. Choose another --split.")
    if len(requested) < len(samples):
        log.warning(
            "Evaluating the %d %s rows of %d. --split all selects every row.", len(requested), split, len(samples)
        )
    training_digests = frozenset().union(*(lineage.trained for lineage in lineages))
    merged_lineage = DataLineage(
        training_digests, dhashes=frozenset().union(*(lineage.dhashes for lineage in lineages))
    )
    not_in_training = set(requested).intersection(
        exclude_training_samples(samples, merged_lineage) if training_digests else samples
    )
    unseen = [
        sample
        for sample in requested
        if sample in not_in_training and all(lineage.threshold.isdisjoint(sample.digests) for lineage in lineages)
    ]
    if seen_count := len(requested) - len(unseen):
        message = f"{seen_count} of the {len(requested)} images were used for training or threshold calibration"
        if not (unseen or include_seen):
            raise DataError(f"{message}. Use other images, such as the run's test.csv, or pass --include-seen.")
        log.warning("%s, so %s.", message, "the metrics are optimistic" if include_seen else "they are excluded")
    counts = {
        "seen_in_training": len(requested) - len(not_in_training) if training_digests else None,
        "seen_by_threshold": len(not_in_training) - len(unseen),
        "left_out": 0 if include_seen else seen_count,
        "in_other_splits": len(samples) - len(requested),
    }
    return Selection(requested if include_seen else unseen, counts)
