"""Readers for public datasets as extracted from their archives. Each yields nothing for any other layout."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from forgedeploy.data.formats.pairing import find_child_path, make_entry_if_present, pair_images_with_masks
from forgedeploy.data.samples import AnnotationFile, DatasetEntry, ReaderEntry, Sample
from forgedeploy.images.discovery import find_images_recursive, list_images


def _map_stems_to_paths(directory: Path | None) -> dict[str, Path]:
    return {path.stem.lower(): path for path in list_images(directory)} if directory else {}


def _get_casia_source_id(path: Path) -> str:
    """Return an ID such as `ani0042`: from `Au_ani_0042`, field 5 of `Sp_…` (v1), or field 6 of `Tp_…` (v2)."""
    fields = path.stem.lower().split("_")
    if fields[0] == "au":
        return "".join(fields[1:3])
    field_index = 5 if fields[0] == "tp" else 4
    return fields[field_index] if len(fields) > field_index else path.stem


def _get_casia_stem(path: Path) -> str:
    return re.sub(r"_gt\d*$", "", path.stem)


def _get_casia_image_id(path: Path) -> str:
    return re.split(r"[_.]", _get_casia_stem(path))[-1]


def read_casia(directory: Path) -> Iterator[ReaderEntry]:
    """Yield the entries of CASIA v1 or v2. Many masks are misnamed, and those are paired by their trailing ID."""
    forged_directory, authentic_directory = (
        find_child_path(directory, "Tp", "Sp", "Modified Tp"),
        find_child_path(directory, "Au"),
    )
    if not forged_directory:
        return
    v2_mask_names = "CASIA 2 Groundtruth", "CASIA2.0_Groundtruth"
    # The masks are a separate download, and are often extracted into a sibling of the dataset directory.
    sibling_names = v2_mask_names if forged_directory.name.lower() == "tp" else ("CASIA 1.0 groundtruth",)
    mask_directory = find_child_path(directory, "CASIA 1.0 groundtruth", *v2_mask_names, "Gt") or find_child_path(
        directory.resolve().parent, *sibling_names
    )
    if not (authentic_directory or mask_directory):
        return
    images = [
        *find_images_recursive(forged_directory),
        *(
            find_images_recursive(copy_move_directory)
            if (copy_move_directory := find_child_path(directory, "CM"))
            else ()
        ),
    ]
    yield from pair_images_with_masks(
        images,
        find_images_recursive(mask_directory) if mask_directory else (),
        (_get_casia_stem, _get_casia_image_id),
        _get_casia_source_id,
    )
    if authentic_directory:
        yield from (
            Sample(image_path, None, _get_casia_source_id(image_path))
            for image_path in find_images_recursive(authentic_directory)
        )


def read_columbia(directory: Path) -> Iterator[DatasetEntry]:
    """Yield the entries of Columbia, whose edge masks mark the spliced region in green."""

    def list_dataset_images(subdirectory: Path | None) -> list[Path]:
        return (
            [path for path in list_images(subdirectory) if not re.search("_old|_edgemask", path.stem)]
            if subdirectory
            else []
        )

    if not (spliced_directory := find_child_path(directory, "4cam_splc")):
        return
    masks = _map_stems_to_paths(find_child_path(spliced_directory, "edgemask"))
    for image in list_dataset_images(spliced_directory):
        entry = make_entry_if_present(image, masks.get(f"{image.stem}_edgemask".lower()), image.stem)
        yield replace(entry, mask_encoding="green") if isinstance(entry, Sample) else entry
    yield from (
        Sample(image_path, None, image_path.stem)
        for image_path in list_dataset_images(find_child_path(directory, "4cam_auth"))
    )


def read_coverage(directory: Path) -> Iterator[DatasetEntry]:
    """Yield the entries of COVERAGE, where `1t` is the forgery of `1` and has the mask `1forged`."""
    masks = _map_stems_to_paths(find_child_path(directory, "mask"))
    if not any(re.fullmatch(r"\d+forged", stem) for stem in masks):
        return
    for stem, image in _map_stems_to_paths(find_child_path(directory, "image")).items():
        if match := re.fullmatch(r"(\d+)(t?)", stem):
            source_id = f"coverage{match[1]}"
            yield (
                make_entry_if_present(image, masks.get(f"{match[1]}forged"), source_id)
                if match[2]
                else Sample(image, None, source_id)
            )


def read_comofod(directory: Path) -> Iterator[DatasetEntry]:
    """Yield the entries of CoMoFoD. Post-processed variants such as `001_F_JC1` all use the mask `001_B`."""
    files = _map_stems_to_paths(directory)
    if not any(re.fullmatch(r"\d{3}_b", stem) for stem in files):
        return
    for stem, image in files.items():
        if match := re.fullmatch(r"(\d{3})_([fo])(_\w+)?", stem):
            source_id = f"comofod{match[1]}"
            yield (
                make_entry_if_present(image, files.get(f"{match[1]}_b"), source_id)
                if match[2] == "f"
                else Sample(image, None, source_id)
            )


def read_imd2020(directory: Path) -> Iterator[DatasetEntry]:
    """Yield the entries of IMD2020. An original is named after its directory, or by a number in z1, z2 and so on."""
    originals = directory.glob("*/*_orig.*")
    case_directories = {
        path.parent
        for path in originals
        if path.stem == f"{path.parent.name}_orig" or re.fullmatch(r"z\d+", path.parent.name)
    }
    for case_directory in sorted(case_directories):
        files = _map_stems_to_paths(case_directory)
        for image in list_images(case_directory):
            if image.stem.endswith("_orig"):
                yield Sample(image, None, case_directory.name)
            elif not image.stem.endswith("_mask"):
                yield make_entry_if_present(image, files.get(f"{image.stem}_mask".lower()), case_directory.name)


def read_nist16(directory: Path) -> Iterator[ReaderEntry]:
    """Yield the entries of NIST16. A probe listed under several tasks is forged if any task marks it as a target."""
    probes: dict[str, dict[str, str]] = {}
    for table_path in sorted(directory.glob("reference/*/NC2016-*-ref.csv")):
        yield AnnotationFile(table_path)
        with table_path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file, delimiter="|"):
                priority = row["IsTarget"] == "Y", bool(row["ProbeMaskFileName"])
                previous_row = probes.get(row["ProbeFileName"])
                if not previous_row or priority > (
                    previous_row["IsTarget"] == "Y",
                    bool(previous_row["ProbeMaskFileName"]),
                ):
                    probes[row["ProbeFileName"]] = row
    for name, row in probes.items():
        source_id = Path(row.get("BaseFileName") or name).stem
        if row["IsTarget"] != "Y":
            yield Sample(directory / name, None, source_id)
            continue
        entry = make_entry_if_present(directory / name, directory / row["ProbeMaskFileName"], source_id)
        yield replace(entry, mask_encoding="black") if isinstance(entry, Sample) else entry
