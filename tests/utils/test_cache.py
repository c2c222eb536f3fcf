import numpy as np
import pytest

import forgedeploy
from forgedeploy.utils import cache
from tests.helpers import make_image, read_directory


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FORGEDEPLOY_CACHE", str(tmp_path))
    return tmp_path / "models"


def zero_middle_bytes(content):
    middle = len(content) // 2
    return content[:middle] + bytes(min(50_000, middle)) + content[middle + min(50_000, middle) :]


@pytest.mark.parametrize("corrupt", [zero_middle_bytes, lambda content: content[:5000], lambda _: b""])
def test_corrupt_entry_does_not_change_outputs(bundle, cache_directory, corrupt):
    def compute_outputs():
        with forgedeploy.load(bundle, "openvino") as localizer:
            return [result.raw for result in localizer.locate_many([make_image()] * 4)]

    expected = compute_outputs()
    assert (entries := list(cache_directory.glob("*-cache")))
    for entry in entries:
        entry.write_bytes(corrupt(entry.read_bytes()))
    assert np.array_equal(compute_outputs(), expected)


def test_entry_stored_under_another_key_is_cache_miss(cache_directory):
    cache.write_entry("one", content=b"first")
    (first_path,) = cache_directory.glob("*-cache")
    cache.write_entry("two", content=b"second")
    (second_path,) = set(cache_directory.glob("*-cache")) - {first_path}
    assert cache.read_entry("two") == b"second"
    first_path.replace(second_path)
    assert cache.read_entry("two") is None


def test_eviction_removes_only_oldest_entries(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 3500)
    for name in ("my-model/weights.bin", "0123456789abcdef0123456789abcdef/weights.bin", "notes.txt"):
        (cache_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (cache_directory / name).write_bytes(bytes(9000))
    foreign_files = read_directory(cache_directory)
    for index in range(8):
        cache.write_entry(str(index), content=bytes(1000))
    assert cache.read_entry("7") and not cache.read_entry("0") and len(list(cache_directory.glob("*-cache"))) == 3
    assert foreign_files.items() <= read_directory(cache_directory).items()


def test_unwritable_cache_does_not_raise(bundle, monkeypatch):
    monkeypatch.setenv("FORGEDEPLOY_CACHE", str(bundle / "manifest.json"))
    assert 0 < forgedeploy.load(bundle, "openvino").locate(make_image()).score < 1
