"""Stored numbers and text are read for what they mean, and a file that changes under a run is an error."""

import bz2
import gc
import gzip
import json
import lzma
import os
import struct

import numpy as np
import psutil
import pytest
import torch

from datamodules.cli import main
from datamodules.core.hdf5.files import kept_open, open_hdf5
from datamodules.core.storage.compression import zstd
from datamodules.errors import ConfigError, DataError
from tests.language.tokens import make_samples, plain, trained, whole, write_byte_tokenizer, write_h5

TOKENS = np.arange(1000, 1041)


def llm_c(tokens, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<iii", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.astype(dtype).tobytes()


def lit_gpt(tokens, code=8, dtype="<u2"):
    return b"LITPKDS" + struct.pack("<QBQ", 1, code, len(tokens)) + tokens.astype(dtype).tobytes()


def check_says(capsys, name, **settings):
    assert main(["check", name, *(f"data.{key}={value}" for key, value in settings.items())]) == 1
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "write", [llm_c, lambda t: llm_c(t, 20240801, 7, "<u4"), lit_gpt, lambda t: lit_gpt(t, 4, "<i4")]
)
def test_a_header_gives_the_type_and_is_not_trained_on(tmp_path, backend, write):
    (tmp_path / "a.bin").write_bytes(write(TOKENS[:17]))
    (tmp_path / "b.bin").write_bytes(write(TOKENS[17:]))
    found = trained("gpt_hdf5", tmp_path, max_sequence_length=10, backend=backend)
    assert found["input_ids"].ravel().tolist() == TOKENS[:-1].tolist()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (llm_c(TOKENS)[:-2], "header describes 1,106"),
        (llm_c(TOKENS, version=2), "llm.c header of an unknown kind"),
        (llm_c(TOKENS, 20240522), "llm.c header of an unknown kind"),
        (lit_gpt(TOKENS, 6), "type code 6"),
        (lit_gpt(TOKENS, 4, "<i4"), "says that it holds int32"),
        *((library.compress(TOKENS.tobytes()), "is compressed") for library in (gzip, bz2, lzma, zstd)),
        (b"PK\3\4" + bytes(96), "as torch.save writes"),
        (struct.pack("<III", 1, 12, 94) + TOKENS.astype("<u2").tobytes(), "a chunk of litdata"),
    ],
    ids=range(11),
)
def test_check_reports_a_header_that_does_not_fit(tmp_path, capsys, content, cause):
    (tmp_path / "a.bin").write_bytes(content)
    assert cause in check_says(capsys, "gpt_hdf5", data_dir=tmp_path, token_dtype="uint16", max_sequence_length=8)


def test_check_says_how_sound_files_were_read(tmp_path, capsys):
    (tmp_path / "a.bin").write_bytes(llm_c(TOKENS))
    (tmp_path / "b.bin").write_bytes(lit_gpt(TOKENS + 50))
    assert main(["check", "gpt_hdf5", f"data.data_dir={tmp_path}", "data.max_sequence_length=8"]) == 0
    assert main(["check", "gpt_text", "data.data_dir=demo", "data.use_vsl=true"]) == 0
    said = capsys.readouterr().out
    for note in ("uint16 after an llm.c header", "uint16 after a lit-gpt", "ends with <|endoftext|> (", "are packed"):
        assert said.count(note) == 1


def test_an_id_beyond_the_recorded_vocabulary_is_an_error(tmp_path, capsys, backend):
    write_h5(tmp_path / "a.h5", make_samples(8), {"post-process": {"vocab_size": 700}})
    with pytest.raises(DataError, match=r"row 7 has the token id 707, which is outside the vocabulary of 700"):
        trained("gpt_hdf5", tmp_path, backend=backend)
    assert trained("gpt_hdf5", tmp_path, vocab_size=708)["input_ids"].max() == 707
    assert "token id 707" in check_says(capsys, "gpt_hdf5", data_dir=tmp_path)


def test_loss_weights_are_kept_or_refused(tmp_path, capsys, backend):
    data = make_samples(4)
    data[2, 1, :3] = 0, 3, 2
    write_h5(tmp_path / "in" / "a.h5", data)
    module = plain("gpt_hdf5", tmp_path / "in", batch_format="modelzoo", backend=backend)
    module.export(tmp_path / "out")
    for found in (whole(module.train_dataloader()), trained("gpt_hdf5", tmp_path / "out", batch_format="modelzoo")):
        assert np.array_equal(found["attention_mask"], data[:, 1])
    with pytest.raises(DataError, match=r"row 2 has loss weights.*batch_format=modelzoo"):
        trained("gpt_hdf5", tmp_path / "in", backend=backend)
    assert "row 2 has loss weights" in check_says(capsys, "gpt_hdf5", data_dir=tmp_path / "in")


