"""Clusters of near-duplicate samples, and the datasets in which the perceptual hash cannot identify an image."""

from collections.abc import Sequence
from typing import NamedTuple

from forgedeploy.data.perceptual_hash import NEAR_DUPLICATE_DISTANCE, cluster_hashes
from forgedeploy.data.samples import Sample

_COPY_DISTANCE = 6
"""The Hamming distance that links copies among the images of one template."""
_LARGE_CLUSTER_SOURCE_COUNT, _LARGE_CLUSTER_SOURCE_FRACTION = 20, 0.1
_MIN_TEMPLATE_SOURCE_FRACTION = 0.8


class NearDuplicates(NamedTuple):
    """The result of `cluster_near_duplicates`."""

    clusters: list[list[Sample]]
    template_samples: list[Sample]
    """The samples whose hash describes a template that most of the dataset has in common, and not the image."""


def _count_sources(samples: Sequence[Sample]) -> int:
    return len({sample.source_id for sample in samples})


def cluster_near_duplicates(samples: Sequence[Sample]) -> NearDuplicates:
    """Return the clusters of near-duplicates in `samples`, of any size.

    If large clusters contain over `_MIN_TEMPLATE_SOURCE_FRACTION` of the source images, the dataset consists of a
    template, as scans of one form do, and no split could avoid it. Only copies are then linked within those clusters.
    """
    source_count = _count_sources(samples)
    max_small_size = max(_LARGE_CLUSTER_SOURCE_COUNT, _LARGE_CLUSTER_SOURCE_FRACTION * source_count)
    clusters: list[list[Sample]] = []
    template_samples: list[Sample] = []
    candidates = sorted(samples, key=lambda sample: sample.dhash)
    for max_distance in (NEAR_DUPLICATE_DISTANCE, _COPY_DISTANCE):
        large_clusters: list[list[Sample]] = []
        for indices in cluster_hashes(tuple(sample.dhash for sample in candidates), max_distance):
            cluster = [candidates[index] for index in indices]
            (large_clusters if _count_sources(cluster) > max_small_size else clusters).append(cluster)
        candidates = [sample for cluster in large_clusters for sample in cluster]
        if _count_sources(candidates) <= _MIN_TEMPLATE_SOURCE_FRACTION * source_count:
            return NearDuplicates(clusters + large_clusters, template_samples)
        template_samples = template_samples or candidates
    return NearDuplicates(clusters, template_samples)
