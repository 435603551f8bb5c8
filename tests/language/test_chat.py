"""Conversations: their ids are Transformers', only answers are scored, and packing changes no loss."""

import json
import math
import os
import sys
from datetime import date

import numpy as np
import pytest
import torch

import datamodules
from datamodules.cli import main
from datamodules.errors import ConfigError, DataError
from datamodules.language.chat.packing import pack
from datamodules.language.chat.renderer import Renderer
from datamodules.language.demo import write_demo_tokenizer
from datamodules.models.hf import HuggingFaceModel
from tests.language.tokens import plain
from tests.support import quiet_trainer

transformers = pytest.importorskip("transformers")

CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<go>assistant:{% endif %}"
BODY = "{{ m.content | trim }}" + CALLS
TEMPLATES = {
    "plain": "{{ bos_token }}{% for m in messages %}<go>{{ m.role }}:" + BODY + "<end> {% endfor %}" + PROMPT,
    "marked": "{% for m in messages %}<go>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}"
    + BODY
    + "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<end> {% endfor %}",
    "marked with its header": "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}<go>assistant:"
    + BODY
    + "<end>{% endgeneration %}{% else %}<go>{{ m.role }}:{{ m.content }}<end>{% endif %}{% endfor %}"
    + PROMPT,
    "header in the turn before": "{% for m in messages %}{% if m.role == 'assistant' %}"
    + BODY
    + "<end>{% else %}[{{ m.content }}]{{ '<go>' if m.role != 'system' }}{% endif %}{% endfor %}",
    "by index": "{% for i in range(messages | length) %}{% set m = messages[i] %}<go>{{ m.role }}:"
    + BODY
    + "<end> {% endfor %}"
    + PROMPT,
    "moves the system turn": "{% for m in messages if m.role != 'system' %}<go>{{ m.role }}:"
    "{{ messages[0].content if loop.revindex <= 2 and m.role == 'user' }}" + BODY + "<end> {% endfor %}" + PROMPT,
    "dated": "{{ strftime_now('%d %b %Y') }}{% for m in messages %}<go>{{ m.role }}:" + BODY + "<end>{% endfor %}",
}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "<é>"}}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


TALK = [said("system", "Be brief."), said("user", "The cat"), said("assistant", "The cat"), said("user", "東京?")]
TALK += [said("assistant", "", tool_calls=[CALL]), said("tool", "near"), said("assistant", " <b>é owl ")]
ANSWERS = ["The cat<end>", '<call>{"name": "add", "arguments": {"a": "<é>"}}<end>', "<b>é owl<end>"]
ONE = [said("user", "Say it.\n\nNow"), said("assistant", "It.")]


@pytest.fixture
def tokenizer(tmp_path):
    write_demo_tokenizer(tmp_path)
    special = {"bos_token": "<s>", "eos_token": "<end>", "extra_special_tokens": ["<go>"]}
    made = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"), **special)
    made.chat_template = TEMPLATES["plain"]
    return made


@pytest.fixture
def chat(tmp_path, tokenizer):
    def make(rows, name="chat", **settings):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return plain(name, path, **{"tokenizer": tokenizer} | settings)

    return make


def first_batch(module):
    return next(iter(module.train_dataloader()))


def scored(tokenizer, labels):
    """Each run of scored labels, as text."""
    runs = np.split(labels.numpy(), np.flatnonzero(np.diff(labels.numpy() == -100)) + 1)
    return [tokenizer.decode(run.tolist()) for run in runs if run[0] != -100]


