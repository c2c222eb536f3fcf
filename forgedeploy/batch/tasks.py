"""This module discovers the tasks of a batch job, one per file, and runs them. Each file is read once."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from functools import cache
from operator import attrgetter, itemgetter
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from forgedeploy.data.formats.file_list import SUFFIXES, FileListEntry, read_file_list
from forgedeploy.errors import DataError, ImageError, NotAnImageError
from forgedeploy.images import render
from forgedeploy.images.discovery import DirectoryEntry, has_image_suffix, walk_directory
from forgedeploy.images.header import EncodedImage, Page
from forgedeploy.images.lazy_image import LazyImage, open_lazy_image
from forgedeploy.images.memory_budget import get_budget_fraction
from forgedeploy.images.reader import read_encoded_image
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.runtime.result import Result
from forgedeploy.utils.concurrency import get_cpu_count, map_in_chunks, map_ordered
from forgedeploy.utils.display_paths import shorten_absolute_path
from forgedeploy.utils.files import decode_text, escape_filename, read_text

OUTPUTS: dict[str, tuple[str, Callable[[LazyImage, Result], bytes]]] = {
    "mask": (".mask.png", lambda _, result: render.encode_mask_png(result.mask)),
    "heatmap": (".heatmap.png", lambda _, result: render.encode_heatmap_png(result.probability)),
    "overlay": (
        ".overlay.jpg",
        lambda image, result: render.encode_overlay_jpeg(image.decode(None), result.display_mask),
    ),
}
PREVIEW_KIND = "photo"
"""The output kind of the untinted copy that accompanies a tinted overlay, so that the report can show both."""
OUTPUT_SUFFIXES = {kind: suffix for kind, (suffix, _) in OUTPUTS.items()} | {PREVIEW_KIND: ".photo.jpg"}
STDIN = Path("-")
_MAX_READ_CHUNK_SIZE = 16


class Task(NamedTuple):
    """A task describes one input file, which gives one result per page."""

    path: str
    """The absolute path, which identifies the file across runs."""
    name: str
    """The path relative to the input directory."""
    error_message: str | None = None
    """Why the file cannot be processed, if that is known without opening it."""
    skippable: bool = False
    """Whether the file was only found in a directory, so that being hidden or no image is not a failure."""
    columns: dict[str, str] | None = None
    """The other columns of the manifest row, if a manifest listed the file."""
    repeat: int = 0
    """The number of previous manifest rows with this path. Each occurrence gets a result row."""
    completed_sha256: str | None = None
    completed_pages: Sequence[int | None] = ()
    """The pages whose results in the journal are reused if the file's digest is still `completed_sha256`."""

    @property
    def key(self) -> tuple[str, int]:
        """Return the tuple that identifies this task's rows in the journal."""
        return self.path, self.repeat


class TaskResult(NamedTuple):
    """A task result holds the journal row of one page, and the encoded output images by kind."""

    row: dict[str, Any]
    output_images: dict[str, bytes]
    is_reused: bool = False
    """Whether the journal has the result, in which case `row` has only the fields that identify it."""


class _PageInput(NamedTuple):
    """A page input is one page of a file that has been read."""

    row: dict[str, Any]
    """The fields of the journal row that describe the file."""
    source: EncodedImage | Page | ImageError | None
    """The image to locate forgeries in, why the file is unusable, or None if the result is reused."""
    budget_fraction: float = 0


def _read_list_entries(path: Path) -> list[FileListEntry] | None:
    """Return the entries of the file list at `path` (or on stdin), or None if `path` is not a file list."""
    if path == STDIN:
        list_name = "The list on stdin"
        return read_file_list(decode_text(sys.stdin.buffer, list_name, "surrogateescape"), list_name, Path())
    if path.suffix.lower() in SUFFIXES and path.is_file():
        return read_file_list(read_text(path, "surrogateescape"), path, path.parent)
    return None


def _get_entry_name(entry: FileListEntry) -> str:
    """Return the name of `entry`, shortened if it would escape the output directory or reveal an absolute path."""
    listed_path = PurePosixPath(entry.name.replace("\\", "/"))
    if listed_path.is_absolute() or ".." in listed_path.parts or not listed_path.parts:
        return "/".join(Path(os.path.abspath(entry.path)).parts[1:][-2:]) or "unnamed"
    return shorten_absolute_path(str(listed_path)) or "unnamed"


def make_no_images_error(paths: Sequence[Path]) -> DataError:
    """Return the error for input `paths` that contain no image."""
    return DataError(
        f"No images were found in {', '.join(map(str, paths))}. Pass image files or directories of images."
    )


def find_tasks(paths: Sequence[Path], output_directory: Path) -> list[Task]:
    """Return a task for each file, image or not, that `paths` name, list or contain. No image file is opened.

    `output_directory` is excluded from the search. Having no task raises DataError, unless `paths` are empty lists.
    """
    tasks: dict[tuple[str, int], Task] = {}
    occurrence_counts: Counter[str] = Counter()
    resolve_path = cache(os.path.realpath)

    def add_tasks(root: Path, entry: FileListEntry | None) -> None:
        list_error, prefix = (entry.error, _get_entry_name(entry)) if entry else (None, "")
        in_directory = not list_error and os.path.isdir(root)
        for directory_entry in walk_directory(root) if in_directory else [DirectoryEntry(root)]:
            path = directory_entry.path
            if directory_entry.skip_reason and path.resolve() == output_directory.resolve():
                continue
            relative_path = path.relative_to(root).as_posix() if path != root else ""
            name = "/".join(filter(None, (prefix, relative_path))) or Path(os.path.abspath(root)).name
            task = Task(
                os.path.normpath(os.path.join(resolve_path(path.parent), path.name)),
                name,
                list_error or _describe_unread_entry(directory_entry, name),
                bool(directory_entry.skip_reason)
                or (in_directory and not directory_entry.error and not has_image_suffix(name)),
            )
            if entry and entry.columns:
                task = task._replace(columns=entry.columns, repeat=occurrence_counts[task.path])
                occurrence_counts[task.path] += 1
            existing = tasks.get(task.key)
            if not existing or task.columns or (existing.skippable and not task.skippable):
                tasks[task.key] = task

    has_only_empty_lists = bool(paths)
    for path in paths:
        if (entries := _read_list_entries(path)) is None:
            add_tasks(path, None)
        for entry in entries or ():
            add_tasks(entry.path, entry)
        has_only_empty_lists &= entries == []
    if not tasks and not has_only_empty_lists:
        raise make_no_images_error(paths)
    return list(tasks.values())


