"""Whatever the layout, a picture gets its own class or an error."""

import pytest
from PIL import Image

import datamodules
from datamodules.classification import ImageFolderDataModule
from datamodules.errors import DataModulesError


def build(root, entries, **fields):
    for entry in entries.split():
        (root / entry).parent.mkdir(parents=True, exist_ok=True)
        if entry.endswith("/"):
            (root / entry).mkdir(exist_ok=True)
        else:
            Image.new("RGB", (4, 4)).save(root / entry, "PNG")
    return ImageFolderDataModule(**{"data_dir": root, "image_size": 4} | fields)


def labels(module, split):
    source = module.source(split)
    return {source.name(index).rpartition("/")[2][0]: label for index, label in enumerate(source.labels.tolist())}


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "val"),
        ("Train", "VALID"),
        ("training", "validation"),
        ("pets/train", "pets/val"),
        ("archive/pets/train", "archive/pets/val"),
        ("train/train", "val/val"),
        ("train_aug", "val_orig"),
        ("train/pets", "val/pets"),
        ("ILSVRC/Data/CLS-LOC/train", "ILSVRC/Data/CLS-LOC/val"),
    ],
)
def test_one_class_map_serves_every_split(tmp_path, train, val):
    clutter = f"{train}/.ipynb_checkpoints/x.png __MACOSX/x.png docs/ {val}/stray/"
    module = build(tmp_path, f"{train}/ant/a.png {train}/bee/ {train}/cat/2020/c.JPG {val}/CAT/v.png {clutter}")
    assert module.class_names == ["ant", "bee", "cat"]
    assert (labels(module, "train"), labels(module, "val")) == ({"a": 0, "c": 2}, {"v": 2})


@pytest.mark.parametrize("inside", ["", "pets/", "pets/pets/"])
def test_one_folder_is_held_out_by_class_and_predicted_whole(tmp_path, inside):
    files = " ".join(f"{inside}{name}/{n}.png" for name, count in (("a", 30), ("b", 10)) for n in range(count))
    module = build(tmp_path, files)
    names = {split: set(map(module.source(split).name, range(len(module.source(split))))) for split in ("train", "val")}
    assert module.source("val").labels.tolist() == [0, 0, 0, 1]
    assert len(names["train"] | names["val"]) == len(module.predict_dataset) == 40


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"], ["A", "a"], ["exam", "test"]])
def test_a_class_may_be_named_as_a_split_or_differ_in_case_alone(tmp_path, classes):
    named = {"classes": classes} if classes[1] in ("a", "test") else {}
    module = build(tmp_path, f"{classes[0]}/x.png {classes[1]}/y.png", **named)
    if len(list(tmp_path.iterdir())) < 2:
        pytest.skip("this file system ignores letter case")
    assert (module.class_names, labels(module, "train")) == (classes, {"x": 0, "y": 1})


def test_a_folder_without_images_is_a_class_only_if_it_is_empty(tmp_path):
    module = build(tmp_path, "ant/a.png bee/ logs/ about/ yak/y.png runs/version_0/", val_fraction=0)
    (tmp_path / "about/paper.pdf").touch()
    (tmp_path / "bee/Thumbs.db").touch()
    assert (module.class_names, labels(module, "train")) == (["ant", "bee", "yak"], {"a": 0, "y": 2})
    module.classes = ["logs", "ant", "yak"]
    assert labels(module, "train") == {"a": 1, "y": 2}


@pytest.mark.parametrize("column", ["photographer", "Camera Model", "dateTaken", "notes", "diagnosis"])
def test_a_table_about_the_files_is_no_table_of_labels(tmp_path, column):
    module = build(tmp_path, " ".join(f"{'ab'[n % 2]}/{n}.png" for n in range(12)), val_fraction=0)
    (tmp_path / "metadata.csv").write_text(f"file,{column}\n" + "".join(f"{n}.png,{'xyz'[n % 3]}\n" for n in range(12)))
    if column == "diagnosis":
        with pytest.raises(DataModulesError, match="seems to hold the images' labels"):
            module.setup("fit")
    else:
        assert len(module.train_dataset) == 12


@pytest.mark.parametrize(
    ("entries", "trained"),
    [
        ("train2017/a.png unlabeled2017/u.png val2017/v.png test2017/t.png annotations/", {"a": -1, "u": -1}),
        ("coco/unlabeled2017/u.png coco/val2017/v.png", {"u": -1}),
        ("train/a/a.png train/b/b.png unlabeled/x/u.png val/a/v.png", {"a": 0, "b": 1, "u": -1}),
        ("train/a/a.png train/unlabelled/u.png train/z/z.png val/a/v.png", {"a": 0, "u": -1, "z": 1}),
    ],
)
def test_self_supervised_learning_trains_on_a_folder_of_unlabelled_images(tmp_path, entries, trained):
    build(tmp_path, entries)
    module = datamodules.create("simclr", data_dir=tmp_path)
    assert (labels(module, "train"), list(labels(module, "val"))) == (trained, ["v"])


def test_several_folders_share_their_classes(tmp_path):
    module = build(
        tmp_path,
        "1/cat/a.png 1/dog/b.png 2/Dog/b.png 2/emu/e.png",
        data_dir=[tmp_path / "1", tmp_path / "2"],
        val_fraction=0,
    )
    assert module.source("train").labels.tolist() == [0, 1, 1, 2]
    assert [module.train_dataset.name(index) for index in (1, 2)] == ["0:dog/b.png", "1:Dog/b.png"]


