"""The `data check` command reports a dataset's contents and problems before training."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from forgedeploy.data.contact_sheet import COMMAND, render_contact_sheet
from forgedeploy.data.formats import DataPaths, list_data_paths, read_dataset
from forgedeploy.data.leakage import find_leakage
from forgedeploy.data.samples import summarize_exclusions
from forgedeploy.data.splits import split_samples
from forgedeploy.errors import UsageError
from forgedeploy.utils.files import StrPath
from forgedeploy.utils.output_directory import require_writable_file, write_file


def check_data(data: DataPaths, sheet: StrPath | None = None, *, group_by: str | None = None) -> dict[str, Any]:
    """Return the sample counts, mask areas, excluded files and leakage of `data`.

    Leakage is checked between the datasets in `data` or, for a single dataset, between the splits that `train` would
    create. With `sheet`, also write a contact sheet to that JPEG file.
    """
    if sheet is not None and Path(sheet).suffix.lower() not in (".jpg", ".jpeg"):
        raise UsageError(f"The contact sheet is a JPEG, so --sheet must end in .jpg, got {sheet}.")
    if sheet is not None:
        require_writable_file(Path(sheet), COMMAND)
    datasets = {str(path): read_dataset(path, group_by=group_by) for path in list_data_paths(data)}
    samples = [sample for dataset in datasets.values() for sample in dataset.samples]
    skipped_samples = [skipped for dataset in datasets.values() for skipped in dataset.skipped]
    ignored_files = [ignored for dataset in datasets.values() for ignored in dataset.ignored]
    splits = {name: dataset.samples for name, dataset in datasets.items()}
    if len(splits) == 1:
        splits = split_samples(samples, validation=0.1, test=0.1)._asdict()
    mask_areas = [sample.forged_fraction for sample in samples if sample.mask]
    paths_by_digest = defaultdict(set)
    for sample in samples:
        paths_by_digest[sample.digest].add(sample.image)
    if sheet is not None:
        write_file(Path(sheet), COMMAND, render_contact_sheet(samples))
    return {
        "layouts": {path: layout for dataset in datasets.values() for path, layout in dataset.layouts.items()},
        "forged": len(mask_areas),
        "forged_without_masks": sum(sample.forged for sample in samples) - len(mask_areas),
        "authentic": sum(not sample.forged for sample in samples),
        "split": {name: len(split) for name, split in splits.items()} if len(datasets) == 1 else None,
        "hosts": len({sample.source_id for sample in samples}),
        "duplicate_files": sum(len(paths) - 1 for paths in paths_by_digest.values()),
        "mask_area": dict(
            zip(("least", "median", "most"), np.percentile(mask_areas, (0, 50, 100)).tolist(), strict=True)
        )
        if mask_areas
        else None,
        "masks_over_half": sum(area > 0.5 for area in mask_areas),
        **summarize_exclusions(skipped_samples, ignored_files),
        "leaks": find_leakage(splits),
        "sheet": sheet and str(sheet),
    }
