import json
import re
import zlib

import numpy as np
import pytest

from forgedeploy.data.formats import read_dataset
from forgedeploy.data.splits import exclude_training_samples, extend_lineage, group_related_samples, split_samples
from forgedeploy.errors import DataError
from forgedeploy.metadata import DataLineage
from tests.helpers import make_box_mask, make_image, save_image

MASK = make_box_mask() * np.uint8(255)
RGBA_MASK = np.dstack([MASK, MASK, MASK, np.full_like(MASK, 255)])
RED_GREEN_MASK = np.dstack([255 - MASK, MASK, MASK * 0])
INVERTED_MASK = ~MASK
NIST_TABLE = """TaskID|ProbeFileName|ProbeMaskFileName|IsTarget|BaseFileName
m|probe/NC1.jpg|reference/manipulation/mask/m1.png|Y|world/NC9.jpg
m|probe/NC2.jpg||N|
m|probe/NC3.jpg||Y|
"""

# Each value holds the files (None generates an image), then the expected forged, authentic and skipped image names.
LAYOUTS = {
    "plain": (
        {"images/a.jpg": None, "images/b.JPG": None, "images/c.jpg": None, "images/d.jpg": None, "images/d.png": None}
        | {"masks/b.png": MASK, "masks/c_mask.png": MASK // 255, "masks/d.png": MASK, "authentic/z.jpg": None}
        | {
            "images/._b.JPG": "junk",
            "images/e.jpg": "junk",
            "masks/e.png": MASK,
            "images/f.jpg": None,
            "masks/f.png": MASK * 0,
        },
        "b.JPG c.jpg",
        "z.jpg",
        "a.jpg d.jpg d.png e.jpg f.jpg",
    ),
    "CASIA 1": (
        {
            "Au/Au_ani_0001.JPG": None,
            "Sp/Sp_D_NNN_A_ani0001_ani0002_0001.jpg": None,
            "CASIA 1.0 groundtruth/Sp/Sp_D_NNN_A_ani0001_ani0002_0001_gt.png": RGBA_MASK,
            "Sp/Sp_S_NRD_A_ani0040_ani0054.0001.jpg": None,
            "CASIA 1.0 groundtruth/CM/Sp_S_NRN_A_ani0040_ani0040_0001_gt.png": MASK,
            "Sp/Sp_D_NNN_A_sce0011_cha0011_0542.jpg": None,
        },
        "Sp_D_NNN_A_ani0001_ani0002_0001.jpg Sp_S_NRD_A_ani0040_ani0054.0001.jpg",
        "Au_ani_0001.JPG",
        "Sp_D_NNN_A_sce0011_cha0011_0542.jpg",
    ),
    "CASIA 2": (
        {
            "Au/Au_ani_00018.bmp": None,
            "Au/Thumbs.db": "junk",
            "Tp/Tp_D_CND_M_N_ani00018_sec00096_00138.tif": None,
            "CASIA2.0_Groundtruth/Tp_D_CRD_S_N_ani00018_sec00096_00138_gt.png": MASK,
            "Tp/Tp_S_NNN_S_N_art00001_art00001_00002.jpg": None,
            "CASIA2.0_Groundtruth/Tp_S_NNN_S_N_art00001_art00001_00002_gt.png": MASK.T,
        },
        "Tp_D_CND_M_N_ani00018_sec00096_00138.tif",
        "Au_ani_00018.bmp",
        "Tp_S_NNN_S_N_art00001_art00001_00002.jpg",
    ),
    "Columbia": (
        {"4cam_splc/s1.tif": None, "4cam_splc/edgemask/s1_edgemask.jpg": RED_GREEN_MASK, "4cam_splc/s1_old.tif": None}
        | {"4cam_splc/edgemask/s1_edgemask_3.jpg": INVERTED_MASK, "4cam_splc/Thumbs.db": "junk"}
        | {"4cam_auth/a1.tif": None, "4cam_auth/edgemask/a1_edgemask.jpg": RED_GREEN_MASK},
        "s1.tif",
        "a1.tif",
        "",
    ),
    "COVERAGE": (
        {"image/1t.tif": None, "image/1.tif": None, "mask/1forged.tif": MASK, "mask/1copy.tif": INVERTED_MASK}
        | {"mask/1paste.tif": INVERTED_MASK, "image/2t.tif": None, "mask/2forged.tif": MASK[:-2]},
        "1t.tif",
        "1.tif",
        "2t.tif",
    ),
    "CoMoFoD": (
        {f"CoMoFoD_small_v2/001_{name}": None for name in ("F.png", "F_JC1.jpg", "O.png", "O_NA1.png", "M.png")}
        | {"CoMoFoD_small_v2/001_B.png": RGBA_MASK},
        "001_F.png 001_F_JC1.jpg",
        "001_O.png 001_O_NA1.png",
        "",
    ),
    "IMD2020": (
        {
            "1a/1a_orig.jpg": None,
            "1a/c8_0.png": RGBA_MASK,
            "1a/c8_0_mask.png": MASK,
            "z1/00001_orig.jpg": None,
            "z1/00001_fake.jpg": None,
            "z1/00001_fake_mask.png": MASK,
            "1a/c9.jpg": None,
            "1a/c9_mask.png": MASK[1:],
        },
        "00001_fake.jpg c8_0.png",
        "00001_orig.jpg 1a_orig.jpg",
        "c9.jpg",
    ),
    "NIST16": (
        {f"probe/NC{index}.jpg": None for index in (1, 2, 3)}
        | {
            "reference/manipulation/NC2016-manipulation-ref.csv": NIST_TABLE,
            "reference/manipulation/mask/m1.png": ~MASK,
        }
        | {"reference/splice/NC2016-splice-ref.csv": NIST_TABLE.splitlines()[0] + "\ns|probe/NC1.jpg||N|\n"},
        "NC1.jpg",
        "NC2.jpg",
        "NC3.jpg",
    ),
}

# The expected groups of two or more images with the same source image.
RELATED_GROUPS = {
    "CASIA 1": ["Au_ani_0001.JPG Sp_D_NNN_A_ani0001_ani0002_0001.jpg"],
    "CASIA 2": ["Au_ani_00018.bmp Tp_D_CND_M_N_ani00018_sec00096_00138.tif"],
    "COVERAGE": ["1.tif 1t.tif"],
    "CoMoFoD": ["001_F.png 001_F_JC1.jpg 001_O.png 001_O_NA1.png"],
    "IMD2020": ["00001_fake.jpg 00001_orig.jpg", "1a_orig.jpg c8_0.png"],
}


def write_files(directory, files):
    for name, content in files.items():
        if isinstance(content, str):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(content)
        else:
            options = {"quality": 100, "subsampling": 0} if name.endswith(".jpg") else {}
            save_image(
                directory / name, make_image(zlib.crc32(name.encode())) if content is None else content, **options
            )
    return directory


def get_names_by_status(dataset):
    groups = (
        [sample for sample in dataset.samples if sample.forged],
        [sample for sample in dataset.samples if not sample.forged],
        dataset.skipped,
    )
    return [" ".join(sorted(entry.image.name for entry in group)) for group in groups]


@pytest.mark.parametrize("subdirectory", ["", "download"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_read_despite_irregular_files(tmp_path, layout, subdirectory):
    files, *expected = LAYOUTS[layout]
    write_files(tmp_path / subdirectory, files)
    dataset = read_dataset(tmp_path)
    assert get_names_by_status(dataset) == expected
    groups = (
        [sample.image.name for sample in related_samples] for related_samples in group_related_samples(dataset.samples)
    )
    assert sorted(" ".join(sorted(group)) for group in groups if len(group) > 1) == RELATED_GROUPS.get(layout, [])
    assert list(dataset.layouts.values()) == [layout.split()[0]]
    assert all(np.array_equal(sample.load_mask(), make_box_mask()) for sample in dataset.samples if sample.forged)


def test_multiple_datasets_are_merged_without_duplicates(tmp_path):
    first, second = (write_files(tmp_path / name, LAYOUTS[name][0]) for name in ("Columbia", "COVERAGE"))
    assert get_names_by_status(read_dataset([first, second, first]))[0] == "1t.tif s1.tif"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "image,mask\ni/a.jpg,m/a.png\ni/b.jpg,authentic\ni/c.jpg,\n"),
        ("m.csv", "\ufeffImage Path;Mask\r\ni\\a.jpg;m\\a.png\r\n;\r\n\r\n i\\b.jpg ;Negative\r\ni\\c.jpg;\r\n"),
        ("m.csv", 'sep=;\nMy photos\n\nmask;note;image;label\nm/a.png;"x;y";i/a.jpg;1\n;;i/b.jpg;0\n;;i/c.jpg;'),
        ("m.csv", 'image,mask,note\ni/a.jpg,m/a.png,"see\ni/b.jpg\nok"\n"i/b.jpg" ,authentic,12" dent\ni/c.jpg,,,\n'),
        ("m.json", "\ufeff" + json.dumps([["i/a.jpg", "m/a.png"], ["i/b.jpg", "Negative"], ["i/c.jpg", ""]])),
    ],
)
def test_manifest_dialects_are_parsed(tmp_path, name, text):
    write_files(tmp_path, {"i/a.jpg": None, "i/b.jpg": None, "i/c.jpg": None, "m/a.png": MASK, name: text})
    assert get_names_by_status(read_dataset(tmp_path / name)) == ["a.jpg", "b.jpg", "c.jpg"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.jpg,a.png\n", "no header row"),
        ("image,mask\né.jpg,a.png".encode("utf-16"), "not UTF-8"),
        (b"image,label\na.jpg,maybe\n", "line 2: the label 'maybe'"),
        (b'image,label,note\na.jpg,0,x\nb.jpg,0,"12 inch\nc.jpg,0,x\n', "line 3 has an unclosed quote"),
        (b'image,label,note\na.jpg,0,"12 inch', "line 2 has an unclosed quote"),
        (b'image,label,note\na.jpg,0,"12 inch\nb.jpg,0,"dent" left\n', "line 2 has an unclosed quote"),
        (b'note,image,label\n"12 inch,a.jpg,0\nx,b.jpg,0\n5",c.jpg,0\n', "line 2 has an unclosed quote.*'a.jpg'"),
        (b'image,label,note\na.jpg,0,"12 inch\nb.jpg,0,5"\n', "line 2 has an unclosed quote.*'b.jpg'"),
        (b'image,label,"note\na.jpg,0,x\nb.jpg,0,x\n', "line 1 has an unclosed quote"),
        pytest.param(b'image,label\n"' + b"a.jpg,0\n" * 20_000, "line 2 has an unclosed quote", id="long cell"),
        (b"image,label\na, b.jpg,0\n", "line 2 has 3 cells, but the header has 2"),
        (b"a.jpg,0\nimage,label\nb.jpg,0\n", "line 1 lists an image above the header"),
        (b"image,label,note\na.jpg,0,d\xe9g\xe2t\n", "line 2 is not UTF-8"),
        (b"image,mask,Mask\na.jpg,b,c\n", "two columns"),
    ],
)
def test_invalid_manifest_raises_data_error(tmp_path, content, message):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_dataset(tmp_path / "m.csv")


