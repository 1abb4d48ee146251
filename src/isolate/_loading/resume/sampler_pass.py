"""One pass over a sampler, recorded so that another process can take it up.

The sampler runs ahead of the batches that are delivered, and the trainer's generators have moved with it. So a resumed
sampler is brought to the last batch that was *drawn*, and the batches that were not delivered are given out again.
"""

from __future__ import annotations

import array
import collections
import contextlib
import itertools
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from isolate._loading.resume import plain
from isolate._loading.resume.sampler_state import Capture, SamplerState, numbers_in, put_states, small_attributes
from isolate._loading.samplers import seed_globals
from isolate._loading.tasks import CANDIDATES, Drawn
from isolate._state.rng_adapters import global_generators, preserving_global_states
from isolate._supervise.fingerprint import index_key, length_of

if sys.platform == "linux":
    from isolate._state.snapshot import named_rngs
    from isolate._supervise.rewind import SharedRngs

#: The most that is kept of the states in which the trainer has left generators that the sampler also draws from.
_MAX_RNG_BYTES = 4 << 20
#: A state's entry for the sampler when no pass is under way. Every state has these keys.
NO_PASS: dict[str, Any] = {
    "now": (None, None),
    "generators": None,
    "start": None,
    "drawn": 0,
    "is_exhausted": False,
    "checked": None,
    "checksum": 0,
    "draws": (),
    "probe": None,
    "batches": None,
    "earlier": (),
}

Begin = Callable[[], Iterator[Drawn]]


class SamplerDiffers(ValueError):
    """The sampler cannot be brought to where it was."""


def between_passes(state: SamplerState) -> dict[str, Any]:
    state.find_rngs()
    return NO_PASS | {"now": state.capture(), "generators": state.rng_states()}


def restore_between_passes(state: SamplerState, saved: dict[str, Any], is_own: bool) -> None:
    if is_own:
        state.restore(saved["now"])
        state.put_rng_states(saved["generators"])
    else:
        state.put_attributes(numbers_in(saved["now"]))


