"""Detection of data leakage between splits or between datasets."""

from itertools import combinations

from forgedeploy.data.perceptual_hash import find_near_duplicates
from forgedeploy.data.samples import Sample
from forgedeploy.utils.files import escape_filename


def find_leakage(subsets: dict[str, list[Sample]]) -> list[dict[str, str]]:
    """Compare each pair of the named `subsets`, and return a record for each sample that matches one in the other.

    Samples match by file digest, source image or perceptual hash. The first of these that applies is the `reason`.
    """
    leaks = []
    for first, second in combinations(subsets, 2):
        samples_by_digest, samples_by_source_id = (
            {getattr(sample, key): sample for sample in subsets[first]} for key in ("digest", "source_id")
        )
        first_hashes, second_hashes = ([sample.dhash for sample in subsets[name]] for name in (first, second))
        near_duplicates = {
            index: subsets[first][duplicate_indices[0]]
            for index, duplicate_indices in find_near_duplicates(first_hashes, second_hashes)
        }
        for index, sample in enumerate(subsets[second]):
            matches = {
                "the same file": samples_by_digest.get(sample.digest),
                "the same host": samples_by_source_id.get(sample.source_id),
                "looks alike": near_duplicates.get(index),
            }
            for reason, matched_sample in matches.items():
                if matched_sample:
                    paths = {"image": escape_filename(sample.image), "other": escape_filename(matched_sample.image)}
                    leaks.append({"between": f"{first} and {second}", "reason": reason} | paths)
                    break
    return leaks
