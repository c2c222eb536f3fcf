"""The lineage of an imported model, from the lists and datasets that it was trained on."""

import os
import re
from pathlib import Path

from forgedeploy.data.formats import DataPaths, list_data_paths, read_dataset
from forgedeploy.data.formats.accounting import log_exclusions
from forgedeploy.data.formats.columns import get_canonical_column, parse_split_name
from forgedeploy.data.formats.file_list import SUFFIXES, read_file_list
from forgedeploy.data.formats.paths import PathResolver
from forgedeploy.data.formats.validation import validate_entries
from forgedeploy.data.samples import Sample
from forgedeploy.data.splits import Split, extend_lineage
from forgedeploy.errors import DataError
from forgedeploy.metadata import DataLineage
from forgedeploy.utils.files import read_text


def read_training_lineage(trained_on: DataPaths) -> DataLineage:
    """Return the lineage of the images in `trained_on`, which is file lists or datasets, except their test splits."""
    samples = [
        sample
        for path in list_data_paths(trained_on)
        for sample in (
            _read_training_list(path)
            if path.suffix.lower() in SUFFIXES
            else read_dataset(path, allow_unlabelled=True).samples
        )
    ]
    return extend_lineage(DataLineage(), Split([sample for sample in samples if sample.split_name != "test"], [], []))


def _read_training_list(path: Path) -> list[Sample]:
    """Return a sample for each row of the file list at `path` whose split is not `test`."""
    resolver, entries = PathResolver(), []
    for entry in read_file_list(read_text(path, "surrogateescape"), path, path.parent):
        split_cells = (cell for key, cell in entry.columns.items() if get_canonical_column(key) == "split")
        if parse_split_name(next(split_cells, ""), None) == "test":
            continue
        if entry.error:
            raise DataError(entry.error)
        # Training lists often have the mask path after the image path on each line.
        first_field_path = resolver.resolve_name(path.parent, re.split("[,\t ]", entry.name)[0])
        if not (image_path := next(filter(os.path.isfile, (entry.path, first_field_path)), None)):
            raise DataError(f"{path} lists {entry.path}, which does not exist. Paths are relative to the list.")
        entries.append(Sample(image_path, None, str(image_path)))
    samples, skipped = validate_entries(entries)
    log_exclusions(len(samples), skipped, [])
    return samples