class SamplerPass:
    """`shares_globals`: whether the sampler finds the global generators as the trainer leaves them."""

    def __init__(self, state: SamplerState, shares_globals: bool) -> None:
        self._state = state
        self._shares_globals = shares_globals
        self._start: Capture | None = None
        self._drawn, self._is_exhausted = 0, False
        #: Of all the batches drawn; or of the first `_checked` of them, once `_draws` is full.
        self._checksum = 0
        self._checked: int | None = None
        #: (a step, the states of the generators that it drew from after others had). Step 0 is `iter(sampler)`.
        self._draws: tuple[tuple[int, str], ...] = ()
        self._draws_bytes = 0
        #: The sampler's own state before its second batch, and that batch's checksum.
        self._probe: tuple[str, int] | None = None
        self._latest: collections.deque[Drawn] = collections.deque()
        self._rngs: SharedRngs | None = None
        self._iterator: Any = None
        self.has_loaded_own_state = False

    @property
    def is_repeatable(self) -> bool:
        return self._checked is None or self._state.is_stateful

    def begin(self, begin: Begin) -> Iterator[Drawn]:
        self._start = self._state.capture(begins_pass=True)
        self._watch_rngs()
        iterator = begin()
        self._note_draws(0)
        if self._rngs:  # torch may have drawn a seed in that step, which it does not when it resumes.
            self._rngs.take_all_as_set_by_caller()
        return self._batches_of(iterator)

    def forget_before(self, number: int) -> None:
        """Earlier batches stay as long as they may hold candidates to replace a bad sample."""
        while self._drawn - len(self._latest) < number - CANDIDATES:
            self._latest.popleft()

    def get_state(self, first_undelivered: int) -> dict[str, Any]:
        state = self._state
        own = state.own_state()
        may_have_ended = self._is_exhausted or self._is_last_short()
        return {
            "now": state.capture() if own is not None and may_have_ended else (own, None),
            "generators": state.rng_states(),
            **self._counts(),
            "start": self._start,
            "probe": self._probe,
            "batches": None if own is None and self._checked is None else plain.encode(self._needed(first_undelivered)),
        }

    def summary(self) -> dict[str, Any]:
        """Enough for `repeats`. Large attributes are left out, as the sampler's passes make those again."""
        assert self._start
        return {**self._counts(), "attributes": small_attributes(self._start)}

    def repeats(self, summary: dict[str, Any], begin: Begin) -> bool:
        """Runs an earlier pass again."""
        self._take_counts(summary)
        self._state.put_attributes(summary["attributes"])
        return self._checked is None and self._draw_again(self._drawn, begin, is_own=True) is not None

    def resume(
        self, saved: dict[str, Any], first_undelivered: int, begin: Begin, is_own: bool
    ) -> tuple[int, Iterator[Drawn]]:
        """Returns the number of the first batch that it gives, which may have been delivered. Raises SamplerDiffers."""
        self._start, self._probe = saved["start"], saved["probe"]
        self._take_counts(saved)
        if not is_own and (saved["now"][0] is not None or saved["earlier"] or any(step for step, _ in self._draws)):
            raise SamplerDiffers("it is another rank's, and the sampler has a state or draws random numbers")
        own = saved["now"][0]
        has_position = own is not None and self._own_state_has_position(begin)
        rest = None if has_position else self._run_again(saved, first_undelivered, begin, is_own)
        # With one batch drawn there is no probe. Its own state may still hold more, such as what the trainer told it.
        if has_position or (own is not None and not self._probe and (rest is None or own != self._state.own_state())):
            rest = self._from_own_state(saved, begin)
        if rest is None:
            raise SamplerDiffers(
                "the sampler gives other batches when it is run again. Seed it, and set it up as it was; or give it "
                "state_dict() and load_state_dict() that cover its position"
            )
        if is_own:
            self._state.put_rng_states(saved["generators"])
        self._watch_rngs()
        return self._drawn - len(self._latest), itertools.chain(list(self._latest), self._batches_of(rest))

    def _counts(self) -> dict[str, Any]:
        return {
            "drawn": self._drawn,
            "is_exhausted": self._is_exhausted,
            "checked": self._checked,
            "checksum": self._checksum,
            "draws": self._draws,
        }

    def _take_counts(self, saved: dict[str, Any]) -> None:
        self._drawn, self._is_exhausted = saved["drawn"], saved["is_exhausted"]
        self._checksum, self._checked = saved["checksum"], saved["checked"]
        self._draws = tuple(map(tuple, saved["draws"]))
        self._draws_bytes = sum(len(states) for _, states in self._draws)

    def _batches_of(self, iterator: Iterator[Drawn]) -> Iterator[Drawn]:
        if self._state.is_stateful:  # Closing a generator may change the state, which can be asked for after a `break`.
            self._iterator = iterator
        return map(self._draw, itertools.repeat(iterator))  # Unlike a generator, it goes on after an exception.

    def _draw(self, iterator: Iterator[Drawn]) -> Drawn:
        number, rngs = self._drawn, self._rngs
        own = self._state.own_state() if number == 1 else None
        if rngs:
            rngs.before_step()
        try:
            batch = next(iterator)
        except StopIteration:
            if not self._is_exhausted:
                self._note_draws(number + 1)
            self._is_exhausted = True
            raise
        if rngs:
            self._note_draws(number + 1)
            if self._state.is_torchs and number == 0:  # They take a seed from the global generators, and nothing more.
                self._rngs = rngs if rngs.forget(global_generators()) else None
        if own is not None:
            self._probe = own, _checksum(batch)
        checksum = _checksum(batch, self._checksum) if self._checked is None else self._checksum
        self._latest.append(batch)
        self._drawn, self._checksum = number + 1, checksum
        return batch

    def _watch_rngs(self) -> None:
        rngs = self._all_rngs()
        if rngs and self._checked is None:
            self._rngs = SharedRngs(rngs)
            self._rngs.take_all_as_set_by_caller()

    def _all_rngs(self) -> dict[str, Any]:
        return self._state.find_rngs() | (named_rngs(global_generators()) if self._shares_globals else {})

    def _note_draws(self, step: int) -> None:
        if self._rngs and (states := self._rngs.after_step()):
            self._state.drawn_from.update(states)
            text = plain.encode(states)
            self._draws_bytes += len(text)
            if self._draws_bytes > _MAX_RNG_BYTES:
                self._checked, self._rngs = self._drawn, None
            else:
                self._draws += ((step, text),)

    def _is_last_short(self) -> bool:
        """A BatchSampler's last batch is short only if it has run its sampler to the end."""
        size = getattr(self._state.sampler, "batch_size", None)
        return bool(self._latest) and isinstance(size, int) and self._state.is_inner and len(self._latest[-1][0]) < size

    def _needed(self, first_undelivered: int) -> list[Drawn]:
        latest = list(self._latest)
        place, earlier = max(0, first_undelivered - (self._drawn - len(latest))), 0
        while place and earlier < CANDIDATES:
            place -= 1
            earlier += len(latest[place][0])
        return latest[place:]

    def _own_state_has_position(self, begin: Begin) -> bool:
        """Whether its own state alone leads to the next batch. One may hold only the epoch, or lag by a sample.

        It is tried twice, since a generator that the state leaves out may stand at the right place by chance.
        """
        if self._probe is None or self._start is None:
            return False
        self._state.restore(self._start)
        with preserving_global_states(), contextlib.suppress(Exception):  # It may lack what only a whole pass sets.
            for attempt in range(2):
                seed_globals(self._probe[1] + attempt)
                self._state.load_own_state(self._probe[0])
                if _checksum(next(begin())) != self._probe[1]:
                    return False
            return True
        return False

    def _from_own_state(self, saved: dict[str, Any], begin: Begin) -> Iterator[Drawn]:
        assert self._start
        state, (own, attributes) = self._state, saved["now"]
        self._latest = collections.deque(plain.decode(saved["batches"]))
        self.has_loaded_own_state = True
        state.restore(self._start)
        if attributes is not None:  # It has come to its end, so its state may already be that of the next pass.
            state.restore((own, attributes))
        else:
            with preserving_global_states():  # What it draws as it starts, it has drawn in the first process.
                length = length_of(state.sampler)
                state.load_own_state(own)
                batch = next(iterator := begin(), None)
            if batch is not None and self._drawn != length:
                return self._with_length_check(itertools.chain([batch], iterator), length)
            if batch is not None:  # That is the first of the next pass.
                state.restore(self._start)
                state.load_own_state(own)
        self._is_exhausted = True
        return iter(())

    def _with_length_check(self, batches: Iterator[Drawn], length: int | None) -> Iterator[Drawn]:
        for batch in batches:
            if self._drawn == length:
                warnings.warn(
                    f"isolate: the resumed sampler gives more than its {length} batches. Its state_dict() may lack "
                    "the number of samples that it has given.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            yield batch

    def _run_again(
        self, saved: dict[str, Any], first_undelivered: int, begin: Begin, is_own: bool
    ) -> Iterator[Drawn] | None:
        """None if it gives other batches than before."""
        assert self._start
        if is_own:
            self._state.restore(self._start)
        else:
            self._state.put_attributes(numbers_in(self._start))
            self._draws = ()
        iterator = self._draw_again(first_undelivered, begin, is_own)
        if iterator and self._checked is not None:
            self._latest = collections.deque(plain.decode(saved["batches"]))
            warnings.warn(f"isolate: {NOT_REPEATABLE}", RuntimeWarning, stacklevel=2)
        return iterator

    def _draw_again(self, first_undelivered: int, begin: Begin, is_own: bool) -> Iterator[Drawn] | None:
        """Another rank's batches cannot be compared."""
        rngs, draws = self._all_rngs(), dict(self._draws)
        checksum, checked = 0, self._drawn if self._checked is None else self._checked
        latest: collections.deque[Drawn] = collections.deque(maxlen=self._drawn - first_undelivered + CANDIDATES)

        def rewind_to(step: int) -> None:
            if step in draws:
                put_states(rngs, draws[step])

        with preserving_global_states() if self._shares_globals else contextlib.nullcontext():
            rewind_to(0)
            iterator = begin()
            for number in range(self._drawn):
                rewind_to(number + 1)
                if (batch := next(iterator, None)) is None:
                    return None
                checksum = _checksum(batch, checksum) if number < checked else checksum
                latest.append(batch)
            rewind_to(self._drawn + 1 if self._is_exhausted else -1)
            if (is_own and checksum != self._checksum) or (self._is_exhausted and next(iterator, None) is not None):
                return None
        self._checksum, self._latest = checksum, collections.deque(latest)
        return iterator


NOT_REPEATABLE = (
    "the sampler and the trainer take turns drawing from one random generator, too often for a loader's state to "
    "record. If the sampler remembers what it has drawn, a resumed pass may repeat or miss samples. Give the sampler a "
    "generator of its own."
)


def _checksum(batch: Drawn, before: int = 0) -> int:
    try:
        data = array.array("q", batch[0]).tobytes()
    except (TypeError, OverflowError):
        data = ascii([index_key(index) for index in batch[0]]).encode()
    return zlib.crc32(b";" + data, before)