@pytest.mark.parametrize("way", ["bytes", "offsets", "prefixes"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_ids_are_transformers_and_only_answers_are_scored(chat, tokenizer, monkeypatch, template, way):
    if way != "bytes":
        monkeypatch.setattr("datamodules.language.text.word_rules.is_byte_level", lambda _: False)
    if way == "prefixes":
        monkeypatch.setattr("datamodules.language.text.tokenizer.Tokenizer.has_offsets", False)
    tokenizer.chat_template = TEMPLATES[template]
    for train_on, expected in (("assistant", ANSWERS), ("last", ANSWERS[-1:])):
        batch = first_batch(chat([{"messages": TALK}], train_on=train_on))
        assert batch["input_ids"][0].tolist() == tokenizer.apply_chat_template(TALK)["input_ids"]
        assert scored(tokenizer, batch["labels"][0]) == expected
    batch = first_batch(chat([{"messages": TALK}], train_on="all"))
    assert batch["labels"][0].tolist() == [*batch["input_ids"][0, 1:].tolist(), -100]


def test_a_template_that_drops_earlier_reasoning(chat, tokenizer):
    tokenizer.chat_template = TEMPLATES["plain"].replace(
        "m.content |", "m.content.split('</t>')[0 if loop.last else -1] |"
    )
    messages = [said("user", "a"), said("assistant", "hm</t>b"), said("user", "c"), said("assistant", "d")]
    assert scored(tokenizer, first_batch(chat([{"messages": messages}]))["labels"][0]) == ["b<end>", "d<end>"]


@pytest.mark.parametrize("opening", ["{{ bos_token }}", "<go>system:Be kind.<end>"])
def test_what_a_template_writes_before_an_opening_answer_is_not_scored(chat, tokenizer, opening):
    first = "{% if loop.first %}" + opening + "{% endif %}"
    tokenizer.chat_template = (
        "{% for m in messages %}" + first + "<go>{{ m.role }}:" + BODY + "<end>{% endfor %}" + PROMPT
    )
    batch = first_batch(chat([{"messages": [said("assistant", "Hello."), *ONE]}]))
    assert scored(tokenizer, batch["labels"][0]) == ["Hello.<end>", "It.<end>"]


def test_rows_are_read_as_tables_and_published_datasets_spell_them(chat, tokenizer, backend):
    talk = [said("user", "6 x 7?"), said("assistant", "42")]
    rows = [
        {"question": "6 x 7?", "answer": 42},
        {"input": "6 x 7?", "output": "42"},
        {"Instruction": "6 x 7?", "Input": math.nan, "Output": "42"},
        {"instruction": "6 x 7?", "output": "42", "prompt": "### 6 x 7? ### 42"},
        {"messages": repr(talk)},
        {"prompt": repr(talk[:1]), "completion": json.dumps(talk[1:])},
        {"conversations": {"from": ["Human", "Assistant"], "value": ["6 x 7?", "42"]}},
    ]
    ids = first_batch(chat(rows, batch_size=9, backend=backend))["input_ids"]
    assert ids.tolist() == [tokenizer.apply_chat_template(talk)["input_ids"]] * len(rows)
    pairs = [
        {"system_prompt": "Be brief.", "question": "6 x 7?", "chosen": "42", "rejected": "[{}]"},
        {"system": "Be brief.", "chosen": repr(talk), "rejected": json.dumps([talk[0], said("assistant", "[{}]")])},
    ]
    batch, expected = (
        first_batch(chat(pairs, "preference")),
        tokenizer.apply_chat_template([TALK[0], *talk])["input_ids"],
    )
    assert batch["input_ids"][:2, : len(expected)].tolist() == [expected] * 2
    assert [scored(tokenizer, row) for row in batch["labels"][2:]] == [["[{}]<end>"]] * 2
    with pytest.raises(DataError, match="chosen is not JSON"):  # As NumPy prints an array, without commas.
        first_batch(chat([{"prompt": "a", "chosen": f"[{talk[0]}\n {talk[1]}]", "rejected": "b"}], "preference"))
    with pytest.raises(DataError, match="its choices would be left out"):
        first_batch(chat([{"question": "Which?", "choices": ["a", "b"], "answer": 1}]))


def test_every_format_gives_the_same_batch(chat, tokenizer, tmp_path, backend):
    rows = [
        {"messages": ONE},
        {"conversations": [{"from": "human", "value": ONE[0]["content"]}, {"from": "gpt", "value": "It."}]},
        {"instruction": "Say it.", "input": "Now", "output": "It."},
        {"prompt": ONE[0]["content"], "completion": "It."},
        {"instruction": "Say it.", "context": "Now", "response": "It."},
        {"messages": json.dumps(ONE[:1]), "response": "It."},
        {"instruction": "Say it.", "instances": [{"input": "Now", "output": "It."}]},
        {"messages": [said("user", [{"type": "text", "text": text} for text in ("Say it.", "\n\nNow")]), ONE[1]]},
    ]
    batch = first_batch(chat([*rows, {"prompt": TALK[:-1], "completion": TALK[-1:]}], batch_size=9, backend=backend))
    ids = tokenizer.apply_chat_template(ONE)["input_ids"]
    assert batch["input_ids"].shape == (9, len(tokenizer.apply_chat_template(TALK)["input_ids"]))
    assert batch["input_ids"][:8, : len(ids)].tolist() == [ids] * 8
    assert [scored(tokenizer, row) for row in batch["labels"]] == [["It.<end>"]] * 8 + [ANSWERS[-1:]]
    other = {"type": "function", "function": {"name": "neg", "arguments": {"b": 1}}}
    rows = [{"messages": TALK}, {"messages": [ONE[0], said("assistant", "", tool_calls=[other])]}]
    expected, datasets = first_batch(chat(rows)), pytest.importorskip("datasets")
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(table := pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    datasets.Dataset(table).save_to_disk(tmp_path / "saved")
    for name in ("a.json", "a.parquet", "saved"):
        found = first_batch(plain("chat", tmp_path / name, tokenizer=tokenizer))
        assert all(torch.equal(found[key], expected[key]) for key in expected), name


@pytest.mark.parametrize(
    "content",
    [
        'instruction,input,output\n"Say, it.",NA,007\nGo,,"a\nb"\n',
        '\ufeffA title;;\r\n;;\r\nInstruction ;Input;OUTPUT\r\nSay, it.;NA;007\r\n;;\r\nGo;;"a\r\nb"\r\n;;\r\n',
        'sep=\t\nid\toutput\tinstruction\tinput\n1\t007\tSay, it.\tNA\t\n2\t"a\nb"\tGo\n',
        'instruction, input, output\n"Say, it.", NA, 007\n\nGo, , "a\nb"',
    ],
    ids=range(4),
)
def test_a_csv_file_is_read_as_spreadsheets_save_it(chat, tokenizer, tmp_path, content):
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    expected = first_batch(
        chat([{"prompt": "Say, it.\n\nNA", "completion": "007"}, {"prompt": "Go", "output": "a\nb"}])
    )
    assert torch.equal(first_batch(plain("chat", path, tokenizer=tokenizer))["input_ids"], expected["input_ids"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('prompt,completion\n"a\nb",c\nWell, then,d\n', "Line 4 of .* has 3 cells under 2 columns"),
        ('prompt,completion\na,"b\nc,d\n', "Line 2 of .* is not CSV"),
        ("prompt,completion,label\na,b,FALSE\n", "Line 2 of .*answer to avoid"),
        ("prompt,completion\na,\n", "Line 2 of .*it needs"),
        ("prompt,Prompt,completion\na,b,c\n", "two columns named prompt"),
    ],
    ids=range(5),
)
def test_a_faulty_csv_file_is_refused_at_its_line(tokenizer, tmp_path, content, cause):
    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(DataError, match=cause):
        plain("chat", path, tokenizer=tokenizer).setup("fit")


def test_show_marks_the_tokens_that_are_scored(chat):
    (panel,) = chat([{"messages": ONE}]).show(count=1).axes
    cells = zip(panel.texts, panel.patches, strict=True)
    assert (
        "".join(text.get_text() for text, box in cells if box.get_facecolor()[2] > box.get_facecolor()[0]) == "It.<end>"
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": ONE[:1]}, "nothing to score"),
        ({"messages": [ONE[0], ONE[1] | {"weight": 0}]}, "nothing to score"),
        ({"messages": ONE, "images": ["a.png"]}, "images would be left out.*on_error=skip"),
        ({"messages": []}, "list of messages"),
        ({"messages": [said("robot", "x")]}, "role 'robot'"),
        ({"messages": [ONE[0], said("assistant", 7)]}, "must be text"),
        ({"messages": [said("user", [{"type": "image"}]), ONE[1]]}, "takes only text"),
        ({"messages": [ONE[0], said("assistant", "", tool_calls=["add"])]}, "tool_calls must be"),
        ({"instruction": "a", "instances": [{"output": "b"}] * 2}, "list of one"),
        ({"prompt": "a", "completion": "\ud800"}, "surrogate"),
        ({"prompt": "a", "completion": "b", "label": False}, "answer to avoid"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "data=preference"),
    ],
)
def test_a_bad_row_is_named_or_skipped(chat, row, cause):
    rows = [{"messages": ONE}, row, {"messages": TALK}]
    with pytest.raises(DataError, match=rf"Line 2 of .*rows\.jsonl: .*{cause}"):
        chat(rows).setup("fit")
    loader = chat(rows, on_error="skip").train_dataloader()
    assert list(loader.skipped) == ["rows.jsonl line 2"] and loader.dataset.name(1) == "rows.jsonl line 3"
    assert torch.equal(next(iter(loader))["labels"], first_batch(chat(rows[::2]))["labels"])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages | reverse | map(attribute='content') | join }}", "cannot be found"),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "cannot be found"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'x' * 10 ** 12 }}", "too large"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_at_its_row(chat, template, cause):
    with pytest.raises(DataError, match=f"Line 1 of .*{cause}"):
        chat([{"messages": ONE}], chat_template=template).setup("fit")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{ 'with ' + call.function.arguments }}", 'addwith {"a": "<é>"}<end>'),
        ("{% for name, value in call.function.arguments | items %}{{ name }}={{ value }}{% endfor %}", "adda=<é><end>"),
    ],
)
def test_tool_calls_are_spelt_as_the_template_takes_them(chat, tokenizer, written, expected):
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.name }}" + written + "{% endfor %}"
    tokenizer.chat_template = TEMPLATES["plain"].replace(BODY, "{{ '' + m.content }}" + calls)
    as_text = {"function": {"name": "add", "arguments": '{"a": "<é>"}'}}
    rows = [{"messages": [ONE[0], said("assistant", None, tool_calls=[call])]} for call in (CALL, as_text)]
    assert [scored(tokenizer, row) for row in first_batch(chat(rows))["labels"]] == [[expected]] * 2


