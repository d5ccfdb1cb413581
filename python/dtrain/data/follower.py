"""Gives a loader a state, without changing a batch that it gives.

It records the generator states from which each pass began and each batch was made. A restart
begins that pass again from them, skips to the place, and makes again what had been fetched ahead.
Meanwhile the program's own generators are set aside.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterDataPipe

from dtrain import _private
from dtrain._errors import warn
from dtrain._identity import length_of
from dtrain.capture.part import is_of_class
from dtrain.data import hooks, passes, samplers, workers
from dtrain.data.inventory import Inventory, States
from dtrain.data.passes import Pass, Record, Start

# A wrapper may hold so many batches that it has not handed on.
_MOST_IN_WRAPPER = 4
_HOLDER = "_dtrain_place"


def inner_loader(outer: Any) -> Any:
    """The DataLoader that is, or is inside, this object. None if we cannot follow one there."""
    found = outer
    # Accelerate's loaders pass for a DataLoader with `isinstance`.
    if not issubclass(type(outer), DataLoader):
        if not hasattr(type(outer), "__iter__"):
            return None
        fields = getattr(outer, "__dict__", {}).values()
        inner = [one for one in fields if issubclass(type(one), DataLoader)]
        if len(inner) != 1:
            return None
        found = inner[0]
    maker = _private.make_iterator(type(found)).__qualname__.partition(".")[0]
    return found if maker in ("DataLoader", "StatefulDataLoader") else None


def inventory_of(loader: Any, wrapper: Any = None) -> Inventory:
    roots = {f"sampler{at}": one for at, one in enumerate(samplers.chain_of(loader))}
    roots.update(dataset=loader.dataset, collate=loader.collate_fn, generator=loader.generator)
    return Inventory({**roots, "wrapper": wrapper})


class Listener(Protocol):
    def on_iter(self) -> bool:
        """The program asks for an iterator. Returns whether a restored pass goes on."""

    def on_take(self, batches: Batches, take: Callable[[], Any]) -> Any:
        """The program asks for a batch, which `take` gives."""


@dataclasses.dataclass
class Place:
    """A loader's state."""

    record: Record
    start: Start
    unused: int  # Of the batches that it has handed on, these are still to be trained on.
    own: States  # The generators and counters of its parts.
    orders: States
    made_workers_with: States | None
    journal: tuple[States | None, int, Any, int]  # Its first states, length, content and size.
    lacks_generators: bool = False  # As format 1 does. They are then as the pass leaves them.


class Batches(Iterator[Any]):
    """What the program iterates over. Its end shows that the program has let go of the pass."""

    def __init__(self, follower: Follower) -> None:
        self.follower = follower
        self.source: Any = None  # It is None until a pass that was restored has caught up.
        self.ready: collections.deque[tuple[Any, Exception | None]] = collections.deque()
        self.this: Pass | None = None
        self.is_put_off = False  # The loader's `__iter__` does nothing before the first batch.
        self.taken = self.taken_in_steps = 0
        self.is_for_steps = False  # It has given a batch since the steps began.
        self.use: Any = None  # What the loop has found out about its use.

    def __next__(self) -> Any:
        return self.follower.take(self)

    def __len__(self) -> int:
        return len(self.follower.outer())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)


def _has_ended(batches: Batches) -> bool:
    return batches.this is not None and batches.this.record.has_ended


