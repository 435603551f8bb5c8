"""Where a test's name ends in a number, that is one of the complaints about other loaders in docs/storage.md."""

import builtins
import gc
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import datamodules
from datamodules.cli import main
from datamodules.core.storage import StorageError, storage
from datamodules.core.storage.held import Held, Wanted
from datamodules.errors import ConfigError, MissingDataError
from tests.language.tokens import make_samples, numbers, plain, write_h5
from tests.storage.helpers import batches, class_files, encoded, files_of, images, write
from tests.support import first_batches, same

FILES = class_files()


@pytest.fixture(params=["http", "s3"])
def reach(request, server):
    """The fields that reach a path below `tmp_path/bucket`."""

    def fields(path, **options):
        if request.param == "http":
            return {"data_dir": f"{server.url}/bucket/{path}", "storage_options": options}
        return {"data_dir": f"s3://bucket/{path}", "storage_options": server.options | options}

    return fields


@pytest.fixture
def expected(tmp_path):
    return batches(images(write(tmp_path / "plain", FILES)))


@pytest.mark.parametrize("name", ["my folder", "a.zip", "a.tar", "a.tar.gz"])
def test_a_url_gives_the_folders_batches_and_each_byte_is_fetched_once(tmp_path, server, reach, expected, name):
    path = write(tmp_path / "bucket" / name, FILES)
    for _ in range(2):
        assert same(batches(images(**reach(name))), expected)
    size = path.stat().st_size if path.is_file() else sum(map(len, FILES.values()))
    assert size <= server.sent <= size + 4 * len(FILES)  # Over HTTP, one byte tells an object's size.
    assert same(batches(images(**reach(name), use_worker_cache=False)), expected)


def test_moto_with_keys_from_a_profile(tmp_path, moto, expected, monkeypatch, backend):
    client, options = moto
    client.create_bucket(Bucket=f"moto-{backend}")
    for name, content in FILES.items():
        client.put_object(Bucket=f"moto-{backend}", Key=f"d/{name}", Body=content)
    client.put_object(Bucket=f"moto-{backend}", Key="d/train/", Body=b"")
    expected = batches(images(tmp_path / "plain", backend=backend))
    assert same(batches(images(f"s3://moto-{backend}/d/", storage_options=options, backend=backend)), expected)
    (tmp_path / "aws").write_text("[lab]\naws_access_key_id = dummy-key\naws_secret_access_key = dummy-secret\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint_url"])
    assert len(images(f"s3://moto-{backend}/d", storage_options={"profile": "lab"}).source("train")) == 16
    for url in (f"s3://moto-{backend}/e", "s3://no-such-bucket/d"):
        with pytest.raises(MissingDataError, match=f"'{url}' does not exist"):
            images(url, storage_options=options).setup()


def test_other_schemes_go_through_fsspec(expected):
    fsspec.filesystem("memory").pipe({f"/set/{name}": content for name, content in FILES.items()})
    assert same(batches(images("memory://set")), expected)
    with pytest.raises(ConfigError, match="unknown scheme"):
        images("nothing://x").setup()
    with pytest.raises(ConfigError, match="shell"):
        images("pipe:touch ran").setup()


@pytest.mark.parametrize("name", ["gpt_hdf5", "mask_folder", "hdf5_segmentation"])
def test_other_families_read_urls(tmp_path, server, name):
    demo = datamodules.create(name, data_dir="demo")
    write(tmp_path / "bucket/d", files_of(demo.roots[0]))
    module = datamodules.create(
        name, **demo.settings() | {"data_dir": "s3://bucket/d", "storage_options": server.options}
    )
    assert same(first_batches(module.train_dataloader(), 2), first_batches(demo.train_dataloader(), 2))
    module.teardown()


def test_a_server_without_ranges(tmp_path, server, expected):
    server.ranges = False
    write(tmp_path / "a.zip", FILES)
    assert same(batches(images(f"{server.url}/a.zip")), expected)


def test_throttling_timeouts_and_dropped_connections_lose_nothing_10(tmp_path, server, reach, expected):
    write(tmp_path / "bucket/d", FILES)
    server.fault = lambda number, _: "stall" if number == 30 else {0: "drop", 3: 503, 6: 429}.get(number % 9)
    assert same(batches(images(**reach("d", timeout=0.3))), expected)


def test_an_outage_is_an_error_and_no_bad_record(tmp_path, server, reach):
    write(tmp_path / "bucket/d", FILES)
    loader = images(**reach("d", retry_seconds=0.3), on_error="skip").train_dataloader()
    server.fault = lambda *_: 503
    with pytest.raises(StorageError, match=r"Gave up on (s3|http)://.*503.*retry_seconds"):
        list(loader)
    assert not loader.skipped


@pytest.mark.parametrize("removed", [False, True])
def test_an_object_that_changes_is_an_error(tmp_path, reach, removed):
    path = write(tmp_path / "bucket/d", FILES) / "val/dog/3.jpg"
    loader = images(**reach("d"), on_error="skip").val_dataloader()
    path.unlink() if removed else path.write_bytes(encoded(77))
    with pytest.raises(StorageError, match=r"dog/3\.jpg was changed or removed"):
        list(loader)
    assert sum(len(batch.index) for batch in images(**reach("d")).val_dataloader()) == 16 - removed


