"""Train/validation/test splits that never separate samples of one source image, identical files or near-duplicates."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from forgedeploy.data.near_duplicates import cluster_near_duplicates
from forgedeploy.data.perceptual_hash import find_near_duplicates
from forgedeploy.data.samples import Sample, collect_digests
from forgedeploy.errors import DataError
from forgedeploy.metadata import DataLineage
from forgedeploy.utils.files import hash_json
from forgedeploy.utils.progress import log

_MIN_OVERSIZED_GROUP_SIZE = 21
_EMPTY_LINEAGE = DataLineage()


class Split(NamedTuple):
    """The samples of the training, validation and test sets."""

    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]


class _UnionFind:
    """A disjoint-set forest over hashable keys."""

    def __init__(self) -> None:
        self._parent: dict[object, object] = {}

    def find_root(self, key: object) -> object:
        while (parent := self._parent.setdefault(key, key)) != key:
            self._parent[key] = key = self._parent[parent]
        return key

    def merge(self, first: object, second: object) -> None:
        self._parent[self.find_root(first)] = self.find_root(second)


def group_related_samples(samples: Sequence[Sample], seed: int = 0) -> list[list[Sample]]:
    """Group `samples` that have the same source image, `group` or digest, or are near-duplicates.

    The order of the groups depends only on the file contents and `seed`.
    """
    union_find = _UnionFind()
    for sample in samples:
        for key in (*sample.digests, *[("group", sample.group)] * bool(sample.group)):
            union_find.merge(sample.source_id, key)
    for first_sample, *duplicates in cluster_near_duplicates(samples).clusters:
        for duplicate in duplicates:
            union_find.merge(duplicate.source_id, first_sample.source_id)
    groups = defaultdict(list)
    for sample in samples:
        groups[union_find.find_root(sample.source_id)].append(sample)
    return sorted(groups.values(), key=lambda group: hash_json([seed, min(sample.digest for sample in group)]))


def _find_training_samples(samples: Sequence[Sample], lineage: DataLineage) -> set[Sample]:
    """Return the `samples` that match a training image of `lineage`, by digest or by perceptual hash."""
    candidates = [sample for sample in samples if lineage.trained.isdisjoint(sample.digests)]
    matches = find_near_duplicates(list(lineage.dhashes), [sample.dhash for sample in candidates])
    return set(samples).difference(candidates).union(candidates[index] for index, _ in matches)


def _apply_split_column(groups: list[list[Sample]], training_samples: set[Sample]) -> Split:
    """Assign the samples in `groups` by their `split_name`.

    A sample without one goes to the last of train, validation and test that another sample of its group names.
    """
    split, conflicting_count, excluded_count = Split([], [], []), 0, 0
    split_names_by_group: dict[str, set[str]] = defaultdict(set)
    for group in groups:
        assigned_names = [name for name in Split._fields if any(sample.split_name == name for sample in group)]
        conflicting_count += len(assigned_names) > 1
        is_trained_on = not training_samples.isdisjoint(group)
        for sample in group:
            split_names_by_group[sample.group].add(name := sample.split_name or assigned_names[-1])
            if is_trained_on and name != "train":
                excluded_count += 1
            else:
                getattr(split, name).append(sample)
    if conflicting_groups := [group for group, names in split_names_by_group.items() if group and len(names) > 1]:
        raise DataError(
            f"The split column assigns the group {conflicting_groups[0]!r} to multiple splits. "
            "Correct the column, or omit --group-by."
        )
    if conflicting_count:
        log.warning(
            "The data assigns %d images, or their near-duplicates, to multiple splits. `data check` lists them.",
            conflicting_count,
        )
    if excluded_count:
        log.warning("Excluded %d held-out images, because the initial checkpoint was trained on them.", excluded_count)
    return split


def split_samples(
    samples: Sequence[Sample],
    validation: float,
    test: float = 0.0,
    seed: int = 0,
    lineage: DataLineage = _EMPTY_LINEAGE,
) -> Split:
    """Split `samples`, holding out the fractions `validation` and `test` of each class.

    The classes are the forgeries, and the authentic images that are unrelated to any forgery. No sample related to a
    training image of `lineage` is held out. A split column overrides the fractions; if it assigns no validation rows,
    they are taken from its training rows.
    """
    groups, training_samples = group_related_samples(samples, seed), _find_training_samples(samples, lineage)
    if template_samples := cluster_near_duplicates(samples).template_samples:
        log.warning(
            "%d of the %d images have a common template, so the perceptual hash cannot identify their copies. "
            "Name each image's source in a manifest's `host` column, or pass --group-by.",
            len(template_samples),
            len(samples),
        )
    holdout_flags = [any(sample.split_name in ("validation", "test") for sample in group) for group in groups]
    split = _apply_split_column(
        [group for group, is_holdout in zip(groups, holdout_flags, strict=True) if is_holdout], training_samples
    )
    groups = [group for group, is_holdout in zip(groups, holdout_flags, strict=True) if not is_holdout]
    validation, test = validation * (not split.validation), test * (not any(sample.split_name for sample in samples))
    oversized_size = max(_MIN_OVERSIZED_GROUP_SIZE, max(validation, test) * len(samples) + 1)
    for forged in (True, False):
        class_groups = [group for group in groups if any(sample.forged for sample in group) == forged]
        training_groups = [group for group in class_groups if not training_samples.isdisjoint(group)]
        queue = [group for group in class_groups if training_samples.isdisjoint(group)]
        # A group that exceeds a whole held-out set would dominate its metrics, so it is trained on if others remain.
        if len(small_groups := [group for group in queue if len(group) < oversized_size]) > 2:
            training_groups += [group for group in queue if len(group) >= oversized_size]
            queue = small_groups
        sample_count = sum(sample.forged == forged for group in queue for sample in group)
        for subset, fraction in ((split.test, test), (split.validation, validation)):
            remaining_count = max(1, round(fraction * sample_count)) if fraction else 0
            while remaining_count > 0 and len(queue) > (not training_groups):
                subset.extend(group := queue.pop())
                remaining_count -= sum(sample.forged == forged for sample in group)
        split.train.extend(sample for group in training_groups + queue for sample in group)
    return split


def exclude_training_samples(samples: Sequence[Sample], lineage: DataLineage) -> list[Sample]:
    """Return the `samples` whose group contains no training image of `lineage`, nor a near-duplicate of one."""
    training_samples = _find_training_samples(samples, lineage)
    return [
        sample for group in group_related_samples(samples) if training_samples.isdisjoint(group) for sample in group
    ]


def extend_lineage(lineage: DataLineage, split: Split) -> DataLineage:
    """Return the lineage of a model that starts from one with `lineage`, and is trained on `split`.

    The hashes of a template's images are omitted, because every new image of that template would match them.
    """
    template_samples = cluster_near_duplicates([sample for subset in split for sample in subset]).template_samples
    return DataLineage(
        trained=lineage.trained | collect_digests(split.train),
        reserved=collect_digests(split.test),
        dhashes=lineage.dhashes | {sample.dhash for sample in set(split.train).difference(template_samples)},
    )