def _describe_unread_entry(directory_entry: DirectoryEntry, name: str) -> str | None:
    """Return why `directory_entry`, which the message calls `name`, is not read, or None if it is read."""
    if directory_entry.error:
        return f"{escape_filename(name)} cannot be listed: {directory_entry.error.strerror}. Check its permissions."
    if directory_entry.skip_reason:
        return f"{escape_filename(name)} {directory_entry.skip_reason}, so it was skipped."
    return None


def _read_pages(task: Task, model_identity: str) -> list[_PageInput]:
    """Read the file of `task`, and return an input for each of its pages, or a single one with its ImageError."""
    row = {
        "path": task.path,
        "name": escape_filename(task.name),
        "page": None,
        "page_count": None,
        "repeat": task.repeat,
        "sha256": None,
        "model": model_identity,
        "passed_over": False,
    }
    if task.error_message:
        return [_PageInput(row | {"passed_over": task.skippable}, ImageError(task.error_message))]
    try:
        image = read_encoded_image(task.path, task.name)
    except ImageError as error:  # A new exception, because the traceback of `error` would retain the file's bytes.
        is_skipped = task.skippable and isinstance(error, NotAnImageError)
        return [_PageInput(row | {"passed_over": is_skipped}, ImageError(str(error)))]
    page_count = image.header.page_count
    row |= {"sha256": image.sha256, "page_count": page_count}
    completed_pages = task.completed_pages if image.sha256 == task.completed_sha256 else ()
    budget_fraction = get_budget_fraction(len(image.content)) / page_count
    return [
        _PageInput(row | {"page": page}, None)
        if page in completed_pages
        else _PageInput(row | {"page": page}, Page(image, page) if page else image, budget_fraction)
        for page in ([None] if page_count == 1 else range(1, page_count + 1))
    ]


def _estimate_budget_fraction(task: Task) -> float:
    try:
        return 0 if task.error_message else get_budget_fraction(os.path.getsize(task.path))
    except OSError:
        return 0


def _iter_page_inputs(tasks: Sequence[Task], model_identity: str) -> Iterator[_PageInput]:
    """Yield the pages of `tasks` in order. Files are read and hashed in parallel, within the memory budget."""
    chunk_results = map_in_chunks(
        lambda chunk: [_read_pages(task, model_identity) for task, _ in chunk],
        ((task, _estimate_budget_fraction(task)) for task in tasks),
        get_cpu_count(),
        _MAX_READ_CHUNK_SIZE,
        itemgetter(1),
    )
    with closing(chunk_results):
        for page_inputs in chunk_results:
            yield from page_inputs


def _make_task_result(
    page_input: _PageInput, result: Result | ImageError | None, output_images: dict[str, bytes]
) -> TaskResult:
    """Return the task result for `page_input`. `result` is None if the journal's result is reused."""
    if result is None:
        return TaskResult(page_input.row | {"error": None}, {}, is_reused=True)
    if isinstance(result, ImageError):
        return TaskResult(page_input.row | dict.fromkeys(["score", "forged", "threshold"]) | {"error": str(result)}, {})
    return TaskResult(page_input.row | result.summarize() | {"error": None}, output_images)


def _locate_page(localizer: Localizer, page_input: _PageInput, outputs: Collection[str]) -> TaskResult:
    """Run `localizer` on `page_input` and encode the images named in `outputs`. An ImageError becomes an error row."""
    if page_input.source is None or isinstance(page_input.source, ImageError):
        return _make_task_result(page_input, page_input.source, {})
    try:
        with open_lazy_image(page_input.source) as image:
            result = localizer.locate(image)
            output_images = {kind: OUTPUTS[kind][1](image, result) for kind in outputs}
            if "overlay" in outputs and result.forged is not False and result.regions:
                output_images[PREVIEW_KIND] = render.encode_jpeg(image.decode(None))
            return _make_task_result(page_input, result, output_images)
    except ImageError as error:
        return _make_task_result(page_input, error, {})


def run_tasks(localizer: Localizer, tasks: Sequence[Task], outputs: Collection[str]) -> Iterator[TaskResult]:
    """Run `tasks` in parallel, and yield a result for each page, in order, with the images in `outputs`."""

    def score_chunk(chunk: list[_PageInput]) -> list[TaskResult]:
        results = iter(localizer.locate_batch([page.source for page in chunk if page.source is not None]))
        return [_make_task_result(page, None if page.source is None else next(results), {}) for page in chunk]

    page_inputs, get_weight = _iter_page_inputs(tasks, localizer.identity), attrgetter("budget_fraction")
    if outputs:
        return map_ordered(
            lambda page_input: _locate_page(localizer, page_input, outputs),
            page_inputs,
            localizer.thread_count,
            get_weight,
        )
    return map_in_chunks(
        score_chunk, page_inputs, localizer.chunk_thread_count, localizer.backend.batch_size, get_weight
    )