def test_sharegpts_tools_get_the_wrappers_and_ids_that_a_template_needs(chat, tokenizer):
    body = "{{ '' + m.tool_call_id + m.name if m.role == 'tool' }}{{ m.content }}"
    body += "{% for call in m.tool_calls or [] %}{{ call.function.name + call.id }}{% endfor %}"
    template = "{{ tools[0].function.name }}" + TEMPLATES["plain"].replace(BODY, body)
    turns = [("human", "Go"), ("function_call", '{"name": "add"}'), ("observation", "=3"), ("gpt", "Three")]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": '[{"name": "add"}]'}
    batch = first_batch(chat([row], chat_template=template))
    assert scored(tokenizer, batch["labels"][0]) == ["addcall00001<end>", "Three<end>"]
    assert "tool:call00001add=3" in tokenizer.decode(batch["input_ids"][0])


def test_a_template_that_takes_only_parts_gets_texts_as_parts(chat, tokenizer):
    template = TEMPLATES["plain"].replace(BODY, "{% for part in m.content %}{{ part.text }}{% endfor %}")
    batch = first_batch(chat([{"prompt": "東", "completion": "京"}], chat_template=template))
    assert scored(tokenizer, batch["labels"][0]) == ["京<end>"]


def test_a_template_that_drops_tool_calls_is_refused(chat):
    with pytest.raises(DataError, match=r"Line 1 of .*leaves out the call of 'add' in message 5"):
        chat([{"messages": TALK}], chat_template=TEMPLATES["plain"].replace(CALLS, "")).setup("fit")


