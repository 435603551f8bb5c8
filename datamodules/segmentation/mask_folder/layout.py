"""Finding a user's images and masks."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath

from datamodules.core.manifest import Listing, ManifestBuilder
from datamodules.core.manifest.kinds import stem_of
from datamodules.core.manifest.listing import joined, name_of, parent_of
from datamodules.core.manifest.roots import inner_path
from datamodules.core.model_inputs import listed
from datamodules.core.source import Split
from datamodules.core.splits.names import SPELLINGS, folded, split_named, split_of_path
from datamodules.errors import MissingDataError
from datamodules.segmentation.mask_folder.splits import (
    image_splits,
    record_key,
    refuse_unlabelled_test,
    wrapping_folders,
)
from datamodules.segmentation.samples.pairing import missing_mask, paired

Parts = tuple[str, ...]
_TRAIN = re.compile(r"(?<![a-z])train(ing)?", re.IGNORECASE)
_LAST_WORD = re.compile(r"(.+)[-_ .]([a-z]+)")
# Folders that Pascal VOC and DRIVE ship side by side. Where one of them holds the masks, the rest are for other tasks.
_ALTERNATIVES = (re.compile(r"segmentation(class|object).*"), re.compile(r"(1st|2nd)_manual|mask"))


@lru_cache(1 << 12)
def _around(marker: str, folder: str) -> tuple[Parts, Parts] | None:
    """The folders above and below `marker` in a path, if it is in there."""
    wanted, parts = [folded(part) for part in PurePosixPath(marker).parts], PurePosixPath(folder).parts
    for at in range(len(parts) - len(wanted) + 1):
        if [folded(part) for part in parts[at : at + len(wanted)]] == wanted:
            return parts[:at], parts[at + len(wanted) :]
    return None


def _pair_id(marker: str, suffix: str, path: str) -> Parts | None:
    around, stem = _around(marker, parent_of(path)), folded(stem_of(name_of(path)))
    if around is None or not stem.endswith(folded(suffix)):
        return None
    return (
        *(split_named(part) or folded(part) for part in (*around[0], *around[1])),
        stem.removesuffix(folded(suffix)),
    )


@dataclass(frozen=True)
class Naming:
    """The names of the two folders, and what the stems of masks and images add to what they have in common."""

    images: str
    masks: str
    suffix: str
    image_suffixes: Sequence[str] = ()
    split: Split | None = None
    """The split that these folders' names stand for, if they do."""

    def within(self, root: Path) -> "Naming":
        """With folders that were given by their full paths as names in `root`."""
        images, masks = (
            Path(folder).expanduser().is_absolute() and inner_path(Path(folder).expanduser(), root)
            for folder in (self.images, self.masks)
        )
        return replace(self, images=images or self.images, masks=masks or self.masks)

    def for_each_split(self) -> Iterator["Naming"]:
        """The folders' names in each split: `train` and `trainannot` imply `val` and `valannot`, and so on."""
        if _TRAIN.search(self.images) and _TRAIN.search(self.masks):
            for split, spellings in SPELLINGS.items():
                for word in spellings:
                    images, masks = (_TRAIN.sub(word, folder) for folder in (self.images, self.masks))
                    yield replace(self, images=images, masks=masks, split=split)
        elif self.images.endswith("Tr") and self.masks.endswith("Tr"):  # The Medical Decathlon and nnU-Net.
            yield replace(self, split="train")
            yield replace(self, images=f"{self.images[:-2]}Ts", masks=f"{self.masks[:-2]}Ts", split="test")
        else:
            yield self

    def mask_id(self, path: str) -> Parts | None:
        inside = _around(self.images, parent_of(path))
        if (around := _around(self.masks, parent_of(path))) and inside and len(inside[1]) < len(around[1]):
            return None
        return _pair_id(self.masks, self.suffix, path)

    def image_id(self, path: str, masks: Collection[Parts | None] = ()) -> Parts | None:
        """Where one folder lies inside the other, a file belongs to the inner one."""
        if self.mask_id(path) is not None:
            return None
        own = next(filter(None, (_pair_id(self.images, suffix, path) for suffix in (*self.image_suffixes, ""))), None)
        if own is None or own in masks or not (words := _LAST_WORD.fullmatch(own[-1])):
            return own
        shorter = (*own[:-1], words[1])  # DRIVE's `21_training.tif` goes with `21_manual1.gif`.
        return shorter if shorter in masks and split_named(words[2]) else own

    def is_deeper(self, path: str) -> bool:
        around = _around(self.images, parent_of(path)) or _around(self.masks, parent_of(path))
        return around is not None and not all(map(split_named, around[0]))

    def _place(self, image: str) -> tuple[Parts, Parts]:
        around = _around(self.images, parent_of(image))
        assert around is not None
        return around

    def key(self, image: str, wrapping: Sequence[str]) -> str:
        above, below = self._place(image)
        return record_key("/".join([*above, *below, name_of(image)]), wrapping)

    def missing(self, files: Listing, image: str, ending: str) -> MissingDataError:
        above, below = self._place(image)
        stem = stem_of(name_of(image))
        stem = next((stem.removesuffix(suffix) for suffix in self.image_suffixes if stem.endswith(suffix)), stem)
        expected = joined("/".join([*above, self.masks, *below]), f"{stem}{self.suffix}{ending}")
        remedy = ", in any format; masks_dir, mask_suffix and image_suffix set other names"
        return missing_mask(files, image, expected, remedy)

    def is_for_another_task(self, path: str) -> bool:
        own, folder = folded(name_of(self.masks)), folded(name_of(parent_of(path)))
        return own not in (folder, "mask") and any(
            kin.fullmatch(own) and kin.fullmatch(folder) for kin in _ALTERNATIVES
        )


