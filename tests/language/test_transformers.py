"""Ids and packed batches, against Transformers."""

import json
import random
from itertools import pairwise

import pytest
import tokenizers
import torch

from datamodules.language.demo import demo_documents, write_demo_tokenizer
from datamodules.language.text import word_cache, word_rules
from datamodules.language.text.find_tokenizer import find_tokenizer
from datamodules.language.text.tokenizer import BulkEncoder, Tokenizer
from tests.language.test_hub import fetched
from tests.language.tokens import plain, trained

transformers = pytest.importorskip("transformers")
TEXTS = ["Hello,  12 worlds!\n\n  3", " naïve <mask> 東京 </s> <|endoftext|> <extra>", "x"]


def awkward_texts():
    draw = random.Random(0)
    atoms = [*"ab1 \n\t\r.'é\u0301東\u00a0\u0085\u2003\u3000\u1680я\x1c\0▁ﬁ", " ", " ", "'s", "<s>", "<m>", "🙂"]
    texts = ["".join(draw.choices(atoms, k=draw.randrange(40))) for _ in range(3000)]
    return texts + [" 1," * 150] * 10  # More words than half the bytes.


def assert_cached_ids_equal(library, texts):
    encode = BulkEncoder(tokenizer := Tokenizer(library.to_str(), "test"))
    assert tokenizer.word_cache() is not None
    for start in range(0, len(texts), 10):
        ids, counts = encode(batch := texts[start : start + 10])
        expected = [each.ids for each in library.encode_batch(batch, add_special_tokens=False)]
        assert ids.tolist() == [token for each in expected for token in each]
        assert counts.tolist() == list(map(len, expected))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_the_word_cache_changes_no_id_of_a_tokenizer_that_drops_spaces(name):
    fetched(name, "tokenizer.json")
    reference = transformers.AutoTokenizer.from_pretrained(name)
    assert_cached_ids_equal(reference.backend_tokenizer, [*awkward_texts(), " x".join(reference.all_special_tokens)])
    reference.add_tokens(["New York"])
    assert find_tokenizer(reference).word_cache() is None


def assert_ids_equal(tmp_path, given, reference, end, **settings):
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    expected = [ids + [end] * (ids[-1] != end) for ids in reference(TEXTS)["input_ids"]]
    for name in ("gpt_text", "huggingface"):
        labels = trained(name, path, tokenizer=given, max_sequence_length=256, **settings)["labels"]
        assert labels[labels != -100].tolist() == [token for ids in expected for token in ids]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("FacebookAI/roberta-base", 2),
        ("google-bert/bert-base-uncased", 102),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2),
    ],
)
def test_ids_are_those_of_a_published_tokenizer(tmp_path, name, end):
    fetched(name, "tokenizer.json")
    assert_ids_equal(tmp_path, name, transformers.AutoTokenizer.from_pretrained(name), end)
    assert find_tokenizer(name, as_published=True).end_id() == end


def test_ids_are_those_of_a_folder_or_an_object_in_any_form(tmp_path, backend):
    (folder := tmp_path / "old").mkdir()
    model = json.loads(write_demo_tokenizer(folder).definition)["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"]))
    config = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<extra>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    reference.save_pretrained(tmp_path / "new")
    assert reference("x")["input_ids"][0] == reference.bos_token_id
    for given in (
        folder,
        tmp_path / "new",
        tmp_path / "new" / "tokenizer.json",
        reference,
        reference.backend_tokenizer,
    ):
        assert_ids_equal(tmp_path, given, reference, reference.eos_token_id, backend=backend)
    (slow := transformers.ByT5Tokenizer()).save_pretrained(tmp_path / "slow")
    assert_ids_equal(tmp_path, tmp_path / "slow", slow, 1, backend=backend)


@pytest.mark.parametrize("pattern", [None, *sorted(word_rules._PATTERNS)], ids=range(3))
def test_the_word_cache_changes_no_id(pattern, monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 3000)
    steps, texts = tokenizers.pre_tokenizers, awkward_texts()
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = steps.ByteLevel(add_prefix_space=False, use_regex=False)  # So merges cross any boundary.
    library.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=1500, show_progress=False))
    library.add_tokens(["<s>", tokenizers.AddedToken("<m>", lstrip=True), "   "])
    assert not Tokenizer(library.to_str(), "test").is_byte_level
    split = [steps.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    library.pre_tokenizer = steps.Sequence([*split, steps.ByteLevel(add_prefix_space=False, use_regex=not pattern)])
    library.normalizer = tokenizers.normalizers.NFC() if pattern else None
    assert Tokenizer(library.to_str(), "test").is_byte_level
    assert_cached_ids_equal(library, texts)
    library.add_tokens([tokenizers.AddedToken("<r>", rstrip=True)])
    assert not Tokenizer(library.to_str(), "test").is_byte_level


@pytest.mark.parametrize("name", ["gpt_text", "chat"])
def test_flash_attention_gets_what_transformers_own_collator_gives_it(backend, name):
    packing = {"pack": True} if name == "chat" else {"use_vsl": True}
    batch = next(iter(plain(name, "demo", max_sequence_length=200, backend=backend, **packing).train_dataloader()))
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    documents = [{"input_ids": ids.tolist()} for ids in batch["input_ids"].flatten().tensor_split(starts[1:])]
    expected = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(documents)
    assert len(documents) > 8 and batch["seq_idx"].dtype == expected["seq_idx"].dtype
    for key in ("input_ids", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k"):
        torch.testing.assert_close(batch[key].flatten(), expected[key].flatten(), rtol=0, atol=0)
    for key in ("max_length_q", "max_length_k"):
        assert batch[key] == expected[key] and type(batch[key]) is type(expected[key])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "gemma2"])
def test_packed_documents_get_the_logits_that_they_have_alone(tmp_path, backend, kind):
    tokenizer = write_demo_tokenizer(tmp_path)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text[:50]}) + "\n" for text in demo_documents(6)))
    module = plain("gpt_text", tmp_path, use_vsl=True, max_sequence_length=40, pad_last=True, backend=backend)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=tokenizer.vocab_size, num_key_value_heads=2, **sizes)
    model, batch = transformers.AutoModelForCausalLM.from_config(config).eval(), next(iter(module.train_dataloader()))
    logits, ids, edges = model(**batch).logits.flatten(0, 1), batch["input_ids"].flatten(), batch["cu_seq_lens_q"]
    assert config.use_cache and edges.dtype == torch.int32 and torch.equal(edges, batch["cu_seq_lens_k"])
    assert edges[:-1].tolist() == (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    assert edges[-1] == len(ids) and batch["max_length_q"] == batch["max_length_k"] == edges.diff().max() > 10
    assert torch.equal(batch["seq_idx"], (batch["position_ids"] == 0).cumsum(1).int() - 1)
    for start, stop in pairwise(edges[:11]):
        assert torch.allclose(logits[start:stop], model(ids[None, start:stop]).logits[0], atol=1e-5)
