"""Text and Hugging Face datasets: windows, documents, and files as people save them."""

import gzip
import json
import re

import numpy as np
import pytest
import tokenizers

import datamodules
from datamodules.errors import ConfigError, DataError, MissingDataError
from datamodules.language.demo import demo_documents, write_demo_tokenizer
from datamodules.language.text.files import BLOCK
from datamodules.language.text.tokenizer import Tokenizer
from tests.language.tokens import plain, trained, whole, write_byte_tokenizer


@pytest.fixture
def texts(tmp_path):
    """Writes files, and makes a module on them whose ids are character codes."""
    tokenizer = write_byte_tokenizer(tmp_path / "tokenizer")

    def make(files, **settings):
        for name, content in files.items():
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        usual = {"data_dir": tmp_path / "data", "max_sequence_length": 6, "overlap_size": 0}
        return plain("gpt_text", **usual | tokenizer | settings)

    return make


def spelt(rows):
    return ["".join({256: "|", -100: "_"}.get(token) or chr(token) for token in row) for row in rows.tolist()]


def scored(loader):
    return "".join(spelt(whole(loader)["labels"])).replace("_", "")


def everything(module):
    module.val_data_dir, module.allow_overlap = module.data_dir, True
    return scored(module.val_dataloader())


def test_windows_overlap_and_evaluation_scores_each_token_once(texts, tmp_path, backend):
    files = {"a.txt": "abcdefg", "b.txt": " \n", "c.txt": "hijklmn", "d.txt": ""}
    module = texts(files, overlap_size=2, val_data_dir=tmp_path / "data", allow_overlap=True, backend=backend)
    training = whole(module.train_dataloader())
    assert spelt(training["input_ids"]) == ["|abcde", "defg|h", "|hijkl", "ijklmn"]
    assert spelt(training["labels"]) == ["abcdef", "efg|hi", "hijklm", "jklmn|"]
    assert spelt(whole(module.val_dataloader())["labels"]) == ["abcdef", "__g|hi", "__jklm", "____n|"]
    assert texts(files, overlap_size=None, max_sequence_length=9).overlap_size == 2
    with pytest.raises(ValueError, match="overlap_size"):
        texts(files, overlap_size=6)


def test_a_short_text_is_padded_and_special_tokens_are_settable(texts):
    found = whole(texts({"a.txt": "abc"}, add_special_tokens=False, pad_tokens="!").train_dataloader())
    assert (spelt(found["input_ids"]), spelt(found["labels"])) == (["ab!!!!"], ["bc____"])
    assert scored(texts({}, eos_tokens="#").train_dataloader()) == "abc#"
    with pytest.raises(ConfigError, match="eos_tokens"):
        texts({}, eos_tokens="<none>").setup("fit")


def test_documents_are_kept_apart(texts):
    found = whole(texts({"a.txt": "ab", "b.txt": "c"}, use_vsl=True, max_sequence_length=7).train_dataloader())
    assert (spelt(found["input_ids"]), spelt(found["labels"])) == (["|ab|c||"], ["_b|_|__"])
    assert found["position_ids"].tolist() == [[0, 0, 1, 2, 0, 0, 0]]
    assert found["attention_span"].tolist() == [[0, 2, 1, 0, 0, 0, 0]]


def test_short_sequences_are_seeded_and_only_for_training(texts):
    module = texts({"a.txt": "x" * 6000}, short_sequence_prob=0.5, val_fraction=0.1)
    twin = texts({}, short_sequence_prob=0.5, val_fraction=0.1)
    lengths = [(whole(each.train_dataloader())["labels"] != -100).sum(axis=1) for each in (module, twin)]
    assert np.array_equal(*lengths) and set(lengths[0]) == {1, 2, 3, 4, 6} and 0.44 < (lengths[0] == 6).mean() < 0.56
    assert len(scored(module.val_dataloader())) > 580


