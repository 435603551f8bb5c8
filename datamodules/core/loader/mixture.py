"""The training loader of a mixture, whose sources go on where they stopped, whatever their new weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from datamodules.core.loader.lightning import Fit, WrappedFit, calling_trainer
from datamodules.core.loader.loader import TrainingLoader
from datamodules.core.loader.placement import Placement
from datamodules.core.loader.state import Cursor, OrderFingerprint
from datamodules.core.order.blend import Blend, Schedule
from datamodules.core.order.steps import Order


class MixtureLoader(TrainingLoader):
    """Each cursor holds the schedule that it was reached under, so every checkpoint does."""

    _loaded: Cursor | None = None
    """From a checkpoint, or from the start of a wrapper's round, until a pass has taken it up."""

    def _take_splits(self, state: dict[str, Any], *, training: bool) -> None:
        super()._take_splits(state, training=training)
        if "version" in state and "layout" in state:
            self._loaded = Cursor.from_state(state)

    def _keep(self, placement: Placement, cursor: Cursor) -> None:
        super()._keep(placement, cursor)
        self._loaded = None

    def _pass_in_wrapper(self, placement: Placement, fit: WrappedFit) -> Iterator[Any]:
        current, number = fit.join(self._spec.passes, self._cursor if self._resuming else None)
        start = current.resumed.get(number, current.starts[number])
        if number not in current.delivered and start.layout is not None:
            self._loaded = start
        yield from super()._pass_in_wrapper(placement, fit)

    def _order(self, placement: Placement) -> Order:
        order, fit = super()._order(placement), Fit.of(self)
        reached = self._spec.passes.cursors.get((placement.rank, placement.ranks))  # `set_epoch` has no schedule.
        cursors = fit and fit.cursor(), self._loaded, self._last(placement)[0], reached
        last = next((cursor for cursor in cursors if cursor and cursor.layout), None)
        if not isinstance(blend := order.sampler, Blend) or last is None or last.layout is None:
            return order
        if last.layout.mixture is None:
            released = replace(order, sampler=blend.as_in_version_1())
            return released if self._layout(released).sampling == last.layout.sampling else order
        old, step = Schedule.from_text(last.layout.mixture), order.global_batch if order.drop_last else 1
        if self._epoch_is_set and self._cursor.layout is None and self._cursor.epoch <= old.epoch:
            return order  # `set_epoch` has gone back to before the schedule, so the epoch is a new run's.
        blend = blend.continuing(old, last.epoch, last.position, step, mid_epoch=last.mid_epoch)
        # A rank may have sat out a last step that was too short for all, and must agree with those that took it.
        if 0 < last.position <= blend.length - order.ranks and self._follows(last, placement, fit):
            blend = replace(blend, schedule=blend.schedule.cut_short(last.epoch, last.position))
        return replace(order, sampler=blend)

    def _follows(self, last: Cursor, placement: Placement, fit: Fit | None) -> bool:
        """Whether the next pass begins the epoch after that of `last`, and all before `last` was trained on.

        Under a wrapper, which may have taken more batches than it gave, its `Round` decides that.
        """
        if fit is not None:
            goes_on = last.mid_epoch and (self._resuming or fit.taken == last.step)
            return not (goes_on or fit.overfits)
        own, resuming = self._last(placement)
        is_next = own == last or (own.epoch, own.position) == (last.epoch + 1, 0)  # The latter after `set_epoch`.
        return calling_trainer() is None and is_next and not (resuming and last.mid_epoch)

    def _layout(self, order: Order) -> OrderFingerprint:
        schedule = order.sampler.schedule.to_text() if isinstance(order.sampler, Blend) else None
        return super()._layout(order)._replace(mixture=schedule)
