"""Images with their targets in a table. Each image's every value is ten times its number."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import datamodules
from datamodules.errors import ConfigError, DataError, NoLabelsError

PLAIN = {"image_size": 8, "mean": 0, "std": 1 / 255, "batch_size": 2, "num_workers": 0, "use_worker_cache": False}
ANIMALS = ["dog", "cat", "emu"] * 4


@pytest.fixture(autouse=True)
def _images(_no_traces):
    Path("data/train").mkdir(parents=True)
    for number in range(12):
        Image.new("RGB", (8, 8), (10 * number,) * 3).save(f"data/train/{number:03}.png")


def frame(**columns):
    return pd.DataFrame({"id": [f"{number:03}" for number in range(12)], **columns})


def table(content=None, name="table", **fields):
    if isinstance(content, str):
        Path("data/labels.csv").write_text(content)
    elif content is not None:
        content.to_csv("data/labels.csv", index=False)
    return datamodules.create(name, **PLAIN | {"data_dir": "data", "val_fraction": 0} | fields)


def targets(module, split="train"):
    """Each image's target, by the number that its pixels give."""
    found = {round(image.mean().item() / 10): target.tolist() for image, target, *_ in module.dataset(split)}
    return dict(sorted(found.items()))


def classes(module, split="train"):
    return [module.class_names[label] for label in targets(module, split).values()]


@pytest.mark.parametrize(
    "form",
    ["{:03}", "{}", "{:03}.png", "train/{:03}.png", r".\train\{:03}.PNG", "data/train/{:03}.png", "ABS/{:03}.png"],
)
def test_cells_find_their_files(form):
    paths = [form.replace("ABS", str(Path("data/train").absolute())).format(number) for number in range(12)]
    assert classes(table(frame(id=paths, kind=ANIMALS)[::-1])) == ANIMALS


@pytest.mark.parametrize("start", ["", "\ufeff", "Labels, second round\n\n", "sep=;\n"])
@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_as_people_save_it(start, separator):
    assert classes(table(start + frame(label=ANIMALS, note="a, b").to_csv(sep=separator) + "\n")) == ANIMALS


def test_parquet_json_and_a_filtered_frame_agree():
    rows = frame(label=ANIMALS).sample(frac=1, random_state=0)
    rows.to_parquet("outside.parquet")
    rows.to_json("data/rows.jsonl", orient="records", lines=True)
    for given in ("outside.parquet", "rows.jsonl", rows, rows.set_index("id")):
        assert classes(table(table=given)) == ANIMALS
    filtered = rows[rows.label != "emu"]
    with pytest.raises(DataError, match=r"002\.png would be left out.*skip_unlisted=true"):
        table(table=filtered).setup("fit")
    assert classes(table(table=filtered, skip_unlisted=True)) == ["dog", "cat"] * 4
    assert datamodules.create("table", table="data/rows.jsonl").class_names == ["cat", "dog", "emu"]


def test_a_table_is_found_in_an_archive_s_folder_and_at_a_url():
    frame(label=ANIMALS).to_csv("data/labels.csv")
    archive = shutil.make_archive("download", "zip", ".", "data")
    with fsspec.open("memory://tables/labels.csv", "w") as file:
        frame(label=ANIMALS[::-1]).to_csv(file)
    assert classes(table(data_dir=archive, table="labels.csv")) == ANIMALS
    assert classes(table(data_dir=archive, table="memory://tables/labels.csv")) == ANIMALS[::-1]


def test_cells_may_start_with_the_name_of_data_dir():
    rows = frame(id=[f"train/{number:03}.png" for number in range(12)], label=ANIMALS)
    for place in ("data/train", shutil.make_archive("download", "zip", "data", "train")):
        assert classes(table(data_dir=place, table=rows)) == ANIMALS


def test_a_damaged_json_line_is_named():
    Path("data/rows.jsonl").write_text('{"id": "000", "label": "a"}\n\n{"id": "001",}\n')
    with pytest.raises(DataError, match="line 3 is not a JSON object"):
        table().setup("fit")


def test_padded_numbers_stay_text():
    names = ["001", "01", "1", "1e3"] * 3
    assert classes(table(frame(label=names))) == classes(table(table=frame(label=names))) == names
    Path("data/train/011.png").rename("data/train/11.png")
    with pytest.raises(DataError, match="line 13: there is no image '011'"):
        table().setup("fit")


def test_integer_classes_keep_their_numbers():
    assert list(targets(table(frame(label=np.arange(12.0)))).values()) == list(range(12))


