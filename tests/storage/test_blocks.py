"""Ranges of remote objects are the file's own bytes, whatever has happened to the cache."""

import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from datamodules.core.storage import remote, storage
from tests.storage.helpers import images


@pytest.fixture
def serve(tmp_path, server):
    def served(size):
        (tmp_path / "a.bin").write_bytes(content := np.random.default_rng(size).bytes(size))
        images(url := f"{server.url}/a.bin", cache_dir=tmp_path / "cache").grant_access()
        return url, content

    return served


def held(tmp_path):
    return [path for path in tmp_path.glob("cache/*/files-*/held/**/*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.parametrize("size", [1, 4095, 4096, 4097, 64 * 4096 + 1, 1_000_003])
def test_concurrent_reads_of_any_range_through_a_damaged_cache(tmp_path, serve, size, monkeypatch):
    monkeypatch.setattr(remote, "_WHOLE_BYTES", 8192)
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 16384)
    (url, content), random = serve(size), np.random.default_rng(0)
    for damage in ("bits", "cut", "zeros", "removed", None):
        ranges = [(int(random.integers(size + 1)), int(2 ** random.uniform(0, 17))) for _ in range(30)] + [(0, size)]
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda part: storage.read(url, *part), ranges))
        assert found == [content[start : start + length] for start, length in ranges]
        (path,) = held(tmp_path)
        stored = np.fromfile(path, np.uint8)
        stored[random.integers(0, len(stored), 20)] ^= damage == "bits"
        stored[len(stored) // 3 :] *= damage != "zeros"
        stored[: len(stored) // 2 if damage == "cut" else None].tofile(path)
        if damage == "removed":
            path.unlink()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_copy_that_is_cut_short_is_made_again(tmp_path, server, serve, ranges):
    server.ranges, (url, content) = ranges, serve(5_000_000)
    assert storage.read(url, 0, 10) == content[:10]
    for read in (lambda: storage.read(url, 0, len(content)), lambda: Path(storage.local_path(url)).read_bytes()):
        Path(storage.local_path(url)).write_bytes(content[:1_000_001])
        assert np.array_equal(bytearray(read()), bytearray(content))


def test_a_full_disk_uses_up_no_room_and_widens_no_reads(tmp_path, server, serve):
    (url, content), limits = serve(5_000_000), resource.getrlimit(resource.RLIMIT_FSIZE)
    storage.read(url, 0, 1)
    (ledger,) = tmp_path.glob("cache/*/files-*/ledger")
    used, server.sent = ledger.read_bytes(), 0
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, limits[1]))
    try:
        found = {storage.read(url, 4_500_000, 100) for _ in range(20)}
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found == {content[4_500_000:4_500_100]} and ledger.read_bytes() == used and server.sent < 100_000