@pytest.mark.skipif(sys.platform != "linux", reason="Only there are processes forked.")
@pytest.mark.parametrize("killed", [False, True])
def test_rendering_in_processes_changes_nothing(chat, tmp_path, monkeypatch, killed):
    rows = [{"messages": [*TALK, said("user", str(number)), said("assistant", "é" * number)]} for number in range(30)]
    rows[7], render, parent = {"messages": ONE[:1]}, Renderer.__call__, os.getpid()
    expected = first_batch(chat(rows, on_error="skip", batch_size=29))

    def noted(*arguments):
        if os.getpid() != parent:
            (tmp_path / "forked").touch()
            if killed:
                os._exit(9)
        return render(*arguments)

    monkeypatch.setattr(Renderer, "__call__", noted)
    monkeypatch.setattr("datamodules.core.loader.placement.Placement.cores", lambda _: 2)
    for name in ("_WORTH_A_FORK", "_BATCH_CHARACTERS"):
        monkeypatch.setattr(f"datamodules.language.store.tokenise.{name}", 3000)
    loader = chat(rows, on_error="skip", batch_size=29).train_dataloader()
    assert all(torch.equal(value, expected[name]) for name, value in next(iter(loader)).items())
    assert (tmp_path / "forked").exists() and list(loader.skipped) == ["rows.jsonl line 8"]


def test_check_reports_a_bad_row(chat, tokenizer, tmp_path, capsys):
    tokenizer.save_pretrained(tmp_path / "saved")
    path = chat([{"messages": ONE}, {"messages": ONE[:1]}]).data_dir
    assert main(["check", "chat", f"data.data_dir={path}", f"data.tokenizer={tmp_path / 'saved'}"]) == 1
    assert "Line 2 of" in capsys.readouterr().out