def test_unlabelled_images_are_not_assumed_authentic(tmp_path):
    with pytest.raises(DataError, match="authentic/"):
        read_dataset(write_files(tmp_path, {"a.jpg": None}))


def test_casia_is_read_completely_and_split_by_source_image(casia):
    dataset = read_dataset(casia)
    forged_count = sum(sample.forged for sample in dataset.samples)
    assert forged_count == len(list(casia.rglob("*_gt.png")))
    split = split_samples(dataset.samples, 0.1, 0.1)
    # Parse the source IDs from the file names, independently of the reader under test.
    source_ids = [
        [re.search(r"([a-z]{3})_?(\d{4})", (sample.mask or sample.image).name.lower()).groups() for sample in subset]
        for subset in split
    ]
    source_id_sets = list(map(set, source_ids))
    authentic_ids = {
        source_id for sample, source_id in zip(split.train, source_ids[0], strict=True) if not sample.forged
    }
    assert (
        sum(
            source_id in authentic_ids
            for sample, source_id in zip(split.train, source_ids[0], strict=True)
            if sample.forged
        )
        > 400
    )
    assert sum(map(len, source_id_sets)) == len(set.union(*source_id_sets))
    assert sum(sample.forged for sample in split.test) / forged_count == pytest.approx(0.1, abs=0.01)
    assert set(split_samples(dataset.samples[::-1], 0.1, 0.1).test) == set(split.test)
    assert set(exclude_training_samples(dataset.samples, extend_lineage(DataLineage(), split))) == {
        *split.validation,
        *split.test,
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(
            {"CASIA 2.0/Au/Au_ani_00001.jpg": None, "CASIA 2.0/Tp/Tp_D_NRN_S_N_ani00002_ani00003_00004.jpg": None}
            | {"CASIA 2 Groundtruth/Tp_D_NRN_S_N_ani00002_ani00003_00004_gt.png": MASK},
            ["Tp_D_NRN_S_N_ani00002_ani00003_00004.jpg", "Au_ani_00001.jpg", ""],
            id="masks in a sibling directory",
        ),
        pytest.param(
            {"a.jpg": None, "b.jpg": None, "1.png": MASK, "2.png": MASK[::-1]}
            | {"manifest.csv": "image,mask\na.jpg,1.png\na.jpg,2.png\nb.jpg,1.png\nb.jpg,1.png"},
            ["b.jpg", "", "a.jpg"],
            id="two masks for one image",
        ),
        pytest.param(
            {"authentic/a.jpg": None, "authentic/@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg": None, "authentic/c.gif": None},
            ["", "a.jpg c.gif", ""],
            id="NAS thumbnails and a GIF",
        ),
    ],
)
def test_irregular_directory_structures_are_read(tmp_path, files, expected):
    assert get_names_by_status(read_dataset(write_files(tmp_path, files))) == expected


def test_image_without_extension_is_read(tmp_path):
    save_image(tmp_path / "authentic" / "scan", make_image(), format="JPEG")
    assert get_names_by_status(read_dataset(tmp_path))[1] == "scan"


def test_deeply_nested_manifest_is_rejected(tmp_path):
    (tmp_path / "m.json").write_text("[" * 900 + "]" * 900)
    with pytest.raises(DataError, match="nested too deeply"):
        read_dataset(tmp_path / "m.json")


def test_source_ids_are_scoped_to_their_dataset(tmp_path):
    first, second = (
        save_image(tmp_path / name / "authentic" / "1.png", make_image(len(name))).parent.parent for name in ("a", "bb")
    )
    assert len(group_related_samples(read_dataset([first, second]).samples)) == 2