class _Holder:
    """Keeps a restored place with its loader, which the program may use without a Checkpointer."""

    def __init__(self, follower: Follower) -> None:
        self.follower = follower

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class Follower:
    def __init__(self, name: str, outer: Any) -> None:
        inner = inner_loader(outer)
        self.name = name
        self.outer: Any = weakref.ref(outer)
        self.inner: Any = weakref.ref(inner)
        self.is_stateful = is_of_class(inner, "StatefulDataLoader")
        self._outer_class = hooks.defining_class(outer)
        base = "StatefulDataLoader" if self.is_stateful else "DataLoader"
        self._inner_class = next(one for one in type(inner).__mro__ if one.__name__ == base)
        self.is_wrapped = self._outer_class is not self._inner_class
        # Any other wrapper may join or drop batches, and so makes its pass again after a restart.
        is_known = outer is inner or type(outer).__name__ in ("DataLoaderShard", "PrefetchLoader")
        self.hands_on_each_batch = is_known and length_of(outer) == length_of(inner)
        chain = samplers.chain_of(inner)
        self.inventory = inventory_of(inner, self.outer if self.is_wrapped else None)
        self._keeps_own_state = self.is_stateful and _has_state_of_its_own(inner.dataset, chain)
        # Batches that come out of order have no place. This is one of the orders that may come.
        inner.in_order = True

        self.current: Pass | None = None
        self.waiting: Place | None = None  # It was restored, and its pass has not caught up.
        self._is_offered = False  # The program has an iterator for that pass.
        self._made_workers_with: States | None = None
        self._orders_at_end: tuple[int, States] = (0, {})
        self._batches: Any = lambda: None
        self._interrupted: Any = lambda: None
        self._is_driving = self.is_stepping = False
        self.reads_ahead = 64  # The most batches that the program may hold for later steps.
        self.ahead = 0  # How many it took before its first step, and so keeps holding.
        self.has_run_out = False  # A pass has come to its end since the restore.
        self._listener: Callable[[], Listener | None] = lambda: None
        hooks.hook(self._outer_class, outer, self)
        hooks.hook(self._inner_class, inner, self)

    def listen(self, listener: Listener) -> None:
        self._listener = weakref.ref(listener)

    def is_heard_by(self, listener: Listener) -> bool:
        return self._listener() is listener

    @property
    def record(self) -> Record | None:
        holder = self.waiting or self.current
        return holder.record if holder else None

    @property
    def batches(self) -> Batches | None:
        """The iterator of the pass under way, as long as the program has it."""
        found: Batches | None = self._batches()
        return found

    @property
    def is_whole(self) -> bool:
        """Whether a restart could go on from here."""
        return self.waiting is not None or self.current is None or not self.current.unreported

    @property
    def is_unclaimed(self) -> bool:
        """Whether a pass was restored for which the program has no iterator yet."""
        return self.waiting is not None and not self._is_offered

    def count_ready(self) -> int:
        """The batches that were made again after a restore, and are still to be taken."""
        batches = self.batches
        return 0 if batches is None else len(batches.ready)

    def intercept(self, kind: type, loader: Any, own: Callable[[Any], Any]) -> Any:
        if kind is not self._outer_class or loader is not self.outer():
            if self._is_driving:
                return self._make_iterator(own)
            passes.release(loader)
            return own(loader)
        listener = self._listener()
        goes_on = listener.on_iter() if listener else not (self.record and self.record.is_closed)
        if (last := self.batches) is not None and last.is_for_steps and not _has_ended(last):
            self._interrupted = self._batches
        batches = Batches(self)
        self._batches = weakref.ref(batches)
        if goes_on and self.is_unclaimed:
            self._is_offered = True
        elif inspect.isgeneratorfunction(own):
            batches.is_put_off = True
            if self.current is not None:
                self.current.record.is_closed = True
        else:
            self.begin_pass(batches)
        return batches

    def end_side_pass(self) -> None:
        """The program may have taken a pass, as to evaluate, in the middle of another."""
        interrupted, last = self._interrupted(), self.batches
        if interrupted is not None and (last is None or _has_ended(last)):
            self._return_to(interrupted)

    def _return_to(self, batches: Batches) -> None:
        self._interrupted = lambda: None
        if batches.this is None or self.current is None or _has_ended(batches):
            return
        if self._has_lasting_workers():
            # There is only one iterator, which the later pass has taken over.
            batches.this = self.current
        self.current, self._batches = batches.this, weakref.ref(batches)
        self.current.record.is_closed = self.current.record.has_ended

    @contextlib.contextmanager
    def _driving(self) -> Iterator[None]:
        was, self._is_driving = self._is_driving, True
        try:
            yield
        finally:
            self._is_driving = was

    def _new_pass(self, record: Record) -> Pass:
        this = self.current = Pass(self.name, self.inner(), self.inventory, record)
        this.is_made_again |= not self.hands_on_each_batch
        this.has_own_state = self._keeps_own_state and self.hands_on_each_batch
        self._set_depth(this)
        return this

    def _set_depth(self, this: Pass) -> None:
        this.most_recent = self.reads_ahead + _MOST_IN_WRAPPER * self.is_wrapped
        is_in_rank = self.is_wrapped or not self.inner().num_workers
        this.keeps_before = is_in_rank and this.most_recent > 0

    def set_reads_ahead(self, count: int) -> None:
        self.reads_ahead = count
        if self.current is not None:
            self._set_depth(self.current)

    def _open(self) -> Any:
        own = hooks.own_iter[self._outer_class]
        with self._driving():
            return own(self.outer()) if self.is_wrapped else self._make_iterator(own)

    def begin_pass(self, batches: Batches) -> None:
        place = self.waiting
        if place is not None and (not place.record.is_closed or place.lacks_generators):
            # The sampler's last draws come only when it is asked for one batch more.
            self._catch_up(earlier := Batches(self))
            if place.record.handed == place.record.length:
                next(earlier.source, None)
        elif place is not None and (self._has_lasting_workers() or place.start.own_state):
            # The workers or the dataset carry something from that pass into this one.
            self._catch_up(Batches(self))
            self.inventory.write_orders(place.orders)
        number = self.record.number + 1 if self.record else 1
        self._stop_waiting()
        origin, orders = self.inventory.read(with_seeds=True), self.inventory.read_orders()
        batches.this = self._new_pass(Record(number, origin, orders, length_of(self.outer())))
        batches.source = self._open()

    def _has_lasting_workers(self) -> bool:
        return bool(self.inner().persistent_workers and self.inner().num_workers)

    def _make_iterator(self, own: Callable[[Any], Any]) -> Any:
        loader, this = self.inner(), self.current
        assert this is not None
        kept = _private.loader_iterator(loader)
        is_made_early = self.is_stateful and _private.iterates_for_state(loader)
        if self.is_stateful and (is_made_early or loader.next_iter_state is not None):
            this.has_own_state = self.hands_on_each_batch
        if kept is not None and (is_made_early or self._has_lasting_workers()):
            last = getattr(kept, "followed_pass", None)
            passes.adopt(kept, this)
            this.record.makes_workers = False
            if is_made_early:
                this.unreported = loader.num_workers
            elif not isinstance(loader.dataset, IterDataPipe):
                # A worker that got no task of the restored pass still lacks its states.
                sender = this if this.restored_workers or last is None else last
                message = workers.new_pass(sender.token, sender.restored_workers)
                _private.shared_seed.set(kept, message)
        elif this.record.makes_workers and self._has_lasting_workers():
            self._made_workers_with = this.record.origin
        make = functools.partial(passes.construct, loader, this, self.is_stateful)
        with _private.make_iterator.replaced(loader, make):
            iterator = own(loader)
        this.note_iterator(iterator)
        return iterator

    def take(self, batches: Batches) -> Any:
        listener = self._listener()
        if batches.is_put_off:
            batches.is_put_off = False
            self.begin_pass(batches)
        elif batches is not self._batches():
            self._return_to(batches)
        batches.is_for_steps = self.is_stepping
        try:
            if listener is None:
                return self._take(batches)
            return listener.on_take(batches, functools.partial(self._take, batches))
        except StopIteration:
            self.has_run_out = True
            raise

    def _take(self, batches: Batches) -> Any:
        if batches.source is None:
            if self.waiting is None:
                raise StopIteration
            if self.waiting.record.has_ended and not self.waiting.unused:
                raise StopIteration
            self._catch_up(batches)
        batches.taken += 1
        if not batches.ready:
            return self._pull(batches)
        batch, error = batches.ready.popleft()
        if error is not None:
            raise error
        return batch

    def _pull(self, batches: Batches) -> Any:
        assert batches.this is not None
        record = batches.this.record
        was, self._is_driving = self._is_driving, batches.this is self.current
        try:
            batch = next(batches.source)
        except StopIteration:
            record.has_ended = record.is_closed = True
            raise
        except Exception:
            record.raised.append(record.handed)
            record.handed += 1
            raise
        finally:
            self._is_driving = was
        record.handed += 1
        return batch

    def place(self, unused: int) -> Place | None:
        """`unused` of the batches that the program has taken are still to be trained on."""
        if self.waiting is not None:
            return dataclasses.replace(self.waiting, own=self.inventory.read_own())
        this = self.current
        if this is None:
            return None
        record, journal = this.record, this.journal
        unused = min(unused + self.count_ready(), record.handed)
        # A wrapper hands one more on, to stand where it stood.
        first = max(record.handed - unused - self.is_wrapped, 0) if this.can_skip else 0
        if record.is_closed and self._orders_at_end[0] != record.number:
            self._orders_at_end = record.number, self.inventory.read_orders()
        start = this.start_at(first, _private.loader_iterator(self.inner()))
        return Place(
            record,
            start,
            unused,
            self.inventory.read_own(),
            self._orders_at_end[1] if record.is_closed else record.orders,
            self._made_workers_with,
            (journal.first, journal.length, journal.content, journal.size),
        )

    def load(self, place: Place) -> None:
        self.waiting = dataclasses.replace(place, record=dataclasses.replace(place.record))
        self.current, self._is_offered, self.has_run_out = None, False, False
        self._made_workers_with = place.made_workers_with
        vars(self.outer())[_HOLDER] = _Holder(self)
        self.inventory.write_orders(place.orders)
        self.inventory.write(place.own)
        # The program may hold an iterator from before the restore, which must now follow it.
        if (stale := self.batches) is not None:
            stale.source, stale.is_put_off, self._is_offered = None, False, True
            stale.taken = stale.taken_in_steps = 0
            stale.ready.clear()

    def _stop_waiting(self) -> None:
        self.waiting = None
        vars(self.outer()).pop(_HOLDER, None)

    def offer_again(self) -> None:
        self._is_offered = False

    def _prepare_workers(self, place: Place) -> None:
        """Leaves the loader with workers that were started as those of that pass were, or none."""
        loader = self.inner()
        if self.is_stateful:
            if _private.iterates_for_state(loader):
                _private.loader_iterator.set(loader, None)
                _private.iterates_for_state.set(loader, False)
            loader.next_iter_state = None
        if place.start.own_state:
            loader.load_state_dict(_private.unfinished(place.start.own_state))
            return
        if place.made_workers_with is not None or place.record.makes_workers:
            _private.loader_iterator.set(loader, None)
        if place.record.makes_workers or _private.loader_iterator(loader) is not None:
            return
        if self._has_lasting_workers():
            self.inventory.write(place.made_workers_with or {}, is_whole=True)
            empty = Pass(self.name, loader, self.inventory, Record(0, {}, {}, 0))
            empty.is_empty = True
            _private.loader_iterator.set(loader, passes.construct(loader, empty, self.is_stateful))

    def _catch_up(self, batches: Batches) -> None:
        place = self.waiting
        self._stop_waiting()
        assert place is not None
        saved, start = place.record, place.start
        this = batches.this = self._new_pass(dataclasses.replace(saved, raised=[]))
        this.has_own_state = bool(start.own_state)
        first, length, content, size = place.journal
        this.journal.load(first, length, content[:size])
        record = this.record
        with self.inventory.undisturbed():
            self._prepare_workers(place)
            self.inventory.write_orders(saved.orders)
            this.go_back_to(start._replace(workers={k: dict(v) for k, v in start.workers.items()}))
            record.handed = record.given
            self.inventory.write(saved.origin, is_whole=True)
            batches.source = self._open()
            self._repeat(batches, saved, place.unused)
            left = self.inventory.read_own() if place.lacks_generators else {}
        self.inventory.write({path: one for path, one in left.items() if one[:1] != b"#"})
        this.end_replay()
        if probe := sys.modules.get("_dtrain.probe.batches"):
            probe.seen.keep_last(place.unused)
        record.has_ended, record.is_closed = saved.has_ended, saved.has_ended

    def _repeat(self, batches: Batches, saved: Record, unused: int) -> None:
        assert batches.this is not None
        this = batches.this
        for number in range(this.record.handed, saved.handed):
            outcome: tuple[Any, Exception | None]
            try:
                outcome = self._pull(batches), None
            except StopIteration:
                warn(
                    f"'{self.name}' had given {saved.handed} batches of this pass before the "
                    f"restart, and now ends after {number}; its data has changed"
                )
                return
            except Exception as error:
                if number not in saved.raised:
                    raise
                outcome = None, error
            if number >= saved.handed - unused:
                batches.ready.append(outcome)
        if saved.has_ended and not this.can_skip:
            next(batches.source, None)
        elif saved.has_ended:
            batches.source = iter(())


def _has_state_of_its_own(dataset: Any, chain: list[Any]) -> bool:
    """The state of a Hugging Face stream leaves out what is in its shuffle buffer."""
    stages = [_private.stream_stage.get(dataset)]
    for stage in stages:
        stages += filter(None, [getattr(stage, "ex_iterable", None)])
        stages += getattr(stage, "ex_iterables", [])
    if any("BufferShuffled" in type(one).__name__ for one in stages):
        return False
    own = [dataset, *(one for one in chain if not samplers.known_name(one))]
    return any(hasattr(one, "state_dict") for one in own)