def test_val_data_dir_may_hold_a_val_folder_but_not_lie_among_the_classes(tmp_path):
    module = build(
        tmp_path, "1/a/a.png 1/b/b.png 1/c/c.png 2/val/b/v.png", data_dir=tmp_path / "1", val_data_dir=tmp_path / "2"
    )
    assert labels(module, "val") == {"v": 1}
    module.val_data_dir = tmp_path / "1" / "b"
    with pytest.raises(DataModulesError, match="png is in no class folder"):
        module.setup()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("train/cat/a.png train/dog/ val/cats/b.png", "not one of the training classes. Did you mean 'cat'"),
        ("train/cat/a.png train/b.png", "b.png is in no class folder"),
        ("train/cat/a.png train/dog/ val/b.png", "LOC_val_solution.csv"),
        ("train/cat/a.png val/cat/b.png valid/cat/c.png", "the same split"),
        ("cat/a.png dog/b.png test/c.png", "'test', named as a split"),
        ("cat/train/a.png dog/train/b.png", "<split>/<class>"),
        ("train/AB/a.png train/Ab/b.png val/ab/c.png", "single class 'Ab'.*classes="),
        ("train/cat/a.png train/dog/b.png train/dog/test/c.png", "dog/test is named as a split"),
        ("train/cat/a.png train/dog/b.png val/cat/c.png extra/cat/d.png", r'exclude=\["extra/cat/d.png"\]'),
        ("a/1.png b/2.png again/a/3.png again/b/4.png", "second copy"),
        ("val/cat/a.png val/dog/b.png", "no 'train' folder"),
        ("TrainingSetA/cat/a.png PublicTest/cat/b.png PrivateTest/cat/c.png", "the same split"),
        ("cat/a.png dog/b.png unlabelled/c.png", "as if its images had no class"),
        ("train/cat/a.png train/dog/b.png unlabeled/c.png", "unlabeled/c.png would be left out"),
        ("images_001/a.png images_002/b.png", "parts of one dataset"),
        (" ".join(f"{kind}/{name}/a.png" for kind in ("color", "grey") for name in "xyz"), "the same 3 folders"),
    ],
)
def test_what_could_mislabel_is_refused(tmp_path, entries, message):
    with pytest.raises(DataModulesError, match=message):
        build(tmp_path, entries).setup("fit")


@pytest.mark.parametrize(
    "table", ["y_2.JPEG\tn01\t0\t0\t9\t9\nx_1.JPEG\tn02\t0\t0\t9\t9\n", "Val\r\n\r\ny_2,n01\r\nx_1,N02"]
)
def test_tiny_imagenet_is_read_as_published(tmp_path, table):
    pictures = (
        "train/n01/images/a.png train/n02/images/b.png val/images/x_1.JPEG val/images/y_2.JPEG test/images/t.JPEG"
    )
    module = build(tmp_path, pictures)
    (tmp_path / "val/val_annotations.txt").write_bytes(table.encode())
    assert (labels(module, "val"), len(module.predict_dataset)) == ({"x": 1, "y": 0}, 1)


KAGGLE = "train/n01/a.png train/n02/b.png val/x_1.JPEG val/y_2.JPEG test/t.JPEG"


@pytest.mark.parametrize(
    "table",
    [
        "ImageId,PredictionString\ny_2,n01 1 2 3 4 n01 5 6 7 8 \nx_1,n02 1 2 3 4 \n",
        "\ufeffLabels\r\n\r\npredictionstring;imageid\r\nN01 1 2 3 4;Y_2.JPEG\r\n;\r\nn02;x_1\r\nn02;gone\r\n",
    ],
)
def test_a_flat_val_takes_kaggles_labels_and_a_flat_test_serves_predict(tmp_path, table):
    module = build(tmp_path, KAGGLE, one_hot=True, with_index=True)
    (tmp_path / "LOC_val_solution.csv").write_bytes(table.encode())
    assert labels(module, "val") == {"x": 1, "y": 0}
    (batch,) = module.predict_dataloader()
    assert (batch.target.tolist(), module.predict_dataset.name(batch.index[0])) == ([[0, 0]], "t.JPEG")
    assert module.label_counts(batch).tolist() == [0, 0]
    with pytest.raises(DataModulesError, match="stage=predict"):
        module.setup("test")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("x_1,n01", "y_2.JPEG .* gives it no class"),
        ("x_1,n09\ny_2,n01", "x_1.JPEG is of the class 'n09'"),
        (",n01", "ImageId is empty"),
        ("x_1,n01\nx_1,n02", "two different"),
    ],
)
def test_a_faulty_solution_file_is_named(tmp_path, rows, message):
    (tmp_path / "LOC_val_solution.csv").write_text(f"ImageId,PredictionString\n{rows}")
    with pytest.raises(DataModulesError, match=message):
        build(tmp_path, KAGGLE).setup("validate")


def test_a_class_name_is_drawn_as_text(tmp_path):
    figure = build(tmp_path, r"$\bad$/a.png b/b.png", shuffle=False).show()
    assert [panel.get_title() for panel in figure.axes] == [r"$\bad$", "b"]
    assert figure._repr_png_().startswith(b"\x89PNG")
