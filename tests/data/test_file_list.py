"""Test the parsing of file lists."""

import os
import unicodedata

import pytest

from forgedeploy.data.formats.file_list import read_file_list
from forgedeploy.errors import DataError

NFC_NAME = "d\u00e9g\u00e2t/\u00e9.jpg"
NFD_NAME = unicodedata.normalize("NFD", NFC_NAME)
LATIN_1_NAME = os.fsdecode(b"caf\xe9.jpg")
FILE_NAMES = [
    "a.jpg",
    "z.jpg",
    "photos/b c.jpg",
    "photo, front.jpg",
    "img,old/a.jpg",
    "x\\y.jpg",
    NFD_NAME,
    LATIN_1_NAME,
]


@pytest.fixture
def directory(tmp_path):
    for name in FILE_NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("list_name", "text", "expected_names"),
    [
        ("stdin", "a.jpg\nphotos\nz.jpg\n", ["a.jpg", "photos", "z.jpg"]),
        ("stdin", "photos\nz.jpg\n", ["photos", "z.jpg"]),
        ("stdin", "missing\nimage\nz.jpg\n", ["missing", "image", "z.jpg"]),
        ("stdin", "a.jpg\nphoto, front.jpg\nz.jpg\n", ["a.jpg", "photo, front.jpg", "z.jpg"]),
        ("stdin", "img,old\nz.jpg\n", ["img,old", "z.jpg"]),
        ("stdin", "photos\0", ["photos"]),
        ("stdin", "a\nimage\n.jpg\0z.jpg\0", ["a\nimage\n.jpg", "z.jpg"]),
        ("stdin", "My claims\n\nid;image\n1;a.jpg\n", ["a.jpg"]),
        ("stdin", "gone\nphoto, x\nz.jpg\n", ["gone", "photo, x", "z.jpg"]),
        ("stdin", "\n", []),
        ("list.csv", "image\na.jpg,\nz.jpg,\n", ["a.jpg", "z.jpg"]),
        ("list.csv", 'image,note\na.jpg,"Dent, left.\nSee z.jpg too."\nz.jpg,x\n', ["a.jpg", "z.jpg"]),
        ("list.csv", "photos\nz.jpg\n", ["photos", "z.jpg"]),
        ("list.csv", "photos\nphotos/b c.jpg\n", ["photos/b c.jpg"]),
        ("list.csv", 'image\nphoto, front.jpg\n"photo, front.jpg"\n', ["photo, front.jpg"] * 2),
        ("list.csv", f"image,note\n{NFC_NAME},x\n{LATIN_1_NAME},y\n", [NFD_NAME, LATIN_1_NAME]),
        ("list.txt", "photos\\b c.jpg\r\nx\\y.jpg\r\n", ["photos/b c.jpg", "x\\y.jpg"]),
        ("list.txt", '"photos\\b c.jpg"\r\n"a.jpg"\r\n', ["photos/b c.jpg", "a.jpg"]),
        ("list.txt", f"{NFC_NAME}\n{LATIN_1_NAME}\n", [NFD_NAME, LATIN_1_NAME]),
    ],
    ids=ascii,
)
def test_every_listed_path_is_resolved(directory, list_name, text, expected_names):
    entries = read_file_list(text, directory / list_name, directory)
    assert [(entry.path, entry.error) for entry in entries] == [(directory / name, None) for name in expected_names]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,image\n1,\n2,a.jpg\n", "list.csv, line 2 has an empty image cell"),
        ("id,image\n1,b\0.jpg\n2,a.jpg\n", "list.csv, line 2 has a NUL character"),
        ("\nb\0.jpg\na.jpg\n", "list.csv, line 2 has a NUL character"),
        ("\n\udce9.jpg\na.jpg\n", "list.csv, line 2 has the path '\\udce9.jpg', which is not UTF-8"),
    ],
    ids=ascii,
)
def test_invalid_path_names_its_line_and_other_rows_are_read(directory, text, message):
    invalid_entry, valid_entry = read_file_list(text, directory / "list.csv", directory)
    assert invalid_entry.error.startswith(message) and valid_entry.path == directory / "a.jpg"


@pytest.mark.parametrize(
    "text",
    [
        'image,note\na.jpg,"12 inch dent\nz.jpg,x\n',
        'image,label,note,reviewer\na.jpg,forged,"12 inch\nz.jpg,authentic,3"\n',
        'image,note\na.jpg,"x\nphotos,3"\n',
    ],
)
def test_unclosed_quote_names_its_line(directory, text):
    with pytest.raises(DataError, match="line 2 has an unclosed quote"):
        read_file_list(text, "list.csv", directory)
