"""The reference model on every module, and what comes out: predictions, figures and exports."""

import json
import math
import shutil

import h5py
import numpy as np
import pytest
import torch

import datamodules
from datamodules.errors import ConfigError
from datamodules.models.gpt import GPT
from tests.language.tokens import plain, trained, whole, write_byte_tokenizer, write_h5
from tests.support import quiet_trainer


def small_gpt(module):
    torch.manual_seed(0)
    return GPT(**module.model_arguments(), width=32, layers=1, heads=2, lr=0.02)


@pytest.mark.parametrize("name", ["gpt_hdf5", "gpt_text", "huggingface", "eli5", "dummy", "chat", "preference"])
def test_the_demo_data_is_learnt(name, backend):
    length = None if name in ("chat", "preference") else 64
    module = datamodules.create(name, data_dir="demo", backend=backend, batch_size=8, max_sequence_length=length)
    trainer = quiet_trainer(max_steps=40, check_val_every_n_epoch=99, num_sanity_val_steps=0)
    trainer.fit(model := small_gpt(module), module)
    assert trainer.validate(model, module, verbose=False)[0]["val/loss"] < 0.6 * math.log(module.vocab_size)


def test_dummy_has_modelzoos_sizes_and_shifted_labels():
    module = datamodules.create("dummy", batch_size=2000)
    batch = next(iter(module.train_dataloader()))
    inputs, labels = batch["input_ids"], batch["labels"]
    lengths, inside = (labels != -100).sum(dim=1), labels[:, 1:] != -100
    assert len(module.train_dataset) == 10_000 and inputs.shape == (2000, 128) and 31_900 < inputs.max() < 32_000
    assert (lengths.min(), lengths.max()) == (64, 128) and not inputs[labels == -100].any()
    assert torch.equal(labels[:, :-1][inside], inputs[:, 1:][inside])


def test_packed_documents_do_not_see_each_other():
    model, ids = GPT(50, width=16, layers=2, heads=2), torch.tensor([[1, 2, 3, 4, 5, 0]])
    packed = model(ids, torch.tensor([[0, 1, 2, 0, 1, 0]]), torch.tensor([[2, 1, 0, 1, 0, 0]]))
    assert torch.allclose(packed[:, 3:5], model(ids[:, 3:5]), atol=1e-5)
    assert not torch.allclose(packed[:, 3:5], model(ids)[:, 3:5], atol=1e-5)


def test_a_mixtures_loss_is_logged_by_source_and_predictions_are_written(tmp_path):
    streams = {"a": np.arange(41) % 7, "b": np.arange(101) % 30}
    mixture = [{"data_dir": write_h5(tmp_path / name / "x.h5", ids), "weight": 1} for name, ids in streams.items()]
    module = plain(
        "gpt_hdf5", mixture=mixture, val_mixture=mixture, allow_overlap=True, max_sequence_length=10, pad_last=True
    )
    model = small_gpt(module)
    losses = [
        torch.nn.functional.cross_entropy(model(ids[:-1].view(-1, 10)).flatten(0, 1), ids[1:]).item()
        for ids in map(torch.from_numpy, streams.values())
    ]
    logged = quiet_trainer().validate(model, module, verbose=False)[0]
    assert [logged["val/loss_source0"], logged["val/loss_source1"]] == pytest.approx(losses)
    assert logged["val/loss"] == pytest.approx((40 * losses[0] + 100 * losses[1]) / 140)
    tested = quiet_trainer().test(model, module.val_dataloader(), verbose=False)
    assert tested[0]["test/loss"] == pytest.approx(logged["val/loss"])
    quiet_trainer(callbacks=[module.prediction_writer(tmp_path / "out")]).predict(model, module)
    (written,) = (tmp_path / "out").iterdir()
    lines = [json.loads(line) for line in written.read_text().splitlines()]
    assert [line["index"] for line in lines] == list(range(14)) and lines[4]["name"] == "source 1: b/x.h5 token 0"
    assert np.mean([line["loss"] for line in lines[:4]]) == pytest.approx(losses[0])


def test_a_figure_shows_text_as_text_and_marks_what_is_not_scored(tmp_path):
    (tmp_path / "a.txt").write_text("$\\a$\n")
    figure = plain("gpt_text", tmp_path / "a.txt", max_sequence_length=8, **write_byte_tokenizer(tmp_path)).show()
    figure.savefig(tmp_path / "shown.png")
    (panel,) = figure.axes
    assert [text.get_text() for text in panel.texts][1:6] == ["$", "\\", "a", "$", "\\n"]
    assert [patch.get_facecolor()[0] > patch.get_facecolor()[2] for patch in panel.patches] == [False] * 6 + [True] * 2


@pytest.mark.parametrize("packed", [False, True])
def test_an_export_is_modelzoo_hdf5_with_the_same_batches(tmp_path, monkeypatch, packed):
    monkeypatch.setattr("datamodules.language.results.export.SAMPLES_PER_FILE", 40)
    module = plain("gpt_text", "demo", val_fraction=0.1, use_vsl=packed)
    module.export(tmp_path / "out")
    with h5py.File(tmp_path / "out" / "train" / "examples_00000_0.h5") as file:
        data, rows = file["data"], 5 if packed else 3
        assert (data.shape, data.chunks, data.dtype, data.compression) == ((40, rows, 64), (1, rows, 64), "i4", "gzip")
        assert file.attrs["n_examples"] == 40 and data[:].min() >= 0 and np.array_equal(data[:, 0, 1:], data[:, 2, :-1])
    exported = plain("gpt_hdf5", tmp_path / "out")
    np.testing.assert_equal(trained("gpt_hdf5", tmp_path / "out"), whole(module.train_dataloader()))
    np.testing.assert_equal(whole(exported.val_dataloader()), whole(module.val_dataloader()))
    assert exported.vocab_size == module.vocab_size
    with pytest.raises(ConfigError, match="not an empty folder"):
        module.export(tmp_path / "out")


@pytest.mark.parametrize("name", ["gpt_text", "gpt_hdf5", "chat"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_tokenizer_is_found_within_the_folder_or_archive_that_wraps_a_dataset(tmp_path, name, packed):
    demo = plain(name, "demo")
    shutil.copytree(demo.roots[0], (root := tmp_path / "plain") / "top")
    if packed:
        shutil.make_archive((root := tmp_path / "packed") / "all", "zip", tmp_path / "plain", "top")
    (root / "README.md").write_text("The dataset.")
    assert plain(name, root).text_tokenizer().identity == demo.text_tokenizer().identity


def test_nothing_is_written_among_the_data_where_it_would_be_trained_on(tmp_path):
    shutil.copytree(plain("gpt_hdf5", "demo").roots[0], tmp_path / "data")
    module = plain("gpt_hdf5", tmp_path / "data")
    for write in (module.export, module.prediction_writer):
        with pytest.raises(ConfigError, match="inside the dataset"):
            write(tmp_path / "data" / "train" / "out")


def test_an_export_does_not_depend_on_partitions(tmp_path):
    module = plain("gpt_text", "demo", partitions=3, batch_size=3)
    module.export(tmp_path / "out")
    np.testing.assert_equal(trained("gpt_hdf5", tmp_path / "out"), trained("gpt_text", "demo"))
