"""Dividing the sources of a mixture, or a lone one, into splits."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from datamodules.core.manifest import Manifest
from datamodules.core.mixing import MixtureEntry, weighted
from datamodules.core.schema import Paths
from datamodules.core.source import Split
from datamodules.core.splits import version1
from datamodules.core.splits.overlap import OverlapError
from datamodules.core.splits.policy import SplitPolicy
from datamodules.core.splits.ranges import Ranges
from datamodules.core.splits.saved import SavedSplits
from datamodules.core.splits.splits import Splits, raise_first
from datamodules.core.splits.stretches import StreamFiles, StreamHoldout
from datamodules.errors import DataError, NoLabelsError
from datamodules.language.combined import Selection, mixture_of
from datamodules.language.pretokenized.detect import ReadOptions, TokenFiles, open_files, require_one_vocabulary
from datamodules.language.pretokenized.modelzoo_hdf5 import DataParams
from datamodules.language.source import Corpus, TokenSource, Windows, stream_of

_FEWEST_WINDOWS = 10
_SHORTEST_REMAINDER = 256  # Fewer tokens before a cut are not worth a training sample of their own.


def entries(mixture: list[MixtureEntry] | None, data_dir: Paths | None, subset: str | None) -> list[MixtureEntry]:
    """A mixture's sources, or the one that `data_dir` is."""
    return weighted(mixture) if data_dir is None else [MixtureEntry(data_dir=data_dir, weight=1, data_subset=subset)]


class Part(NamedTuple):
    """What one source gives one split."""

    entry: MixtureEntry
    files: TokenFiles
    stream: StreamFiles
    items: Ranges
    """Its tokens in a corpus, or else its samples."""
    source: TokenSource