def test_a_holdout_shares_no_token_with_overlapping_training_windows(texts):
    module = texts({"a.txt": "".join(map(chr, range(33, 124))).replace("_", "")}, overlap_size=4, val_fraction=0.3)
    training, held = set(scored(module.train_dataloader())), scored(module.val_dataloader())
    assert len(held) == len(set(held)) > 20 and len(training) > 55 and not training & set(held)


def test_files_as_people_save_them(texts):
    lines = b'\xef\xbb\xbf{"text": "one"}\r\n\r\n{"text": null}\r\n{"text": "two"}'
    files = {"a.TXT": b"\xef\xbb\xbfx\r\ny", "b.jsonl": lines, "sub/c.jsonl.gz": gzip.compress(lines), ".d.txt": "no"}
    assert everything(texts(files)) == "x\ny|one|two|one|two|"


def test_globs_lists_and_split_folders(texts, tmp_path):
    module = texts({"train/a.txt": "aaaaaa", "train/b.md": "bbb", "val/c.txt": "ccc"}, val_fraction=None)
    assert (set(scored(module.train_dataloader())), scored(module.val_dataloader())) == (set("ab|"), "ccc|")
    module = texts({}, data_dir=str(tmp_path / "data" / "**" / "*.txt"))
    assert (set(scored(module.train_dataloader())), scored(module.val_dataloader())) == (set("a|"), "ccc|")
    (listing := tmp_path / "list.txt").write_text(f"\ufeff{tmp_path}/data/val/c.txt\r\n\r\ndata/train/b.md \r\n")
    assert (
        scored(texts({}, data_dir=None, metadata_files=listing, max_sequence_length=8).train_dataloader()) == "ccc|bbb|"
    )
    listing.write_text("\nmissing.txt\n")
    with pytest.raises(MissingDataError, match=r"Line 2 of .*list\.txt"):
        texts({}, data_dir=None, metadata_files=listing).setup("fit")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.txt", b"caf\xe9", "b.txt is not UTF-8"),
        ("b.txt", "text".encode("utf-16-le"), "b.txt holds zero bytes"),
        ("b.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:20], "Cannot read .*b.txt.gz"),
        ("b.jsonl", '\n{"text": ', "Line 2 of .*b.jsonl is not JSON"),
        ("b.jsonl", '{"Text": "x"}', "Line 1 of .*b.jsonl.*Did you mean 'Text'"),
        ("b.jsonl", '{"text": 5}', "not a text column"),
        ("b.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("b.jsonl", json.dumps({"text": "x" * 99}), "max_read_bytes"),
    ],
)
def test_bad_text_is_named_or_skipped(texts, name, content, cause):
    with pytest.raises(DataError, match=cause):
        texts({"a.txt": "a", name: content, "c.txt": "c"}, max_read_bytes=50).setup("fit")
    assert everything(texts({}, on_error="skip", max_read_bytes=50)) == "a|c|"


@pytest.mark.parametrize("adds_a_space", [False, True])
def test_cutting_a_long_document_changes_no_token(tmp_path, adds_a_space):
    definition = json.loads(write_demo_tokenizer(tmp_path).definition)
    if adds_a_space:
        definition["normalizer"] = {"type": "Prepend", "prepend": " "}
    tokenizer, text = Tokenizer(json.dumps(definition), "test"), "\n\n".join(demo_documents(60))
    pieces = list(tokenizer.pieces(text[start : start + 1000] for start in range(0, len(text), 1000)))
    assert max(map(len, pieces)) < 4000 < len(text) / 4
    assert [token for ids in tokenizer.encode(pieces) for token in ids] == tokenizer.encode([text])[0]


def test_id_70000_survives_the_store_and_an_export(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "low": 1, "high": 70_000}, unk_token="low"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "tokenizer.json").write_text(words.to_str().replace('"low":1,', '"low":1,"high":70000,'))
    (tmp_path / "in" / "a.txt").write_text("low high")
    module = plain("gpt_text", tmp_path / "in", max_sequence_length=3)
    module.export(tmp_path / "out")
    assert whole(module.train_dataloader())["labels"].tolist() == [[1, 70_000, 0]]
    assert trained("gpt_hdf5", tmp_path / "out")["labels"].tolist() == [[1, 70_000, 0]]


