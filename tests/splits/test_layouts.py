"""Over generated layouts, for every module that reads sample files: a sample is in exactly one split, or raises."""

import random
import shutil
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import datamodules
from datamodules.classification.norb_format import write_matrix
from datamodules.errors import DataModulesError, NoLabelsError
from tests.splits.writers import KINDS, text_file

SPELLINGS = {
    "train": ["train", "Training", "train "],
    "val": ["val", "VALID", "validation"],
    "test": ["test", "Testing"],
}
HARMLESS = ["README.md", "LICENSE.txt", "Thumbs.db", "prepare.py", "MD5SUMS", ".DS_Store", "__MACOSX/._a.png"]
NAMED_BY_FILE = ("hdf5_segmentation", "gpt_hdf5", "gpt_text", "huggingface")
FIXED_FOLDERS = ("cityscapes", "severstal", "skm_tea")


def generate(draw, kind, folder):
    """Writes a layout. Returns its roots, each sample's published split, and how many names each has."""
    roots, published, names = [], {}, Counter()
    for name in draw.sample(["one", "two", "three"], draw.choice([1, 1, 2, 3])):
        roots.append(root := folder / name)
        fixed = kind.name in FIXED_FOLDERS
        splits = (
            ["train", *draw.sample(["val", "test"], draw.randint(0, 2))] if fixed or draw.random() < 0.8 else [None]
        )
        splits = {"cityscapes": ["train", "val"], "severstal": [s for s in splits if s != "val"]}.get(kind.name, splits)
        splits += [None] * (not fixed and splits != [None] and draw.random() < 0.15)
        above = "" if fixed else draw.choice(["", "", "web/", "web/2024/"])
        by_file = kind.name in NAMED_BY_FILE and draw.choice([None, "{split}-{n:05}-of-00099", "ptb.{split}.{n}"])
        written = []
        for split in splits:
            spelt = split and (split if fixed else draw.choice(SPELLINGS[split]))
            for _ in range(draw.randint(4, 6)):
                number = len(published)
                stem, place = f"s{number}", above + (spelt or "")
                if split and by_file:
                    stem, place = by_file.format(split=spelt.strip(), n=number), above
                elif kind.name in NAMED_BY_FILE and draw.random() < 0.3:
                    place += "/deeper" * bool(place) or "deeper"
                published[number], names[number] = split, 1
                written.append((number, split, place, kind.write(root, place.strip("/"), stem, number)))
        for stray in draw.sample(HARMLESS, 3):
            text_file(draw.choice([root, draw.choice(written)[3][0].parent]) / stray, "Not a sample.\n")
        if not fixed and kind.name != "inria" and not by_file and draw.random() < 0.3:
            (number, _, _, targets), (_, _, _, beside) = draw.choice(written), draw.choice(written)
            for target, other in zip(targets, beside, strict=True):
                (other.parent / f"link{target.suffix}").symlink_to(target)
            names[number] += 1
    return roots, published, names


def divided(kind, folder, roots, fields):
    module = kind.create(folder, data_dir=roots, **fields)
    found = {split: kind.numbers(module, split) for split in ("train", "val")}
    try:
        found["test"] = kind.numbers(module, "test")
    except NoLabelsError:
        found["test"] = kind.numbers(module, "predict") if any(s.has("test") for s in module.all_splits()) else []
    return found


@pytest.mark.parametrize("name", KINDS)
def test_each_sample_lands_in_exactly_one_split_or_raises(name, tmp_path):
    kind, outcomes, layouts = KINDS[name], Counter(), 12 if name == "huggingface" else 40
    for seed in range(layouts):
        draw, folder = random.Random(f"{name} {seed}"), tmp_path / str(seed)
        roots, published, names = generate(draw, kind, folder)
        # A holdout from within text would cut through these short documents.
        fields = {"val_fraction": 0} if name == "gpt_text" else {}
        try:
            found = divided(kind, folder, roots, fields)
        except DataModulesError as error:
            assert str(folder) in str(error), seed
            outcomes["refused"] += 1
            continue
        outcomes["divided"] += 1
        assert Counter(number for own in found.values() for number in own) == names, seed
        assert sum(len(set(own)) for own in found.values()) == len(published), seed
        for split, own in found.items():
            allowed = {"train": {"train", None}, "val": {"val"} & {*published.values()} or {"train", None}}
            assert {published[number] for number in own} <= allowed.get(split, {"test"}), seed
        again = divided(kind, folder, roots[::-1], fields)
        assert {split: sorted(own) for split, own in again.items()} == {s: sorted(o) for s, o in found.items()}, seed
    assert outcomes["divided"] >= layouts / 2, outcomes


def write_norb(draw, root, stem, numbers):
    """One half, with each picture's number as its pixels. A file may lie deeper, be gzipped, or be there twice."""
    (folder := root / draw.choice(["", "", "norb", "web/2024"])).mkdir(parents=True, exist_ok=True)
    info = np.zeros((len(numbers), 4), "i4")
    info[:, 0] = [draw.choice([4, 6, 7, 8, 9]) for _ in numbers]
    pairs = np.array(numbers, "u1")[:, None, None, None] * np.ones((2, 4, 4), "u1")
    for kind, values in (("dat", pairs), ("cat", np.array(numbers, "i4") % 5), ("info", info)):
        for ending in draw.choice([[""], [".gz"], ["", ".gz"]]):
            write_matrix(folder / f"smallnorb-{stem}-{kind}.mat{ending}", values)
    return dict(zip(numbers, info[:, 0].tolist(), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_each_of_smallnorbs_pictures_lands_in_exactly_one_split(seed, tmp_path):
    """Its samples are rows of files with fixed names, so it has layouts of its own."""
    draw, root = random.Random(seed), tmp_path / "data"
    toys = write_norb(draw, root, "5x46789x9x18x6x2x96x96-training", range(40))
    fields = draw.choice(
        [{}, {"folds": 3, "fold": seed % 3}, {"val_data_dir": root}, {"val_data_dir": tmp_path / "val"}]
    )
    published = range(40, 50) if "val_data_dir" in fields or draw.random() < 0.7 else []
    if published:
        write_norb(draw, fields.get("val_data_dir", root), "5x01235x9x18x6x2x96x96-testing", published)
    for stray in draw.sample(HARMLESS, 3):
        text_file(root / stray, "Not a sample.\n")
    module, found = datamodules.create("smallnorb", data_dir=root, **fields), {"test": []}
    for split in ("train", "val", "test"):
        with suppress(NoLabelsError):
            source = module.source(split)
            found[split] = [source.read(index).image.item(0) for index in range(len(source))]
    assert found.pop("val" if "val_data_dir" in fields else "test") == list(published)
    trained, (held_out,) = found.pop("train"), found.values()
    assert sorted(trained + held_out) == list(toys) and bool(held_out) == ("val_data_dir" not in fields)
    assert not {toys[number] for number in trained} & {toys[number] for number in held_out}
    with pytest.raises(DataModulesError, match="one folder"):
        datamodules.create("smallnorb", data_dir=[root, shutil.copytree(root, tmp_path / "copy")]).setup()
