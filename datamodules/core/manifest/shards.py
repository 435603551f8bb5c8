"""The layout rule of shards: WebDataset tars, Parquet files and TFRecords. Their samples carry their own labels.

The storage shows all three alike, as members named `<sample>.<part>.<format>`.
"""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.core.manifest import shard_classes
from datamodules.core.manifest.braces import expand_braces
from datamodules.core.manifest.builder import ManifestBuilder
from datamodules.core.manifest.exclude import exclude_setting
from datamodules.core.manifest.kinds import stem_of
from datamodules.core.manifest.listing import Listing, joined, name_of, parent_of
from datamodules.core.manifest.named_files import key_of, published_splits
from datamodules.core.source import Split
from datamodules.core.splits.names import mentions_split, paired_splits, split_named
from datamodules.core.storage import storage
from datamodules.core.storage.containers.kinds import ON_THE_WAY, is_archive, kind_of
from datamodules.core.storage.containers.tar import LABEL_NAMES, SPLIT
from datamodules.errors import ConfigError, DataError, MissingDataError, NoLabelsError

log = logging.getLogger("datamodules")
_UNNAMED = ("", "jpg", "jpeg", "png", "webp")
_IMAGE_PARTS = ("image", "img", "pixel_values", "picture", "input", "rgb", *_UNNAMED)
_MASK_PARTS = ("mask", "seg", "segmentation", "annotation", "label", "labels", "target", "gt", "segmentation_mask",
               "semantic_segmentation", "label_map", "cls")  # fmt: skip
_MASK_ARRAYS = tuple(f".{part}.{ending}" for part in _MASK_PARTS for ending in ("npy", "npz"))
_NUMBERED = re.compile(r"\d{5,}|(.*[-_.])?(shard|train|val|validation|test|part|data)[-_.]?\d+", re.IGNORECASE)
_ONE_OF = re.compile(r"(.*)-\d+-of-(\d+)[^/]*")
_LOOKED_AT = 64
_DOTS = "A key ends at the first dot of a name, so separate samples must differ before it."
_ENCODED = "A shard must hold the bytes of a file such as a JPEG or a PNG, and not a path, base64 or raw pixels"


class SampleParts(NamedTuple):
    """What a dataset takes from each sample."""

    endings: tuple[str, ...]
    """Of images."""
    needs_label: bool = False
    mask: str | None = None
    """If it needs masks: the name of their column or part, unless they have a usual one."""
    image: str = ""
    """The same for images."""
    tfrecords: bool = False
    """Where class folders have a copy in TFRecords beside them: whether to read that."""
    only_to_predict: bool = False
    """Whether it reads shards only in `predict_dir`."""