def _pairs(
    files: Listing, found: ManifestBuilder, naming: Naming, paths: list[str]
) -> Iterator[tuple[str, str | None, Naming]]:
    """Each image, its mask if it has one, and the naming that they follow."""
    for each in naming.for_each_split():
        if each.split is not None and not any(_around(each.images, folder) for folder in files.folders()):
            continue
        # Folders of images that lie deeper, such as a backup, are not the dataset if it has its own.
        own = [path for path in paths if not each.is_deeper(path)]
        own = own if any(map(each.image_id, own)) else paths
        image_id = partial(each.image_id, masks=set(map(each.mask_id, own)))
        pairs = list(paired(files, found, own, image_id, each.mask_id))
        yield from ((image, mask, each) for image, mask in pairs)
        taken = {path for pair in pairs for path in pair}
        paths = [path for path in paths if path not in taken]


def add_pairs(files: Listing, found: ManifestBuilder, naming: Naming, paths: list[str], ending: str) -> None:
    """A record for each image among `paths`. `ending` is that of a usual mask, for messages."""
    if not (pairs := {image: (mask, own) for image, mask, own in _pairs(files, found, naming, paths)}):
        folders = sorted({parent_of(path) or "." for path in paths})
        others = f"It has such files in: {listed(folders, 8)}. " if folders else ""
        drawn = ", or annotations to a COCO or labelme file or folder" * (ending == ".png")
        raise MissingDataError(
            f"{files.root} has no '{naming.images}' or 'train/{naming.images}' folder with images in it. {others}Set "
            f"images_dir and masks_dir to your folders' names{drawn}. For masks beside their images, set both to '.', "
            "and mask_suffix. Images without labels go in predict_dir."
        )
    labelled = {image for image, (mask, _) in pairs.items() if mask}
    if not labelled and (mask := next(filter(naming.mask_id, paths), None)):
        unpaired = (
            f"No image in {files.root} has a mask of the same stem. The names are like {min(pairs)} and {mask}. Set "
            "image_suffix and mask_suffix to what each stem has after the part that they share."
        )
        found.fault(MissingDataError(unpaired), labels_only=True, first=True)
    if any(own.split for _, own in pairs.values()):
        inner = {image: split_of_path(f"{parent_of(image)}/") for image in pairs}
        splits = {
            image: [inner[image] if inner[image] in ("val", "test") else own.split] for image, (_, own) in pairs.items()
        }
    else:
        splits = image_splits(files, found, list(pairs), labelled)
    found.leave_out(filter(naming.is_for_another_task, files.files), "for other tasks")
    unlabelled = refuse_unlabelled_test(files, found, splits, labelled)
    wrapping = wrapping_folders(files)
    keys = {image: pairs[image][1].key(image, wrapping) for image in splits}
    for image in sorted(splits, key=keys.__getitem__):
        mask, own = pairs[image]
        for split in splits[image]:
            lacks = mask is None and not (unlabelled and split == "test")
            fault = own.missing(files, image, ending) if lacks else None
            found.add(image, key=keys[image], split=split, mask=mask, fault=fault)
