"""The token store is right or made again, whatever happens to it."""

import gc
import multiprocessing
import os
import pickle
import resource
import shutil
import signal

import pytest

from datamodules.errors import ConfigError, DataError
from datamodules.language.store.bundles import BundleFolder
from datamodules.language.text.documents import DocumentEncoder
from tests.language.tokens import plain, whole, write_byte_tokenizer

FORK = multiprocessing.get_context("fork")
TEXT = "abcdefgh" * 500


class Case:
    def __init__(self, folder):
        (folder / "data").mkdir()
        self.text, self.cache, self.writes = folder / "data" / "a.txt", folder / "cache", folder / "writes"
        self.text.write_text(TEXT)
        self.writes.touch()
        self.settings = write_byte_tokenizer(folder / "tokenizer") | {"cache_dir": self.cache, "overlap_size": 0}

    def module(self, **settings):
        return plain("gpt_text", self.text.parent, **{"max_sequence_length": 100} | self.settings | settings)

    def read(self, loader=None):
        return bytes(whole(loader or self.module().train_dataloader())["labels"][:40].astype("u1").flat).decode()

    def files(self, pattern="*.tokens"):
        return list(self.cache.glob(f"*/*/{pattern}"))


@pytest.fixture
def case(tmp_path, monkeypatch):
    made, write = Case(tmp_path), DocumentEncoder.pieces

    def counted(*arguments):
        with made.writes.open("a") as file:
            file.write("x")
        return write(*arguments)

    monkeypatch.setattr(DocumentEncoder, "pieces", counted)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # Its threads do not survive a fork.
    return made


def test_text_is_tokenised_once_into_a_private_folder(case):
    assert case.read() == case.read() == TEXT
    case.module(max_sequence_length=7, overlap_size=3, val_fraction=0.2).setup("fit")
    assert case.writes.read_text() == "x" and case.files()[0].parent.stat().st_mode & 0o777 == 0o700
    assert os.listdir(case.text.parent) == ["a.txt"]
    with pytest.raises(ConfigError, match="inside the dataset"):
        case.module(cache_dir=case.text.parent / "cache").setup("fit")


def test_an_edit_that_keeps_size_and_date_replaces_the_store_but_not_under_a_running_loader(case):
    running, before = case.module().train_dataloader(), case.text.stat()
    case.text.write_text(TEXT.upper())
    os.utime(case.text, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert case.read() == TEXT.upper() and len(case.files()) == 1
    assert case.read(running) == TEXT


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:100] + bytes(8) + data[108:],
        lambda data: data + b"\1\0",
        lambda data: data[:-16] + b"\xff" * 16,
    ],
)
@pytest.mark.parametrize("pattern", ["*.tokens", "*.index"])
def test_a_damaged_store_is_made_again(case, damage, pattern):
    case.read()
    (path,) = case.files(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert case.read() == TEXT and case.writes.read_text() == "xx"


def test_deletion_does_not_stop_a_run_and_a_cut_is_an_error(case):
    running = case.module().train_dataloader()
    case.files()[0].unlink()
    assert case.read(running) == TEXT
    running = case.module().train_dataloader()
    os.truncate(case.files()[0], 100)
    with pytest.raises(DataError, match="has become shorter"):
        case.read(running)


@pytest.mark.parametrize("remade", [False, True])
def test_deletion_is_safe_with_more_files_than_may_stay_open(case, monkeypatch, remade):
    monkeypatch.setattr("datamodules.language.store.tokenise._BUNDLE_BYTES", 1)
    monkeypatch.setattr("datamodules.language.store.spliced.files_to_keep", lambda: 2)
    for name in "bcde":
        case.text.with_name(f"{name}.txt").write_text(name * 300)
    expected, running = whole(case.module().train_dataloader()), case.module().train_dataloader()
    assert len(case.files()) == 5
    shutil.rmtree(case.cache)
    if remade:
        case.module().setup("fit")
    assert (whole(running)["labels"] == expected["labels"]).all()


def test_a_kill_keeps_the_finished_files_and_leaves_nothing_that_is_used(case, monkeypatch):
    monkeypatch.setattr("datamodules.language.store.tokenise._BUNDLE_BYTES", 1000)
    case.text.with_name("b.txt").write_text(TEXT)

    def killed():
        finish = BundleFolder.finish
        BundleFolder.finish = lambda *given: os.kill(os.getpid(), 9) if case.files("*.index") else finish(*given)
        case.module().setup("fit")

    (process := FORK.Process(target=killed)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and (len(case.files()), len(case.files("*.index"))) == (2, 1)
    case.text.with_name("b.txt").write_text("other" * 300)
    assert case.read() == TEXT and case.writes.read_text() == "xxx" and len(case.files()) == 2


@pytest.mark.parametrize("bundle_bytes", [1, 1 << 20])
def test_adding_or_changing_a_file_costs_that_file_alone(case, monkeypatch, bundle_bytes):
    monkeypatch.setattr("datamodules.language.store.tokenise._BUNDLE_BYTES", bundle_bytes)
    monkeypatch.setattr("datamodules.language.store.tokenise._MOST_BUNDLES", 1 << 30)
    texts = {"a.txt": TEXT, "c.txt": "ccc", "e.txt": "eee"}
    for changes, cost in [(texts, 3), ({"b.txt": "bbb"}, 1), ({"c.txt": "CC"}, 1), ({"0.txt": "0"}, 1), ({}, 0)]:
        case.writes.write_text("")
        for name, text in changes.items():
            case.text.with_name(name).write_text(text)
        texts = texts | changes
        labels = whole(case.module(val_data_dir=case.text.parent, allow_overlap=True).val_dataloader())["labels"]
        assert labels[labels != -100].tolist() == [i for name in sorted(texts) for i in (*texts[name].encode(), 256)]
        assert len(case.writes.read_text()) == cost


def test_a_full_or_unusable_disk_costs_speed_while_the_tokens_fit_in_memory(case, monkeypatch, caplog):
    limits, module = resource.getrlimit(resource.RLIMIT_FSIZE), case.module()
    module.text_tokenizer()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        loader = module.train_dataloader()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert case.read(loader) == case.read(pickle.loads(pickle.dumps(loader))) == TEXT
    assert "kept in memory" in caplog.text and not case.files("*.part") and not case.files()
    assert case.read(case.module(cache_dir=case.writes / "below a file").train_dataloader()) == TEXT
    monkeypatch.setattr("datamodules.language.store.bundles.usable_memory", lambda: 1000)
    with pytest.raises(DataError, match=r"too many to keep in memory.*cache_size"):
        case.module(cache_size=100).setup("fit")


def test_stores_obey_cache_size_and_one_in_use_is_not_evicted(case):
    def used():
        return sum(path.stat().st_size for path in case.files("*"))

    running = case.module(cache_size=20_000).train_dataloader()
    (first,) = case.files()
    for end in "!#$":
        assert case.read(case.module(cache_size=20_000, eos_tokens=end).train_dataloader()) == TEXT
        gc.collect()
        assert 16_000 < used() <= 20_000 and first.exists()
    assert case.read(running) == TEXT


def test_runs_at_once_tokenise_once(case):
    together = FORK.Barrier(3)

    def run():
        together.wait()
        assert len(case.module().train_dataset) == 41

    processes = [FORK.Process(target=run) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert case.read() == TEXT and case.writes.read_text() == "x"