@pytest.mark.parametrize("cached", [True, False])
def test_worker_processes_fetch_after_a_fork_12(tmp_path, reach, expected, cached):
    write(tmp_path / "bucket/d", FILES)
    assert same(batches(images(**reach("d"), use_fast_dataloader=False, use_worker_cache=cached)), expected)


def test_a_fresh_process_gets_the_credentials_with_a_dataset(tmp_path, server):
    write(tmp_path / "bucket/a.zip", FILES)
    source = images("s3://bucket/a.zip", storage_options=server.options).val_dataset
    code = (
        "import pickle, sys; _, path = pickle.load(sys.stdin.buffer); from datamodules.core.storage import storage;"
        "sys.stdout.buffer.write(storage.read(path))"
    )
    given = pickle.dumps((source, source.source.files(0)[0]))
    assert (
        subprocess.run([sys.executable, "-c", code], input=given, capture_output=True).stdout == FILES["val/cat/0.jpg"]
    )


def test_reads_run_ahead_of_the_workers(tmp_path, server, reach):
    write(tmp_path / "bucket/d", class_files(40, ("train",)))
    loader = images(**reach("d"), num_workers=1).train_dataloader()
    server.latency, server.most_active = 0.2, 0
    list(loader), loader.close()
    assert 16 < server.most_active <= 64
    assert not storage.held


def test_slow_local_files_are_read_ahead_and_quick_ones_are_not(tmp_path, monkeypatch):
    readers, delay = set(), 0

    def slow_open(path, *arguments, **options):
        readers.add(threading.current_thread().name)
        time.sleep(delay)
        return builtins.open(path, *arguments, **options)

    monkeypatch.setattr("datamodules.core.storage.local.open", slow_open, raising=False)
    monkeypatch.setattr("datamodules.core.workers.files_ahead._SLOW_SECONDS", 0.02)
    quick = batches(images(write(tmp_path, FILES), use_worker_cache=False))
    assert "storage-ahead" not in readers
    delay = 0.03
    assert same(batches(images(tmp_path, use_worker_cache=False)), quick) and "storage-ahead" in readers