class MixtureSplits:
    """Unless validation data is named, each source validates on files of its own, or else on its own holdout."""

    def __init__(
        self,
        training: Sequence[tuple[MixtureEntry, Splits]],
        validation: Sequence[tuple[MixtureEntry, Manifest]],
        options: ReadOptions,
        policy: SplitPolicy,
    ) -> None:
        self._training, self._options, self._policy, self._holdout = training, options, policy, StreamHoldout(policy)
        self.opened: dict[tuple[str, ...], TokenFiles] = {}
        self._parts: dict[Split, list[Part]] = {
            "train": [],
            "val": [self._part(entry, records, entry.data_subset) for entry, records in validation],
        }
        for entry, splits in training:
            if len(training) == 1 and not len(splits.rows("train")) and not splits.faults("train"):
                continue  # Evaluation data alone.
            whole = self._part(entry, splits.records("train"), entry.data_subset)
            if splits.within_records and self._has_room(whole):
                whole, held = self._divided(whole)
                self._parts["val"] += [held] * (len(held.source) > 0)
            self._parts["train"] += [whole] * (len(whole.source) > 0)
        for entry, splits in training:
            raise_first(splits.faults("val"))
            if not validation and len(splits.rows("val")):
                self._parts["val"].append(self._part(entry, splits.records("val"), None))
        order = [id(entry) for entry, _ in (*validation, *training)]
        self._parts["val"].sort(key=lambda part: order.index(id(part.entry)))
        self._refuse_overlap("val", self._parts["val"], ["train"])
        if not self.opened:
            self._parts_of("predict")
        require_one_vocabulary(self._params_by_folder, options.vocab_size)

    @property
    def _params_by_folder(self) -> dict[Path, DataParams]:
        return {folder: params for found in self.opened.values() for folder, params in found.params.items()}

    @property
    def params(self) -> list[DataParams]:
        return list(self._params_by_folder.values())

    def _part(self, entry: MixtureEntry, records: Manifest, subset: str | None) -> Part:
        if (paths := tuple(records.locations)) not in self.opened:
            self.opened[paths] = open_files(records, self._options)
        files = self.opened[paths]
        if not len(chosen := Ranges.subset(len(files.source), subset)):
            within = f" within data_subset {subset}" if subset else ""
            raise DataError(f"{entry.data_dir} has no sample of {files.source.sequence_length} positions{within}.")
        stream = stream_of(records, files.shards, files.counts)
        return _selected(Part(entry, files, self._holdout.files(stream), chosen, files.source), chosen)

    def _has_room(self, whole: Part) -> bool:
        """Unasked, nothing is held out of a corpus of a few samples. Prompts have nothing to score."""
        asked = self._policy.replaces_published
        return (whole.source.labelled or self._options.whole_windows) and (
            asked or len(whole.source) >= _FEWEST_WINDOWS
        )

    def _divided(self, whole: Part) -> tuple[Part, Part]:
        source, shards, subset = whole.files.source, whole.files.shards, whole.entry.data_subset
        if self._policy.rules == 1:
            return self._divided_by_version_1(whole)
        if not isinstance(source, Corpus):
            kept, held = self._holdout.split(whole.stream, whole.items)
            return _selected(whole, kept), _selected(whole, held)
        # A window also needs the token after it, as its last label.
        tokens = [(start, stop + 1) for start, stop in whole.items.ranges] if subset else [(0, len(shards))]
        kept, held = self._holdout.split(whole.stream, Ranges.merged(tokens))
        length = source.sequence_length
        least = (length, length) if self._options.whole_windows else (_SHORTEST_REMAINDER, 1)
        training, validation = (
            Windows(
                shards,
                source.fingerprint,
                items,
                length,
                shortest_tail=tail,
                named_by_file=True,
                boundaries=source.boundaries,
            )
            for items, tail in zip((kept, held), least, strict=True)
        )
        return whole._replace(items=kept, source=training), whole._replace(items=held, source=validation)

    def _divided_by_version_1(self, whole: Part) -> tuple[Part, Part]:
        """Whole samples were held out, and only sources with the very same files kept to each other's choice."""
        kept, held = version1.split_ranges(chosen := _samples(whole), self._policy)
        for split in ("train", "val"):
            for other in self._parts[split]:
                if other.files is whole.files:
                    common = chosen.within(_samples(other))
                    kept, held = kept.without(common), held.without(common)
                    kept, held = (kept.plus(common), held) if split == "train" else (kept, held.plus(common))
        return _selected(whole, kept), _selected(whole, held)

    def _refuse_overlap(self, split: Split, parts: list[Part], earlier: list[Split]) -> None:
        """Whole files are compared in the manifest. This compares subsets, and one source with another."""
        if self._policy.allow_overlap:
            return
        used = [(name, part, part.stream.by_file(part.items)) for name in earlier for part in self._parts[name]]
        for part in parts:
            own = part.stream.by_file(part.items)
            for name, other, others in used:
                if any(len(own[file].within(others[file])) for file in own.keys() & others.keys()):
                    raise OverlapError(
                        f"{part.entry.data_dir} in {split} shares samples with {other.entry.data_dir} in {name}. Give "
                        "each a data_subset of its own, or set allow_overlap=true."
                    )

    def _parts_of(self, split: Split) -> list[Part]:
        if split in self._parts:
            return self._parts[split]
        if tested := [(entry, splits) for entry, splits in self._training if splits.has("test")]:
            parts = [self._part(entry, splits.records(split), None) for entry, splits in tested]
            self._refuse_overlap(split, parts, ["train", "val"] if split == "test" else [])
            return parts
        if split == "test":
            raise NoLabelsError("The data has no test split. Use stage=validate.")
        if self._parts["val"] and not any(splits.has_holdout for _, splits in self._training):
            return self._parts["val"]
        return [self._part(entry, splits.records(split), entry.data_subset) for entry, splits in self._training]

    def source(self, split: Split, limit: int | None) -> TokenSource:
        if not (parts := self._parts_of(split)):
            for _, splits in self._training if split == "train" else ():
                splits.records("train")  # Raises the cause, if there is one.
            return Selection(next(iter(self.opened.values())).source, Ranges([]))
        for part in parts:
            if part.files.kind != parts[0].files.kind:
                raise DataError(
                    f"A mixture's sources must agree, but {parts[0].entry.data_dir} has {parts[0].files.kind} and "
                    f"{part.entry.data_dir} has {part.files.kind}."
                )
        for part in parts:
            part.source.skipped = part.files.skipped
        names, weights = [str(part.entry.data_dir) for part in parts], [part.entry.weight for part in parts]
        return mixture_of([part.source for part in parts], names, weights, limit)

    def saved(self) -> SavedSplits:
        return reduce(SavedSplits.plus, (splits.saved() for _, splits in self._training)).plus(self._holdout.saved())


def _step(part: Part) -> int:
    """The items in one sample."""
    return part.source.sequence_length if isinstance(part.files.source, Corpus) else 1


def _selected(part: Part, samples: Ranges) -> Part:
    items = Ranges((start * _step(part), stop * _step(part)) for start, stop in samples.ranges)
    return part._replace(items=items, source=Selection(part.files.source, samples))


def _samples(part: Part) -> Ranges:
    return Ranges((start // _step(part), stop // _step(part)) for start, stop in part.items.ranges)