@pytest.fixture
def eli5(tmp_path):
    """Local rows with ELI5's columns, and a tokenizer folder."""
    rows = [{"q_id": str(n), "answers": {"text": [f"a{n}", f"b{n}"], "score": [1, 2]}} for n in range(30)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_byte_tokenizer(folder := tmp_path / "tokenizer")
    (folder / "vocab.bpe").rename(folder / "merges.txt")
    (folder / "encoder.json").rename(folder / "vocab.json")
    return rows, tmp_path / "data", folder


def test_eli5_joins_answers_separates_rows_and_holds_out_the_same_rows_from_any_format(eli5, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows, folder, tokenizer = eli5
    dataset = datasets.Dataset.from_list(rows)
    first = datamodules.create("eli5", data_dir=folder, tokenizer=tokenizer, max_rows=20)
    held = list(map(int, re.findall(r"a(\d+)", scored(first.val_dataloader()))))
    assert len(held) == 4
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "rows.parquet")
    before = set(tmp_path.rglob("*"))
    for where in (
        {"data_dir": folder},
        {"data_dir": tmp_path / "saved"},
        {"data_dir": tmp_path / "rows.parquet"},
        {"dataset_path": "json", "data_files": str(folder / "*.jsonl")},
    ):
        module = datamodules.create("eli5", tokenizer=tokenizer, max_rows=20, batch_size=1, **where)
        assert scored(module.val_dataloader()) == "".join(f"a{n} b{n}|" for n in held)
        assert scored(module.train_dataloader()) == "".join(f"a{n} b{n}|" for n in range(20) if n not in held)
    assert set(tmp_path.rglob("*")) == before


def test_a_tokenizer_among_the_rows_is_not_data(eli5):
    pytest.importorskip("datasets")
    tokenizer = write_demo_tokenizer(eli5[1])
    labels = trained("eli5", eli5[1], max_rows=2)["labels"]
    assert tokenizer.decode(labels[labels != -100].tolist()) == "a0 b0<|endoftext|>a1 b1<|endoftext|>"


def test_a_datasets_own_splits_and_edits_are_followed(eli5):
    pytest.importorskip("datasets")
    _, folder, tokenizer = eli5
    (folder / "rows.jsonl").rename(folder / "train.jsonl")
    for word in ("old", "new"):
        (folder / "validation.jsonl").write_text(json.dumps({"q_id": word, "answers": {"text": ["x"], "score": [1]}}))
        module = datamodules.create("huggingface", data_dir=folder, tokenizer=tokenizer, text_column="q_id")
        assert scored(module.val_dataloader()) == scored(module.predict_dataloader()) == f"{word}|"
    module.text_column = "body"
    with pytest.raises(ConfigError, match="columns are"):
        module.setup("fit")


ROWS = [{"id": 1, "text": "007"}, {"id": 2, "text": "a,\nb"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", ',id,text\r\n0,1,007\r\n1,2,"a,\nb"\r\n'),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps({"id": {"5": 1, "0": 2}, "text": {"5": "007", "0": "a,\nb"}}, indent=1)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
    ],
)
def test_rows_are_read_as_pandas_and_jq_save_them(texts, tmp_path, name, content):
    assert (
        everything(texts({name: content})) == everything(texts({}, data_dir=tmp_path / "data" / name)) == "007|a,\nb|"
    )


def test_text_that_parquet_holds_as_bytes(texts, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"text": [b"one", b"two"]}), tmp_path / "a.parquet")
    assert everything(texts({}, data_dir=tmp_path / "a.parquet")) == "one|two|"


def test_a_stray_zero_byte_does_not_make_a_text_binary(texts):
    assert len(texts({"a.txt": "a " * (BLOCK // 2) + "\0b"}).train_dataset) > BLOCK // 7
