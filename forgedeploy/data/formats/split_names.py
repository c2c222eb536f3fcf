"""Splits that a dataset states in its file and directory names, as COCO and Roboflow do."""

import re
from collections.abc import Sequence

from forgedeploy.data.formats.columns import parse_split_name
from forgedeploy.data.samples import SplitName

_DATA_WORD = "(?:data)?sets?|data|images?|imgs?|split"
_DIRECTORY_PATTERN = re.compile(rf"(?:(?:{_DATA_WORD})[-_ ])?([a-z]+?)(?:[-_ ]?(?:{_DATA_WORD}))?\d*")


def find_filename_split(stem: str) -> tuple[SplitName, str]:
    """Return the split that `stem` names, and the word that names it, as ("train", "train2017").

    Both are empty if `stem` names no split, or several. COCO's `test-dev` is a test split.
    """
    words_by_split = {
        split_name: match[0]
        for match in re.finditer(r"([a-z]+)\d*", re.sub(r"(?i)(?<=test)-dev", "", stem), re.IGNORECASE)
        if (split_name := parse_split_name(re.sub(f"(?:{_DATA_WORD})$", "", match[1].lower()), None))
    }
    return next(iter(words_by_split.items())) if len(words_by_split) == 1 else ("", "")


def find_directory_split(directory_names: Sequence[str]) -> SplitName:
    """Return the split that the last of `directory_names` such as `val2017` or `test_set` names, or ""."""
    for name in reversed(directory_names):
        match = _DIRECTORY_PATTERN.fullmatch(name.lower())
        # A directory named `dev` usually contains source code.
        if match and name.lower() != "dev" and (split_name := parse_split_name(match[1], None)):
            return split_name
    return ""