def test_the_cache_limit_holds_8(tmp_path, server):
    files = class_files(30, side=64)
    write(tmp_path / "a.tar", files)
    module = images(f"{server.url}/a.tar", cache_dir=tmp_path / "cache", cache_size=100_000)
    assert same(batches(module), batches(images(write(tmp_path / "plain", files))))
    taken = sum(path.stat().st_blocks * 512 for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert 0 < taken < 120_000 < (tmp_path / "a.tar").stat().st_size / 3


def test_what_a_crash_leaves_in_the_cache_does_no_harm_9(tmp_path, server, expected):
    write(tmp_path / "d/train.tar", {n: FILES[n] for n in FILES if "train" in n})
    write(tmp_path / "d/val.tar.gz", {n: FILES[n] for n in FILES if "val" in n})
    fields = {"data_dir": f"{server.url}/d", "cache_dir": tmp_path / "cache"}
    images(**fields).setup()
    for path in [path for path in (tmp_path / "cache").glob("*/files-*/held/*/*") if path.is_file()]:
        content = path.read_bytes()
        if content.startswith(b"val/"):
            path.rename(f"{path}.draft")
        else:
            path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert same(batches(images(**fields)), expected)


def test_memory_does_not_grow_with_epochs_11(tmp_path, server):
    write(tmp_path / "a.tar", FILES)
    loader, counts = images(f"{server.url}/a.tar", use_worker_cache=False).train_dataloader(), []
    for epochs in (5, 10):
        for _ in range(epochs):
            list(loader)
        counts.append(sum(type(each) is Wanted for each in gc.get_objects()))
    loader.close()
    assert 0 < counts[1] < 2 * counts[0]


def test_secrets_in_a_mixture_are_used_but_not_kept(tmp_path, server):
    for name in "ab":
        write_h5(tmp_path / f"bucket/{name}.h5", make_samples(8, first=100 * (name == "b")))
    server.fault = lambda _, request: None if request.path.endswith("=hunter2") else 403  # Also for sidecars.
    mixture = [{"data_dir": f"{server.url}/bucket/{name}.h5?signature=hunter2", "weight": 1} for name in "ab"]
    module = plain("gpt_hdf5", mixture=mixture)
    assert len(numbers(loader := module.train_dataloader())) == 16
    assert "hunter2" not in str([module, module.settings(), loader.state_dict()])


def test_secrets_reach_no_checkpoint_config_or_error(tmp_path, server, capsys, caplog):
    write(tmp_path / "bucket/a.zip", FILES)
    signed = f"{server.url}/bucket/a.zip?signature=hunter2".replace("://", "://me:hunter2@")
    server.fault = lambda _, request: (
        None if request.path.endswith("=hunter2") and request.headers["Authorization"] else 403
    )
    module = images(signed, storage_options={"headers": {"X-Token": "hunter2"}})
    shown = [repr(module), module.hparams, module.settings(), module.train_dataloader().state_dict()]
    server.fault = lambda *_: 403
    options = server.options | {"secret": "hunter2"}
    for make in (
        lambda: images(signed).setup(),
        lambda: images("s3://bucket/a.zip", storage_options=options).setup(),
        lambda: images("s3://bucket/a.zip", storage_options="secret=hunter2"),
        lambda: images("s3://bucket/a.zip", storage_options=options | {"secrte": "hunter2"}).setup(),
    ):
        with pytest.raises((StorageError, ConfigError)) as error:
            make()
        shown.append(error.value)
    server.fault = lambda *_: None
    words = [f"data.storage_options.{name}={value}" for name, value in options.items()]
    words += ["data=imagenet", "data.data_dir=s3://bucket/a.zip", "data.image_size=16", "data.batch_size=4"]
    assert main(["train", *words, "--print-config"]) == 0
    assert main(["train", *words, "trainer=cpu", "trainer.max_steps=1", f"output_dir={tmp_path}/runs"]) == 0
    assert main(["check", *words]) == main(["preview", *words]) == 0
    (checkpoint,) = (tmp_path / "runs").rglob("*.ckpt")
    saved = torch.load(checkpoint)
    assert "s3://bucket/a.zip" in str(saved)
    shown += [
        saved,
        capsys.readouterr(),
        caplog.text,
        *(c for n, c in files_of(tmp_path / "runs").items() if "ckpt" not in n),
    ]
    assert "hunter2" not in str(shown) and "hunter2" not in "".join(map(str, shown))


def test_a_copy_that_cannot_fit_is_refused_before_it_is_fetched(tmp_path, server, monkeypatch):
    monkeypatch.setattr("datamodules.core.storage.scratch._WORTH_SAYING", 1000)
    url = f"{server.url}/{write(tmp_path / 'd', {'a.h5': bytes(50_000)}).name}/a.h5"
    images(url, cache_size=40_000).grant_access()
    with pytest.raises(StorageError, match=r"must be copied.*no room.*Raise cache_size"):
        storage.local_path(url)
    assert server.sent < 10
    images(url, cache_size=60_000).grant_access()
    monkeypatch.setattr("lightning.pytorch.utilities.rank_zero_info", (said := []).append)
    assert Path(storage.local_path(url)).read_bytes() == bytes(50_000) and url in said[0]


def test_a_file_that_is_wanted_twice_is_read_once_and_held_for_both(tmp_path):
    path = str(write(tmp_path, {"a": b"content"}) / "a")
    held = Held(storage)
    files = held.want([(path, 0), (path, 0)])
    while not files[0].begun:
        time.sleep(0.001)
    assert held.take(path, for_good=True) == b"content"
    held.release(files[:1])
    assert [held.take(path, for_good=True) for _ in range(2)] == [b"content", None]
    held.close()


def test_names_with_percent_signs_are_read_from_a_page_of_links(tmp_path, server):
    files = {path.replace("/3.", "/3%20a.").replace("/4.", "/4%."): content for path, content in FILES.items()}
    expected = batches(images(write(tmp_path / "my data", files)))
    assert same(batches(images(f"{server.url}/my%20data")), expected)


def test_google_cloud_storage(tmp_path, server, expected):
    """Its XML interface is S3's."""
    write(tmp_path / "bucket/d", FILES)
    options = {"endpoint_url": server.url, "token": "dummy-token"}
    assert same(batches(images("gs://bucket/d", storage_options=options)), expected)


def test_threads_share_no_ftp_session(monkeypatch, expected):
    class Session(MemoryFileSystem):
        def cat_file(self, path, **span):
            assert self.__dict__.setdefault("user", threading.get_ident()) == threading.get_ident()
            time.sleep(0.005)
            del self.user
            return super().cat_file(path, **span)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("ftp://"))

    fsspec.filesystem("memory").pipe({f"/host/set/{name}": content for name, content in FILES.items()})
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda _: Session)
    assert same(batches(images("ftp://host/set", storage_options={"retry_seconds": 0.001})), expected)


def test_bench_takes_a_url(tmp_path, server, capsys, monkeypatch):
    monkeypatch.setattr("datamodules.cli.commands.bench.find_spec", lambda _: None)
    write(tmp_path / "a.zip", FILES)
    words = [f"data.data_dir={server.url}/a.zip", "data.batch_size=4", "data.image_size=16", "seconds=0.02"]
    assert main(["bench", "imagenet", *words]) == 0 and "cache warm" in capsys.readouterr().out


def test_a_file_url_is_its_path(tmp_path):
    path = write(tmp_path / "my pets.zip", class_files())
    for url in (path.as_uri(), f"file://{path}"):
        assert same(batches(images(url)), batches(images(path)))


def test_a_url_without_a_host_and_headers_that_are_text_are_named(server):
    with pytest.raises(ConfigError, match="names no bucket"):
        images("s3://").setup()
    with pytest.raises(ConfigError, match="headers must map"):
        images(f"{server.url}/a.zip", storage_options={"headers": "x"}).setup()
