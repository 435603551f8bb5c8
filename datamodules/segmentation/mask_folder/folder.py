"""What a user's own pictures and volumes have in common: folders of images and masks, and the masks' classes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field

from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.schema import Paths, Whole, datamodule
from datamodules.core.source import Split
from datamodules.core.storage import storage
from datamodules.errors import ConfigError, DataError
from datamodules.segmentation.base import SegmentationBase
from datamodules.segmentation.mask_folder.class_lists import class_lists, listed_classes
from datamodules.segmentation.mask_folder.conventions import settle_labels
from datamodules.segmentation.mask_folder.layout import Naming, add_pairs
from datamodules.segmentation.samples.labels import LOWEST, VOID, WIDE_VOID, void_for
from datamodules.segmentation.samples.pairs import Row, rows_of

Label = Annotated[Whole, Field(le=WIDE_VOID)]
Stored = Annotated[int, Field(ge=LOWEST, le=WIDE_VOID)]
Classes = tuple[int, dict[int, int]]
"""How many classes there are, and which each stored value is."""


@datamodule
class PairedFolders(SegmentationBase):
    images_dir: str = Field(default="images", min_length=1, description="The name of the images' folder.")
    masks_dir: str = Field(default="masks", min_length=1, description="The name of the masks' folder.")
    image_suffix: str | list[str] = Field(
        default="", description="What an image's stem has that its mask's has not, such as `_sat`; or a list of such."
    )
    mask_suffix: str = Field(
        default="", description="What a mask's stem has that its image's has not, such as `_mask`."
    )
    predict_dir: Paths | None = Field(
        default=None, description="A folder of images to predict on. Null: test's, else validation's, else all."
    )
    class_names: list[str] | None = Field(  # type: ignore[assignment]
        default=None, min_length=2, description="Each class's name. Null: those that the data lists, or else numbers."
    )
    label_map: dict[Stored, Label] | None = Field(
        default=None,
        min_length=1,
        description="The class of every stored value, or of every position in `color_table`; 255 is void.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names, count = self.__dict__["class_names"], self.__dict__["num_classes"]
        if names and count and len(names) != count:
            raise ConfigError(f"class_names has {len(names)} names, but num_classes is {count}.")

    # Files.

    @property
    def naming(self) -> Naming:
        suffixes = [self.image_suffix] if isinstance(self.image_suffix, str) else self.image_suffix
        return Naming(self.images_dir, self.masks_dir, self.mask_suffix, tuple(filter(None, suffixes)))

    @property
    def val_roots(self) -> list[Path]:
        """Empty if `val_data_dir` is `data_dir`'s own folder of validation images, as in CamVid's layout."""
        roots = super().val_roots
        folders = [each.images for each in self.naming.for_each_split() if each.split == "val"] if roots else []
        own = {storage.resolve(root / folder) for root in self.roots for folder in folders}
        return [] if set(map(storage.resolve, roots)) <= own else roots

    def add_files(self, files: Listing, found: ManifestBuilder, paths: list[str], unread: str, ending: str) -> None:
        """The layout rule for the images and masks `paths`. `unread` explains others, and `ending` is a usual one."""
        found.expected = (
            f"{unread} Images are in '{self.images_dir}' and masks in '{self.masks_dir}'; images_dir, masks_dir and "
            "mask_suffix set other names."
        )
        if found.role == "predict":
            for path in paths:
                found.add(path)
        else:
            self.use_class_lists(files, found)
            add_pairs(files, found, self.naming.within(files.base), paths, ending)

    @property
    def reads_class_lists(self) -> bool:
        """Whether files such as `labels.txt` are read. They are not if a setting names or numbers the classes."""
        return not self.__dict__["class_names"] and not self.label_map

    def use_class_lists(self, files: Listing, found: ManifestBuilder) -> None:
        for path in class_lists(files) if self.reads_class_lists else ():
            found.use(path)

    def records(self, split: Split) -> Manifest:
        """Without a test split, predictions are for validation's pictures, also where those are a holdout."""
        untested = split == "predict" and self.predict_dir is None and not self.splits.has("test")
        validates = untested and not self.splits.faults("val") and len(self.splits.rows("val"))
        return super().records("val" if validates else split)

    @property
    def labelled_rows(self) -> list[Row]:
        """What the dataset's conventions are settled on: all images with labels, but for the test split's."""

        def find() -> list[Row]:
            records = self.splits.manifest.take(self.splits.manifest.rows_of("train", "val", None))
            drawn = zip(rows_of(records), records.column("annotation"), strict=True)
            if not (rows := [row for row, annotation in drawn if row[2:] or annotation]):
                self.records("train")  # Raises the cause.
            return rows

        return self.remember("labelled", find)

    # Classes.

    def mask_values(self) -> Iterator[tuple[str, set[int]]]:
        """Each mask and the values in it, read only as far as they are asked for."""
        raise NotImplementedError

    def listed_names(self, *, drawn: bool = False) -> list[str]:
        """The names in a file such as `_classes.csv`, with one for each value up to the highest. Empty without one."""

        def find() -> list[str]:
            names = listed_classes(self.splits.manifest.also_read, self.ignored, drawn=drawn)
            if names.keys() in ({0, VOID}, {0, WIDE_VOID}):  # Black and white.
                return list(names.values())
            names = {0: "background"} | names
            return [names.get(value, f"class {value}") for value in range(max(names) + 1)] if max(names) else []

        return self.remember(("listed names", drawn), find) if self.reads_class_lists else []

    @property
    def given_count(self) -> int | None:
        return self.__dict__["num_classes"] or len(self.__dict__["class_names"] or ()) or None

    @property
    def classes(self) -> Classes:
        return self.remember("classes", self.find_classes)

    def find_classes(self) -> Classes:
        if self.label_map:
            return self.mapped_classes(self.label_map)
        count, foreground = settle_labels(self._scored_values(), self.given_count or len(self.listed_names()) or None)
        if foreground:
            return count, {0: 0} | dict.fromkeys(foreground, 1) | dict.fromkeys(self.ignored - {0, 1}, VOID)
        return count, {VOID: void_for(count), WIDE_VOID: void_for(count)} | self.indices_as_classes(count)

    def _scored_values(self) -> Iterator[tuple[str, set[int]]]:
        """`mask_values`, without `ignore_index`. If that is white, the masks must have another foreground."""
        white, example, has_classes = self.ignored & {VOID, WIDE_VOID}, None, False
        for path, values in self.mask_values():
            example, has_classes = path if values & white else example, has_classes or bool(values - white - {0})
            yield path, values - self.ignored
        if example and not has_classes:
            raise DataError(
                f"The masks, such as {example}, are black and white, so ignore_index={min(white)} would leave no "
                "foreground. Remove it."
            )

    def mapped_classes(self, classes: dict[int, int]) -> Classes:
        """For a table of stored values that the user gave."""
        count = self.given_count or max([1, *set(classes.values()) - {VOID, WIDE_VOID} - self.ignored]) + 1
        void = void_for(count)
        classes = {value: void if label in self.ignored else label for value, label in classes.items()}
        if wrong := [label for label in classes.values() if label >= count and label != void]:
            raise ConfigError(f"label_map or color_table gives the class {wrong[0]}, but num_classes is {count}.")
        return count, {value: void for value in self.ignored if value >= LOWEST} | classes

    def expected_labels(self) -> str:
        """The end of the error for a value that has no class."""
        count, classes = self.classes
        if self.label_map:
            return "It has no class in label_map."
        if 1 not in classes:
            return f"The training masks hold only 0 and {max(classes)}."
        reason = f"With num_classes={count}," if self.given_count else "By the training masks or the list of classes,"
        return f"{reason} labels run from 0 to {count - 1}; {self.ignore_index} is void."

    def infer_num_classes(self) -> int:
        return self.given_count or self.classes[0]

    def infer_class_names(self) -> list[str]:
        numbers = super().class_names
        return [*(names := self.listed_names())[: len(numbers)], *numbers[len(names) :]]