def test_check_reports_packing(chat, tokenizer, tmp_path, capsys):
    tokenizer.save_pretrained(tmp_path / "saved")
    path, length = chat([{"messages": ONE}] * 3).data_dir, len(tokenizer.apply_chat_template(ONE)["input_ids"])
    settings = (
        f"data_dir={path} tokenizer={tmp_path}/saved val_fraction=0 batch_size=1 max_sequence_length={2 * length}"
    )
    assert main(["check", "chat", "data.pack=true", *(f"data.{each}" for each in settings.split())]) == 0
    report = capsys.readouterr().out
    assert "Rows are packed" in report and "The 2 training rows are 75.0% full" in report


def test_a_resumed_run_keeps_the_date_on_which_it_began(chat, monkeypatch):
    def loader(day):
        monkeypatch.setattr("datamodules.language.chat.module.date", type("Day", (date,), {"today": lambda: day}))
        return chat([{"messages": ONE}] * 3, chat_template=TEMPLATES["dated"], batch_size=1).train_dataloader()

    expected = next(batches := iter(first := loader(date(2025, 1, 1))))["input_ids"]
    next(batches)
    state, later = first.state_dict(), loader(date(2025, 1, 2))
    assert not torch.equal(later.dataset[0]["input_ids"], expected[0])
    later.load_state_dict(state)
    assert [batch["input_ids"].tolist() for batch in later] == [expected.tolist()]


def test_nothing_is_truncated_unless_asked(chat, tokenizer):
    rows, ids = [{"messages": ONE}, {"messages": TALK}], tokenizer.apply_chat_template(TALK)["input_ids"]
    with pytest.raises(DataError, match=rf"rows\.jsonl line 2 has {len(ids)} tokens.*on_overflow"):
        chat(rows, max_sequence_length=60).setup("fit")
    assert first_batch(chat(rows, max_sequence_length=60, on_overflow="truncate"))["input_ids"][1].tolist() == ids[:60]
    loader = chat(rows, max_sequence_length=60, on_overflow="skip").train_dataloader()
    assert len(loader.dataset) == 1 and list(loader.skipped) == ["rows.jsonl line 2"]
    with pytest.raises(DataError, match=r"line 1 .* nothing to score within"):
        chat(rows, max_sequence_length=10, on_overflow="truncate").setup("fit")


@pytest.mark.parametrize(("low", "high", "room"), [(20, 400, 2048), (150, 700, 1024), (2, 128, 128), (50, 70, 1024)])
def test_packed_rows_are_99_percent_full(low, high, room):
    lengths = np.random.default_rng(0).integers(low, high, 5000)
    order, ends = pack(lengths, room)
    filled = np.diff(lengths[order].cumsum()[ends - 1], prepend=0)
    assert sorted(order) == list(range(5000)) and filled.max() <= room and filled.mean() > 0.99 * room


def test_preference_stacks_chosen_and_then_rejected(chat, tokenizer, backend):
    prompt, good, bad = TALK[:4], [said("assistant", "Yes")], [said("assistant", "No, not at all")]
    rows = [
        {"prompt": prompt, "chosen": good, "rejected": bad},
        {"prompt": "ignored", "chosen": prompt + good, "rejected": prompt + bad},
        {"prompt": "Well?", "chosen": "Yes", "rejected": "No, not at all"},
    ]
    module = chat(rows, "preference", backend=backend, pad_last=True, with_index=True)
    batch, answers = first_batch(module), [["Yes<end>"]] * 3 + [[]] + [["No, not at all<end>"]] * 3 + [[]]
    assert [scored(tokenizer, row) for row in batch["labels"]] == answers and batch["index"].tolist() == [0, 1, 2, -1]
    assert batch["input_ids"][5].tolist() == tokenizer.apply_chat_template(prompt + bad)["input_ids"]
    assert tokenizer.decode(batch["input_ids"][0][batch["completion_mask"][0] == 1]) == "Yes<end>"
    assert torch.equal(module.train_dataset[1]["labels"], batch["labels"][1::4])
    assert [panel.get_title("left").split(":")[0] for panel in module.show(count=1).axes] == [
        "sample 0, chosen",
        "sample 0, rejected",
    ]
    packed = first_batch(chat(rows, "preference", backend=backend, pack=True, max_sequence_length=300))
    assert [scored(tokenizer, row) for row in packed["labels"]] == [answers[0] * 3, answers[4] * 3]