def rewrite(path):
    path.write_bytes(path.read_bytes().replace(b"\x07", b"\x08"))


def rewrite_keeping_the_date(path):
    before = path.stat()
    rewrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = [rewrite, rewrite_keeping_the_date, lambda path: os.truncate(path, path.stat().st_size // 2)]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("options", [None, {}, {"chunks": (500,), "compression": "lzf"}])
def test_a_token_file_that_changes_during_a_run_is_an_error(tmp_path, change, options):
    tokens, path = np.arange(20_000, dtype=np.uint16), tmp_path / ("a.bin" if options is None else "a.h5")
    tokens.tofile(path) if options is None else write_h5(path, tokens, **options)
    batches = iter(plain("gpt_hdf5", path, token_dtype="uint16", max_sequence_length=100).train_dataloader())
    next(batches)
    path.chmod(0o600)
    os.link(path, tmp_path / "backup")
    assert next(batches)["input_ids"][0, 0] == 400
    change(path)
    with pytest.raises(DataError, match=rf"{path.name} has (changed|become shorter) since it was listed"):
        next(batches)


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_of_examples_that_changes_after_it_was_listed_is_an_error(tmp_path, change):
    write_h5(path := tmp_path / "a.h5", np.arange(20_000))
    with open_hdf5(str(path)), kept_open(str(path), change) as file:
        assert file.array("data", 1 << 20)[1]()[7] == 7
    change(path)
    with pytest.raises(DataError, match=r"a\.h5 has (changed|become shorter)"), kept_open(str(path), change) as file:
        file.array("data", 1 << 20)[1]()


def test_a_collected_module_closes_its_files(tmp_path):
    write_h5(tmp_path / "a.h5", make_samples(8))
    gc.collect()
    before = psutil.Process().num_fds()
    for name, folder in [("gpt_hdf5", tmp_path), ("gpt_text", "demo")] * 5:
        next(iter(plain(name, folder).train_dataloader()))
    gc.collect()
    assert psutil.Process().num_fds() <= before


@pytest.fixture
def read(tmp_path):
    """Writes a file, and gives the documents that a module finds in it."""
    write_byte_tokenizer(folder := tmp_path / "tokenizer")
    (folder / "vocab.bpe").rename(folder / "merges.txt")
    (folder / "encoder.json").rename(folder / "vocab.json")

    def documents(name, file, content=None, **settings):
        if content is not None:
            (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
        labels = trained(name, tmp_path / file, tokenizer=folder, max_sequence_length=1 << 18, **settings)["labels"]
        return "".join(map(chr, labels[labels != -100])).split(chr(256))[:-1]

    return documents


ROWS = [{"text": text, "score": 0.5} for text in ("one", "2020-01-01", "[3]")]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
BOTH = pytest.mark.parametrize("name", ["gpt_text", "huggingface"])


@BOTH
def test_rows_are_read_in_every_form(read, name, tmp_path):
    forms = {f"a.jsonl.{ending}": packer.compress(LINES) for ending, packer in
             {"gz": gzip, "xz": lzma, "bz2": bz2, "zst": zstd}.items()}  # fmt: skip
    forms |= {"shard.gz": gzip.compress(LINES), "packed.jsonl": gzip.compress(LINES), "lines.json": LINES}
    forms |= {"array.json": json.dumps(ROWS), "tall.json.zst": zstd.compress(json.dumps(ROWS, indent=2).encode())}
    forms["array.jsonl"] = json.dumps(ROWS, indent=2)
    for file, content in forms.items():
        assert read(name, file, content) == [row["text"] for row in ROWS], file
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read(name, "a.parquet") == [row["text"] for row in ROWS]


def test_an_array_larger_than_the_buffer_is_read_whole_and_a_cut_one_is_refused(read):
    texts = [f"{number} " + 'x"\\' * (number % 97) for number in range(1200)]
    content = json.dumps([{"text": text, "pad": [True, 1.5, None] * 20} for text in texts], indent=1)
    assert len(content) > 1 << 19 and read("gpt_text", "a.json", content) == texts
    for file, cut in (("b.json", content[:-1]), ("c.json", content[:5000]), ("d.jsonl.zst", zstd.compress(LINES)[:-5])):
        with pytest.raises(DataError, match=file):
            read("gpt_text", file, cut)


@BOTH
def test_a_skipped_line_costs_that_line_alone_and_comes_back_with_a_higher_limit(read, name, tmp_path, capsys):
    content = LINES + json.dumps({"text": "x" * 99}).encode() + b'\n{"text": "caf\xe9"}\n{oops\n{"text": "last"}'
    found = read(name, "a.jsonl", content, on_error="skip", max_read_bytes=50)
    assert found == ["one", "2020-01-01", "[3]", "last"]
    assert read(name, "a.jsonl", on_error="skip") == [*found[:3], "x" * 99, "last"]
    settings = {"data_dir": tmp_path / "a.jsonl", "tokenizer": tmp_path / "tokenizer", "max_read_bytes": 50}
    assert "Line 4 of" in check_says(capsys, name, **settings)


def test_a_text_file_that_fails_part_of_the_way_is_skipped_whole(read, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.txt").write_bytes(b"word " * 150_000 + b"\xff")
    (tmp_path / "data" / "b.txt").write_text(" " * 70_000 + "kept")
    assert read("gpt_text", "data", on_error="skip") == [" " * 70_000 + "kept"]


@pytest.mark.parametrize("orient", ["columns", "records", "table", "split", "index"])
def test_what_pandas_writes_as_json_is_read(read, tmp_path, orient):
    table = pytest.importorskip("pandas").DataFrame({"id": [7, 8], "text": ["one", "two"]})
    table.to_json(tmp_path / "a.json", orient=orient)
    assert read("gpt_text", "a.json") == ["one", "two"]


def test_text_in_a_cell_stays_text(read, tmp_path):
    pytest.importorskip("datasets")
    assert read("huggingface", "a.csv", "id,text\n1,NA\n2,null\n3,word\n") == ["NA", "null", "word"]
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "b.csv").write_text("id,text\n1,007\n2,1.50\n")
    assert read("huggingface", "data") == read("huggingface", "data", data_files="b.csv") == ["007", "1.50"]


def test_json_beside_text_is_a_sidecar_or_data_or_an_error(read, tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    (folder / "train.txt").write_text("plain")
    (folder / "train.json").write_text(json.dumps({"source": "a crawl", "documents": 1}, indent=1))
    assert read("gpt_text", "data") == ["plain"]
    (folder / "train.json").write_text(json.dumps(ROWS[:2]))
    assert read("gpt_text", "data") == ["one", "2020-01-01", "plain"]
    (folder / "train.json").write_text(json.dumps(ROWS[0]))
    assert read("gpt_text", "data") == ["one", "plain"]
    (folder / "train.txt").rename(folder / "a.txt")
    (folder / "train.json").unlink()
    (folder / "stats.json").write_text(json.dumps({"tokens": 5}))
    said = check_says(capsys, "gpt_text", data_dir=folder, tokenizer=tmp_path / "tokenizer")
    assert "stats.json" in said and "leave it out with exclude" in said
    assert read("gpt_text", "data", exclude="stats.json") == ["plain"]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("a.jsonl.gz", gzip.compress(LINES)[:-9], "Cannot read"),
        ("a.jsonl.zst", LINES, "not compressed with"),
        ("a.jsonl", LINES + b'{"text": 7}', "Line 4 of"),
        ("a.txt", b"caf\xe9", "Save it as UTF-8"),
    ],
    ids=range(4),
)
@pytest.mark.usefixtures("read")
def test_check_reports_text_that_cannot_be_read(tmp_path, capsys, file, content, cause):
    (tmp_path / file).write_bytes(content)
    said = check_says(capsys, "gpt_text", data_dir=tmp_path / file, tokenizer=tmp_path / "tokenizer")
    assert cause in said and file in said


def as_floats(sample):
    return {"input_ids": sample[0], "weights": sample[1] / 2}


def test_fields_that_could_have_no_effect_are_refused(tmp_path):
    write_h5(tmp_path / "a.h5", make_samples(8))
    batch = next(iter(plain("gpt_hdf5", tmp_path, dataset_map_fn=as_floats, mixed_precision=True).train_dataloader()))
    assert (batch["weights"].dtype, batch["input_ids"].dtype) == (torch.float16, torch.int32)
    for name, settings in [
        ("gpt_hdf5", {"mixed_precision": True}),
        ("chat", {"revision": "main"}),
        ("dummy", {}),
    ]:
        with pytest.raises(ConfigError, match=f"{next(iter(settings), 'data_dir')}"):
            plain(name, tmp_path, **settings).setup("fit")