@pytest.mark.parametrize("cells", [["a b", "b", ""], ["a|b", "b", ""], [["a", "b"], ["b"], []], None])
def test_several_labels(cells, backend):
    rows = frame(labels=cells * 4) if cells else frame(a=[1, 0, 0] * 4, b=[True, True, False] * 4)
    for module in (table(rows, task="multilabel", backend=backend), table(table=rows, task="multilabel")):
        assert module.class_names == ["a", "b"] and list(targets(module).values()) == [[1, 1], [0, 1], [0, 0]] * 4
        assert next(iter(module.train_dataloader())).target.dtype == torch.float32


def test_regression():
    module = table(frame(age=np.arange(12) / 2, mass=-3, note="x"), task="regression", target_columns=["mass", "age"])
    assert targets(module) == {number: [-3, number / 2] for number in range(12)}
    assert module.model_arguments()["target_mean"] == [-3, 2.75]
    assert module.show(count=2).axes[0].get_title().startswith("mass -3, age")


def test_decimal_commas():
    module = table(frame(age=np.arange(12) / 8).to_csv(sep=";", decimal=",", index=False), task="regression")
    assert targets(module) == {number: [number / 8] for number in range(12)}


def test_groups_stay_together_in_every_fold():
    rows, seen = frame(label=["a", "b"] * 6, patient=np.arange(12) // 4), []
    for fold in range(3):
        held = list(targets(table(rows, group_column="patient", folds=3, fold=fold), "val"))
        assert len(held) == 4 and len({number // 4 for number in held}) == 1
        seen += held
    assert sorted(seen) == list(range(12))


def test_a_split_column_is_followed_unasked_and_its_groups_may_not_overlap():
    rows = frame(label=ANIMALS, split=["train"] * 6 + ["Valid"] * 3 + ["test"] * 3, patient=np.arange(12) // 4)
    module = table(rows, val_fraction=None)
    assert [list(targets(module, split)) for split in ("train", "val", "test")] == [[*range(6)], [6, 7, 8], [9, 10, 11]]
    with pytest.raises(DataError, match="patient '1' is in both train and val"):
        table(rows, val_fraction=None, group_column="patient").setup("fit")


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_kaggle_s_layout(task):
    Path("data/test").mkdir()
    Image.new("RGB", (8, 8), (200,) * 3).save("data/test/000.png")
    frame(diagnosis=[0, 1] * 6).to_csv("data/train.csv", index=False)
    Path("data/test.csv").write_text("id\n000\n")
    Path("data/sample_submission.csv").write_text("id,diagnosis\n000,0\n")
    module = table(task=task)
    assert list(targets(module)) == list(range(12)) and list(targets(module, "predict")) == [20]
    with pytest.raises(NoLabelsError):
        module.setup("test")


@pytest.mark.parametrize(
    ("last", "fields", "message"),
    [
        ("011,", {}, "line 13: label is empty"),
        ("011,0.5", {}, "line 13: label is 0.5. Set task=regression"),
        ('011,"1,500"', {"task": "regression"}, "line 13: label is '1,500'"),
        ("011,1,5", {}, "line 13 has 3 cells"),
        ("011,1\n012,1", {}, "line 14: there is no image '012'"),
        ("011,1\n011,0", {}, "line 14: an earlier row gives train/011.png another target"),
        ("", {}, "011.png would be left out"),
        ("011,1", {"task": "regression", "one_hot": True}, "one_hot is for one class"),
        ("011,1", {"target_columns": "lable"}, "Did you mean 'label'"),
    ],
)
def test_faults_name_their_line(last, fields, message):
    text = frame(label=[0, 1] * 6)[:11].to_csv(index=False) + last
    with pytest.raises((DataError, ConfigError), match=message):
        table(text, **fields).setup("fit")


def test_rows_and_files_can_be_left_out_on_request():
    rows = frame(label=[*ANIMALS[:11], None])
    assert len(targets(table(rows, on_error="skip"))) == len(targets(table(rows, exclude="train/011.png"))) == 11
    assert len(targets(table(rows[:6], skip_unlisted=True))) == 6


def test_an_id_with_two_files_is_refused():
    Image.new("RGB", (8, 8)).save("data/train/003.jpg")
    with pytest.raises(DataError, match=r"could be train/003\.jpg or train/003\.png"):
        table(frame(label=ANIMALS)).setup("fit")


@pytest.mark.parametrize("fields", [{"max_side": 8}, {"table": frame()}, {"max_pixels": 9}, {"skip_unlisted": True}])
def test_fields_for_files_are_refused_beside_arrays(fields):
    with pytest.raises(ConfigError, match=f"{next(iter(fields))} is"):
        datamodules.create("simclr", train=np.zeros((4, 8, 8), np.uint8), **fields)


def test_simclr_takes_tables_and_arrays():
    images, common = np.zeros((12, 8, 8, 3), np.uint8), {"input_height": 8, "batch_size": 12, "val_fraction": 0}
    for fields, labels in (
        ({"data_dir": "data", "table": frame(label=ANIMALS)}, {0, 1, 2}),
        ({"data_dir": "data", "table": frame()}, {-1}),
        ({"train": images}, {-1}),
        ({"train": (images, np.arange(12) % 2)}, {0, 1}),
    ):
        views, target = next(iter(datamodules.create("simclr", **common | fields).train_dataloader()))
        assert [view.shape for view in views] == [(12, 3, 8, 8)] * 2 and set(target.tolist()) == labels


VECTORS = [[number % 2, number // 2 % 2, 0] for number in range(12)]


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("task", "cells", "expected"),
    [
        ("multilabel", VECTORS, VECTORS),
        ("multilabel", list(np.array(VECTORS, float)), VECTORS),
        ("regression", [np.array([number, -0.5]) for number in range(12)], [[number, -0.5] for number in range(12)]),
        ("multiclass", np.eye(3, dtype=int).tolist() * 4, [0, 1, 2] * 4),
    ],
)
def test_a_column_of_vectors(task, cells, expected, saved):
    rows = frame(label=cells)
    module = table(rows, task=task) if saved else table(table=rows, task=task)
    assert list(targets(module).values()) == expected
    assert module.class_names[:2] == ["label[0]", "label[1]"]


def test_minus_one_is_no_unless_there_are_zeros_too():
    signs = frame(young=[1, -1] * 6, bald=[-1] * 12)
    fields = {"task": "multilabel", "target_columns": ["young", "bald"]}
    assert list(targets(table(table=signs, **fields)).values()) == [[1, 0], [0, 0]] * 6
    with pytest.raises(DataError, match="young is '-1', not 0 or 1"):
        table(table=signs.assign(bald=0), **fields).setup("fit")


@pytest.mark.parametrize(
    ("cells", "remedy"),
    [
        (["cat", "dog", "cat|dog"], "task=multilabel"),
        ([["cat"], ["dog"], ["cat", "dog"]], "task=multilabel"),
        ([1.5, 2.25, 4], "task=regression"),
    ],
)
def test_the_targets_of_another_task_are_not_taken_for_classes(cells, remedy):
    with pytest.raises(DataError, match=remedy):
        table(frame(label=cells * 4)).setup("fit")


@pytest.mark.parametrize("folder", ["/kaggle/input/pets/train/", "D:\\work\\data\\train\\"])
def test_absolute_paths_of_another_machine(folder):
    rows = pd.DataFrame({"path": [f"{folder}{number:03}.png" for number in range(12)], "label": ANIMALS})
    assert classes(table(rows)) == ANIMALS
    rows.loc[5, "path"] = "/another/dataset/train/005.png"
    with pytest.raises(DataError, match="there is no image '/another"):
        table(rows).setup("fit")


@pytest.mark.parametrize("name", ["labels.csv.gz", "train.CSV.bz2", "labels.csv.xz", "labels.jsonl.gz"])
def test_a_compressed_table(name):
    rows, path = frame(label=ANIMALS), Path("data", name)
    rows.to_json(path, orient="records", lines=True) if "jsonl" in name else rows.to_csv(path, index=False)
    expected = targets(table(table=rows))
    assert targets(table()) == targets(table(table=name)) == expected
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=f"Cannot read .*{name}"):
        table().setup("fit")


def test_a_compressed_table_beside_its_unpacked_copy_or_beside_other_classes():
    (rows := frame(label=ANIMALS)).to_csv("data/labels.csv.gz", index=False)
    assert table(rows).class_names == ["cat", "dog", "emu"]
    Path("data/labels.csv").unlink()
    for number, path in enumerate(sorted(Path("data/train").iterdir())):
        (folder := path.parent / "ab"[number % 2]).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    with pytest.raises(DataError, match=r"labels\.csv\.gz seems to hold the images' labels"):
        table(name="image_folder").setup("fit")