def tiny_model(folder, kind="llama"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=400, initializer_range=0.3, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
    return HuggingFaceModel(str(folder / kind), lr=0.02)


def test_packed_and_unpacked_losses_agree_and_training_lowers_them(tmp_path, backend):
    def demo(**settings):
        return datamodules.create("chat", data_dir="demo", backend=backend, **settings)

    model, packed = tiny_model(tmp_path), demo(pack=True, max_sequence_length=200)
    before, again = (quiet_trainer().validate(model, data, verbose=False)[0] for data in (demo(), packed))
    assert before == pytest.approx(again, rel=1e-4) and math.log(before["val/perplexity"]) == pytest.approx(
        before["val/loss"]
    )
    batch = next(iter(demo(val_batch_size=999).val_dataloader()))
    assert model.model(**batch).loss.item() == pytest.approx(before["val/loss"], rel=1e-4)
    quiet_trainer(max_steps=20, limit_val_batches=0).fit(model, packed)
    assert quiet_trainer().validate(model, packed, verbose=False)[0]["val/loss"] < 0.7 * before["val/loss"]
    with pytest.raises(ConfigError, match="see each other"):
        quiet_trainer().validate(tiny_model(tmp_path, "bloom"), packed, verbose=False)


def test_a_reference_model_says_that_it_leaves_the_rejected_answers_unused(tmp_path, caplog):
    for name, warnings in (("chat", 0), ("preference", 1)):
        quiet_trainer(max_steps=2, limit_val_batches=0).fit(tiny_model(tmp_path), plain(name, "demo"))
        assert caplog.text.count("does not use the rejected") == warnings


class WithSgd(HuggingFaceModel):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


@pytest.mark.parametrize(("ranks", "accumulated"), [(1, 4), (2, 2)])
def test_a_step_is_the_same_however_its_samples_are_divided(tmp_path, ranks, accumulated):
    reference = tiny_model(tmp_path).model
    reference(**first_batch(plain("chat", "demo", batch_size=8))).loss.backward()
    strategy = {"devices": 2, "strategy": "ddp_fork"} if ranks > 1 else {}
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0, accumulate_grad_batches=accumulated, **strategy)
    trainer.fit(model := WithSgd(str(tmp_path / "llama")), plain("chat", "demo", batch_size=2))
    for trained, start in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.allclose(trained, start - start.grad, atol=1e-5)


def test_every_preference_format_gives_the_same_batch(chat, tokenizer, tmp_path):
    prompt = [said("user", "Hi"), said("assistant", "Yes?"), said("user", "Say it.\n\nNow")]
    good, bad = [said("assistant", "It.")], [said("assistant", "No")]
    transcript = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Say it.\n\nNow\n\nAssistant:"
    openai = {"input": {"messages": prompt, "tools": []}, "preferred_output": good, "non_preferred_output": bad}
    rows = [
        openai,
        {name: json.dumps(cell) for name, cell in openai.items()},
        {"chosen": f"{transcript} It.", "rejected": f"{transcript.lstrip()} No"},
        {"prompt": transcript, "chosen": " It.", "rejected": " No"},
    ]
    expected = first_batch(chat([{"prompt": prompt, "chosen": good, "rejected": bad}] * 4, "preference"))
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([openai] * 4), tmp_path / "a.parquet")
    for module in (chat(rows, "preference"), plain("preference", tmp_path / "a.parquet", tokenizer=tokenizer)):
        found = first_batch(module)
        assert all(torch.equal(found[key], expected[key]) for key in expected)
    quoting = {"prompt": "Write a dialogue.", "chosen": f"{transcript} It.", "rejected": f"{transcript} No"}
    assert scored(tokenizer, first_batch(chat([quoting], "preference"))["labels"][1]) == [
        f"{transcript.lstrip()} No<end>"
    ]


def test_no_part_of_a_task_is_left_out_or_said_twice(chat, tokenizer):
    rows = [
        {"prompt": "Say it.", "input": "Now", "output": "It."},
        {"prompt": "Say it.", "context": "Now", "completion": "It."},
        {"instruction": "Say it.", "question": "Now", "answer": "It."},
        {"prompt": "Say it.\n\nNow", "question": "Say it. Now", "input": "", "response": "It."},
    ]
    assert first_batch(chat(rows))["input_ids"].tolist() == [tokenizer.apply_chat_template(ONE)["input_ids"]] * 4
