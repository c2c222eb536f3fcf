import random

import pytest

from forgedeploy.utils.display_paths import make_display_paths


@pytest.mark.parametrize(
    ("input_paths", "expected_by_path"),
    [
        (["/home/ann/case"], {"/home/ann/case/a/1.jpg": "a/1.jpg", "/home/ann/case/a/2.jpg": "a/2.jpg"}),
        (["/home/ann/1.jpg"], {"/home/ann/1.jpg": "1.jpg"}),
        (["/home/ann/case", "/mnt/usb/1.jpg"], {"/home/ann/case/1.jpg": "case/1.jpg", "/mnt/usb/1.jpg": "1.jpg"}),
        (["/home/ann/in", "/mnt/in"], {"/mnt/in/1.jpg": "in (2)/1.jpg", "/home/ann/in/1.jpg": "in/1.jpg"}),
        (["/a/1.jpg", "/b/1.jpg"], {"/a/1.jpg": "1.jpg", "/b/1.jpg": "1.jpg (2)"}),
        (["/a/case/in", "/a/case"], {"/a/case/in/1.jpg": "in/1.jpg", "/a/case/1.jpg": "1.jpg"}),
        (["all/x/in", "all/y/in"], {"all/x/in/1.jpg": "x/in/1.jpg", "all/y/in/1.jpg": "y/in/1.jpg"}),
        (["."], {"x/1.jpg": "x/1.jpg"}),
        (["../x/in", "y"], {"../x/in/1.jpg": "in/1.jpg", "y/\udcff.jpg": "y/\\udcff.jpg"}),
        ([], {}),
    ],
)
def test_display_paths_start_at_the_inputs(input_paths, expected_by_path):
    assert make_display_paths(list(expected_by_path), input_paths) == list(expected_by_path.values())


def test_listed_files_are_relative_to_their_manifest(tmp_path):
    (manifest_path := tmp_path / "claims.csv").touch()
    paths = [tmp_path / "a/b/1.jpg", "/home/ann/in/1.jpg", "/mnt/in/1.jpg", "/mnt/in/1.jpg"]
    assert make_display_paths(paths, [manifest_path]) == ["a/b/1.jpg", "in/1.jpg", "in/1.jpg (2)", "in/1.jpg (2)"]
    assert make_display_paths(paths, [manifest_path], ["w", "x", "y", "y"]) == ["w", "x", "y", "y"]


def test_resolved_paths_match_a_symlinked_input(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "private", target_is_directory=True)
    paths = [tmp_path / "private/a/b/1.jpg", "/mnt/2.jpg"]
    assert make_display_paths(paths, [tmp_path / "link", "/mnt/2.jpg"]) == ["link/a/b/1.jpg", "2.jpg"]


def test_display_paths_are_unique_and_hide_ancestors():
    generator, names = random.Random(0), ["a", "b", "a (2)", "a (3)"]
    for _ in range(200):
        input_paths = [f"/secret{index}/secret/{generator.choice(names)}" for index in range(generator.randint(1, 5))]
        paths = [
            "/".join([generator.choice(input_paths), *generator.choices(names, k=generator.randint(0, 2))])
            for _ in range(12)
        ]
        display_paths = make_display_paths(paths, input_paths)
        assert len(set(paths)) == len(set(display_paths)) == len(set(zip(paths, display_paths, strict=True)))
        assert all(path and "secret" not in path and not path.startswith("/") for path in display_paths)