def _samples(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Each sample's key, which is a member's path up to the first dot of its last name, and its members' endings."""
    samples: dict[str, tuple[str, ...]] = {}
    for name in names:
        start = name.rfind("/") + 1
        if (dot := name.find(".", start)) > start and not (
            name[:2] == "__" and name.partition("/")[0].endswith(("__", "__MACOSX"))
        ):
            key = name[:dot]
            samples[key] = (*samples.get(key, ()), name[dot:])
    return samples


def _part(name: str | None) -> str | None:
    """What a column or a feature is called among a sample's members."""
    return name.lower().replace("/", "_") if name else None


@cache
def _pictures(endings: tuple[str, ...], parts: SampleParts) -> dict[str, str]:
    """Those of a sample's members that are pictures, and their names without the format."""
    named = {e: e[1:].rpartition(".")[0].lower() for e in endings if e.lower().endswith((*parts.endings, ".img"))}
    return named | {ending: ending[1:] for ending in endings if ending in (".image", ".mask")}


@cache
def _doubt(endings: tuple[str, ...], parts: SampleParts) -> str | None:
    """Why it is not clear which of a sample's pictures to read."""
    named, (images, masks) = _pictures(endings, parts), _roles(endings, parts)
    if parts.mask and len(named) > 2:
        for field, given in (("images_dir", parts.image), ("masks_dir", parts.mask)):
            if _part(given) not in (None, field.removesuffix("_dir"), *named.values()):
                return f"has no picture called '{given}' ({', '.join(named)}). Set {field} to one of their names."
    if len({f"{ending.rpartition('.')[0]}.cls" for ending in named}.intersection(endings)) > 1:
        return f"has several labelled images ({', '.join(named)}). {_DOTS}"
    if len(images) > 1 or (parts.mask and len(masks) > 1):
        remedy = "Set images_dir and masks_dir to their names" if parts.mask else "Call the one to read 'image'"
        return f"has several images ({', '.join(images + masks)}). {remedy}. {_DOTS}"
    return None


@cache
def _roles(endings: tuple[str, ...], parts: SampleParts) -> tuple[list[str], list[str]]:
    """Those of a sample's members that could be its image, and its mask."""
    named = _pictures(endings, parts)

    def first_of(names: Sequence[str | None], among: Sequence[str]) -> list[str]:
        return next(filter(None, ([ending for ending in among if named[ending] == name] for name in names)), [])

    masks = first_of([_part(parts.mask), *_MASK_PARTS], list(named)) if len(named) > 1 else []
    others = [ending for ending in named if ending not in masks]
    pngs = [ending for ending in others if ending.lower().endswith(".png")]
    if not masks and (len(others), len(pngs)) == (2, 1) and {*map(named.get, others)} <= {*_UNNAMED}:
        masks, others = pngs, [ending for ending in others if ending not in pngs]
    return first_of([_part(parts.image), *_IMAGE_PARTS], others) or others, masks


def _is_numbered(tar: Path) -> bool:
    return _NUMBERED.fullmatch(stem_of(tar.name)) is not None


def is_like_shard(tar: Path) -> bool:
    """Whether a tar is numbered and flat."""
    names = storage.container(tar).members.names[:_LOOKED_AT]
    return kind_of(str(tar)) != "zip" and _is_numbered(tar) and not any("/" in name or kind_of(name) for name in names)


def is_shard(tar: Path, parts: SampleParts) -> bool:
    """Whether an archive is a WebDataset shard, and not a packed folder."""
    members = storage.container(tar).members
    names, labels = members.names[:_LOOKED_AT], members.notes.get("labels", {})
    roles = [_roles(endings, parts) for endings in _samples(names).values()]
    if kind_of(str(tar)) == "zip" or not any(images for images, _ in roles):
        return False
    if any(name.lower().endswith(".cls") for name in names):
        return True
    labelled = (name for name in names if labels.get(name, {}).keys() - {SPLIT})
    if any("/" not in name or _is_numbered(tar) for name in labelled):
        return True
    if parts.mask and any(masks for _, masks in roles):
        return True
    # Masks that are arrays make it a shard, so that the error names them.
    has_arrays = parts.mask != parts.image and any(name.lower().endswith(_MASK_ARRAYS) for name in names)
    return (not parts.mask or has_arrays) and is_like_shard(tar)


def other_shards(files: Listing, found: ManifestBuilder, parts: SampleParts) -> list[str]:
    """The Parquet files and TFRecords that hold images."""
    # One search of all names together, which is far quicker than one for each.
    listed = "\n".join(files.files).lower()
    if not any(word in listed for word in (".parquet", ".tfrec", ".record", "-of-", "_records/")):
        return []
    kinds = {path: kind for path in files.files if (kind := kind_of(f"/{path}")) in ("parquet", "tfrecord")}
    has_images = any(path.lower().endswith(parts.endings) for path in files.files)
    folders, paths = set(files.folders()), []
    for path, kind in kinds.items():
        original = parent_of(path).removesuffix("_records")
        if kind == "tfrecord" and original != parent_of(path) and original in folders and not parts.tfrecords:
            found.leave_out([path], "TFRecords beside their class folders, which use_tfrecords=true would read")
            files.remove_folder(parent_of(path))
            files.remove_folder(f"{original}_indexes")
        elif "index" not in name_of(parent_of(path)) and ON_THE_WAY.search(f"{files.location(path)}/"):
            is_table = kind == "parquet" and has_images and not re.search(r"\d", name_of(path))
            paths += [] if is_table else [path]
    errors = storage.open_containers([files.location(path) for path in paths])
    for path in paths:
        if (error := errors.get(str(files.location(path)))) is not None:
            found.refuse(path, DataError(f"{error} To leave it out, set {exclude_setting(path)}."))
    tables = (path for path in paths if kinds[path] == "parquet" and str(files.location(path)) not in errors)
    notes = {path: storage.container(files.location(path)).members.notes for path in tables}
    # A file with a shard's columns is a shard too, even if all its images are missing.
    columns = {frozenset(own["columns"]) for own in notes.values() if "image_columns" in own}
    shards = [path for path in paths if path not in notes or frozenset(notes[path].get("columns", ())) in columns]
    if not (has_images or parts.only_to_predict or any(map(is_archive, files.files))):
        for path in sorted(notes.keys() - shards):
            named = [name for name in notes[path].get("columns", ()) if name and _part(name) in _IMAGE_PARTS]
            if named and (not shards or re.search(r"\d", name_of(path))):
                message = f"{files.location(path)} has no images in its column '{named[0]}'. {_ENCODED}."
                found.refuse(path, DataError(f"{message} To leave it out, set {exclude_setting(path)}."))
    return shards


class _Described(NamedTuple):
    """What timm's `_info.json` says of a shard."""

    split: Split | None = None
    samples: int | None = None
    label: str | None = None


def _descriptions(files: Listing, found: ManifestBuilder, folder: str) -> Iterator[tuple[str, _Described]]:
    for path in files.files.keys() & {joined(folder, "_info.json"), joined(folder, "info.json")}:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # Then it is not timm's.
            for name, split in json.loads(storage.read_text(files.location(path)))["splits"].items():
                given = split["filenames"]
                names = expand_braces(given) if isinstance(given, str) else given
                counts = dict(zip(names, split.get("shard_lengths") or (), strict=False))
                for shard in (joined(folder, each) for each in names):
                    if shard not in files.files and not files.excludes(shard):
                        message = (
                            f"{files.location(path)} lists {name_of(shard)}, which is missing. Download it, or set"
                        )
                        found.fault(MissingDataError(f"{message} {exclude_setting(shard)}."), split_named(name))
                    yield shard, _Described(split_named(name), counts.get(name_of(shard)), split.get("alt_label"))
                found.use(path)


def add_shards(files: Listing, found: ManifestBuilder, paths: list[str], parts: SampleParts) -> None:
    if parts.tfrecords and not any(kind_of(f"/{path}") == "tfrecord" for path in paths) and found.role == "data":
        raise ConfigError(f"use_tfrecords is set, but {files.root} has no TFRecords, such as train_records/*.tfrecord.")
    found.expected = "It lies beside shards, and is in none."
    for folder in {parent_of(path) for path in paths if parts.tfrecords and parent_of(path).endswith("_records")}:
        found.leave_out(files.below(folder.removesuffix("_records")), "class folders, for which TFRecords stand")
    described = dict(pair for folder in set(map(parent_of, paths)) for pair in _descriptions(files, found, folder))
    splits: dict[str, Split | None] = {path: own.split for path, own in described.items() if own.split}
    undecided = [path for path in paths if path not in splits]
    is_chosen = len(files.root_parts) == 1 or found.role == "predict"
    splits |= dict.fromkeys(undecided) if is_chosen else published_splits(files, found, undecided)
    for path in sorted(paths, key=lambda path: splits[path] not in (None, "train")):
        shard_classes.list_classes(found, files.location(path))
    if not files.root_parts:
        _warn_of_uneven_series(files, paths)
    shards = _Shards(files, found, parts, is_chosen)
    for path in paths:
        found.use(path)
        with found.reading(splits[path]):
            shards.add(path, splits[path], described.get(path, _Described()))
    if shards.unlabelled["test"] and not shards.labelled["test"]:
        error = NoLabelsError(f"The test shards of {files.root} have no labels. They serve stage=predict.")
        found.fault(error, "test", labels_only=True, first=True)


def _warn_of_uneven_series(files: Listing, paths: list[str]) -> None:
    """Names such as `train-00001-of-00004` say how many shards belong together."""
    totals = defaultdict[str, list[int]](list)
    for named in filter(None, map(_ONE_OF.fullmatch, [*paths, *files.excluded])):
        if kind_of(f"/{named[0]}"):
            totals[named[1]].append(int(named[2]))
    for series, own in totals.items():
        if set(own) != {len(own)}:
            log.warning(
                "The shards %s-* number %d, but their names say %s. Samples may be missing or repeated.",
                files.location(series),
                len(own),
                " and ".join(map(str, sorted(set(own)))),
            )


def _splits_in_keys(keys: Collection[str]) -> dict[str, Split]:
    """By the outermost folder that is a split, or else by names such as `val_7`."""
    folders = set(map(parent_of, keys))
    named = paired_splits({name for folder in folders for name in folder.split("/")})
    if named:
        of_folder = {folder: next(filter(None, map(named.get, folder.split("/"))), None) for folder in folders}
        return {key: split for key in keys if (split := of_folder[parent_of(key)])}
    return {key: split for key in keys if (split := split_named(name_of(key)))}


class _Shards:
    def __init__(self, files: Listing, found: ManifestBuilder, parts: SampleParts, is_chosen: bool) -> None:
        self._files, self._found, self._parts, self._is_chosen = files, found, parts, is_chosen
        self.labelled, self.unlabelled = defaultdict[Split | None, int](int), defaultdict[Split | None, int](int)

    def _own_splits(
        self, path: str, keys: Collection[str], fields: dict[str, dict[str, Any]], split: Split | None
    ) -> dict[str, Split | None]:
        """The splits that samples name for themselves. They never take one out of an evaluation shard."""
        if split not in (None, "train") or self._found.role == "predict":
            return {}
        named = {key: split_named(str(own[SPLIT])) for key, own in fields.items() if SPLIT in own}
        if not named and split is None and is_archive(path) and not mentions_split(path):
            named.update(_splits_in_keys(keys))
        values = set(named.values())
        return {} if values <= {None, "train"} or (self._is_chosen and len(values) == 1) else named

    def add(self, path: str, split: Split | None, described: _Described) -> None:
        files, found, parts = self._files, self._found, self._parts
        container = storage.container(location := files.location(path))
        notes, rows, own = container.members.notes, container.members.rows, container.state.identity
        samples = _samples(container.members.names)
        if "count" in notes:  # A row without an image has no member, and must not vanish.
            samples = {key: samples.get(key, ()) for key in (f"{row:07}" for row in range(notes["count"]))}
        if "repeated" in notes:
            raise DataError(f"{location} has '{notes['repeated']}' twice. Give each sample a key of its own.")
        if linked := [name for name in notes.get("links", ()) if name.lower().endswith(parts.endings)]:
            raise DataError(f"{location} has '{linked[0]}' as a link. Pack it with `tar -h --hard-dereference`.")
        if kind_of(f"/{path}") == "tfrecord" and _are_raw(samples.values(), parts):
            raise DataError(f"{location} has images in no known format. {_ENCODED}.")
        if described.samples not in (None, len(samples)):
            raise DataError(f"{location} has {len(samples):,} samples, but its _info.json says {described.samples:,}.")
        labels, keyed, is_moved = notes.get("labels", {}), f"{key_of(path)}/", path in files.moved
        classes, fields = (_by_sample(labels, samples, ending) for ending in (".cls", ".json"))
        own_splits = self._own_splits(path, samples, fields, split)
        all_stored = {
            key: _stored_label(classes.get(key), fields.get(key), described.label) for key in samples if labels
        }
        class_of = cache(shard_classes.ClassNames(found, location, notes))
        needs_label = parts.needs_label and found.role != "predict"
        if needs_label and "class_columns" in notes:
            raise DataError(
                f"{location} has several columns of classes ({', '.join(notes['class_columns'])}). Call the one to "
                f"learn 'label', as with `dataset.rename_column({notes['class_columns'][0]!r}, 'label')` in `datasets`."
            )
        has_classes = not parts.mask and (needs_label or _are_classes(all_stored.values(), class_of))

        def listed(member: str) -> str:
            files.files[inner := f"{path}/{member}"] = hash((own, rows.get(member, -len(files.files))))
            if is_moved:
                files.moved[inner] = f"{location}/{member}"
            return inner

        for key, endings in samples.items():
            images, masks = _roles(endings, parts)
            if doubt := _doubt(endings, parts):
                raise DataError(f"{location}: sample '{key}' {doubt}")
            member, more = key + (images[0] if images else ""), dict[str, Any]()
            stored = all_stored.get(key)
            if files.excludes(f"{path}/{member}") or (described.label and isinstance(stored, int) and stored < 0):
                files.excluded.append(f"{path}/{member}")
                continue
            label = class_of(stored) if has_classes and stored is not None else None
            if parts.mask and masks and found.role != "predict":
                more["mask"] = listed(key + masks[0])
            if not images:
                more["fault"] = _lacks(location, key, f"image. {_ENCODED}")
            elif found.role != "predict" and (not masks if parts.mask else parts.needs_label and label is None):
                more["fault"] = _lacks(location, key, _no_mask(endings) if parts.mask else _NO_CLASS)
            its_split = own_splits.get(key) or split
            (self.unlabelled if "fault" in more else self.labelled)[its_split] += 1
            found.add(listed(member), key=keyed + member, split=its_split, label=label, **more)


_NO_CLASS = (
    "class: one number from 0, or one name, in a 'cls' member, a 'label' column, the only ClassLabel column, or the "
    "'label' field of a JSON member below 32 KiB"
)


def _no_mask(endings: tuple[str, ...]) -> str:
    if arrays := [ending[1:] for ending in endings if ending.lower().endswith((".npy", ".npz"))]:
        return f"mask. Arrays such as its '{arrays[0]}' are not read from shards, so store masks as PNGs"
    return "mask, such as 'mask' or 'seg.png'; masks_dir sets another name"


def _are_raw(samples: Collection[tuple[str, ...]], parts: SampleParts) -> bool:
    """Whether most images begin as no format does. A few such are damaged, which `on_error` deals with."""
    counts = Counter(samples).items()
    unknown = sum(count for endings, count in counts if "".join(_roles(endings, parts)[0]).endswith(".img"))
    return 2 * unknown > len(samples)


def _are_classes(stored: Iterable[int | str | None], class_of: Callable[[int | str], str | None]) -> bool:
    """Where no label is needed, a column of scores or of lists is no fault."""
    with suppress(DataError):
        for value in set(stored):
            if value is not None:
                class_of(value)
        return True
    return False


def _lacks(shard: Path, key: str, what: str) -> DataError:
    return DataError(f"{shard}: sample '{key}' has no {what}. To leave such samples out, set on_error=skip.")


def _by_sample(labels: dict[str, Any], samples: dict[str, tuple[str, ...]], ending: str) -> dict[str, Any]:
    """What each sample's `KEY.cls` holds, or else its only part with that ending, such as `KEY.output.cls`."""

    @cache
    def part(endings: tuple[str, ...]) -> str:
        found = [own for own in endings if own.lower().endswith(ending)]
        return found[0] if len(found) == 1 else ending

    items = samples.items() if labels else ()
    return {key: labels[name] for key, endings in items if (name := key + part(endings)) in labels}


def _stored_label(stored: int | str | None, fields: dict[str, Any] | None, field: str | None) -> int | str | None:
    if not fields or (field is None and stored is not None):
        return None if field else stored
    return next((fields[name] for name in ([field] if field else LABEL_NAMES) if name in fields), None)
