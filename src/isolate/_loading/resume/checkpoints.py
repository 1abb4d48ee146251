"""What the two loaders share in saving and loading a state."""

from __future__ import annotations

import logging
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from isolate import _torch_internals
from isolate._loading.resume import lightning, sampler_pass, stored
from isolate._loading.resume.identity import identity_of
from isolate._loading.resume.progress import Position, Progress
from isolate._loading.resume.sampler_history import Reading, SamplerHistory
from isolate._loading.resume.sampler_pass import Begin, SamplerDiffers, SamplerPass
from isolate._loading.resume.sampler_state import SamplerState, numbers_in
from isolate._loading.stats import Stats
from isolate._loading.tasks import Drawn
from isolate._options import Options

if sys.platform == "linux":
    from isolate._loading.known_bad import KnownBad

if TYPE_CHECKING:
    from typing_extensions import Self

#: The loader's attributes for its Checkpoints, and in a pickle for a state that it has loaded and not yet used.
KEPT, _WAITING = "_isolate_checkpoints", "_isolate_loaded_state"

_HIDES_STATE = (
    "the sampler keeps more than plain data from one pass to the next, has no state_dict(), and could not be brought "
    "through its earlier passes again. Its next epochs may differ from those of an unbroken run."
)


class Resume(NamedTuple):
    """A state that waits for the next pass."""

    state: dict[str, Any]
    #: False if it is another rank's.
    is_own: bool
    #: Lightning loads a state whether or not the program wants one, so one that proves useless must not end the job.
    may_start_over: bool
    #: The workers' states, decoded.
    workers: tuple[Any, ...] = ()


class Checkpoints:
    """It lies in its loader, and holds neither that nor its iterator, whose workers must stop when it is freed."""

    kind: str

    def __init__(self, loader: Any, options: Options) -> None:
        self.stats = Stats()
        self.resume: Resume | None = None
        self._progress: Progress | None = None
        self._identity = identity_of(loader.dataset)
        self._sampler: SamplerState | None = None
        self._known_bad = KnownBad(loader.dataset, options) if sys.platform == "linux" else None
        self._defers_next_pass = False
        self._has_said: set[str] = set()
        self._note_sampler(loader)

    @classmethod
    def of(cls, loader: Any) -> Self:
        kept = vars(loader)
        if KEPT not in kept:
            kept[KEPT] = cls(loader)  # type: ignore[call-arg]
            if state := kept.pop(_WAITING, None):
                kept[KEPT].load_state_dict(loader, state)
        return kept[KEPT]  # type: ignore[no-any-return]

    @property
    def resumes_pass(self) -> bool:
        return bool(self.resume and self.resume.state["is_in_pass"])

    def counts(self) -> dict[str, float]:
        return self.stats.as_dict(self._known_bad.count() if self._known_bad else 0)

    def iterator_of(self, loader: Any, begin: Callable[[], Any]) -> Any:
        if not (self._progress or self.resume) and (state := lightning.state_left_unloaded(loader)):
            self.load_state_dict(loader, state)
        if self._defers_next_pass:
            self._defers_next_pass = False
            return lightning.DeferredPass(loader)
        self._note_sampler(loader)
        self._before_pass(loader)
        return self.stats.waiting_for(begin)

    def state_dict(self, loader: Any) -> dict[str, Any]:
        saving = lightning.saving(loader)
        state = dict(self.resume.state) if self.resume and self.resumes_pass else self._state(loader, saving)
        if saving.key and _torch_internals.world()[0] > 1:
            state["other_ranks"] = lightning.states_of_other_ranks(state, saving.key)
        return state

    def load_state_dict(self, loader: Any, given: Any) -> None:
        self.resume, self._defers_next_pass = None, False
        if isinstance(given, Mapping) and not given:  # as torchdata's loader takes it
            return
        stored.check_format(given)
        if given.get("is_untracked"):
            return stored.warn_not_applied(stored.UNTRACKED)
        is_lightning, head = lightning.is_loading(), self._head(loader)
        state = next((one for one in given.get("other_ranks", ()) if one.get("rank") == head["rank"]), given)
        try:
            stored.check_fits(state, head)
            resume = Resume({**state, "other_ranks": ()}, state["rank"] == head["rank"], is_lightning)
            self._load(loader, resume)
        except (KeyError, EOFError) as error:
            raise ValueError(f"the loader's state is damaged ({type(error).__name__}: {error})") from error
        except stored.StateDoesNotFit as refusal:
            if not is_lightning:
                raise
            stored.warn_not_applied(refusal)
        except (pickle.UnpicklingError, SamplerDiffers, NotResumable) as error:
            self._refuse(error, is_lightning)
        self._defers_next_pass = is_lightning and not self.resumes_pass

    def _state(self, loader: Any, saving: lightning.Saving) -> dict[str, Any]:
        self._note_sampler(loader)
        progress = self._progress
        goes_on = progress is not None and (saving.held > 0 or saving.outlasts_loaders or not progress.has_ended)
        is_in_pass = goes_on and not saving.has_left_pass
        position = progress.position(saving.held) if progress and is_in_pass else Position()
        if is_in_pass and progress and progress.sampler:
            sampler = progress.sampler.get_state(position.first_undone)
            if not progress.sampler.is_repeatable:
                self._say_once(sampler_pass.NOT_REPEATABLE)
        else:
            sampler = sampler_pass.between_passes(self._sampler) if self._sampler else dict(sampler_pass.NO_PASS)
        sampler["earlier"] = self._history.get_state(is_in_pass) if self._sampler else ()
        return {
            **self._head(loader),
            "is_in_pass": is_in_pass,
            "batches": position.batches,
            "first_undone": position.first_undone,
            "done_early": position.done_early,
            "turn": position.turn,
            "sampler": sampler,
            "bad_samples": self._known_bad.dump() if self._known_bad else "",
            "other_ranks": (),
            **self._own_entries(loader, position if is_in_pass else None),
        }

    def _load(self, loader: Any, resume: Resume) -> None:
        state = resume.state
        self._note_sampler(loader)
        waiting = self._take(loader, resume)
        if self._sampler and not state["is_in_pass"]:  # Now, so that a later set_epoch() counts.
            if state["sampler"]["earlier"] and not (
                resume.is_own and self._history.run_again(state["sampler"]["earlier"])
            ):
                warnings.warn(f"isolate: {_HIDES_STATE}", RuntimeWarning, stacklevel=4)
            sampler_pass.restore_between_passes(self._sampler, state["sampler"], resume.is_own)
        elif self._sampler:  # So that a later set_epoch() shows.
            self._sampler.put_attributes(numbers_in(state["sampler"]["start"], only_epochs=True))
        if self._known_bad:
            self._known_bad.load(state["bad_samples"])
        if not resume.is_own and (state["is_in_pass"] or waiting):
            warnings.warn(
                f"isolate: rank {self._head(loader)['rank']} has loaded the loader's state of rank {state['rank']}. It "
                "goes on at the same batch, but its random draws may not be those of an unbroken run. For that, save "
                "and load a state on each rank.",
                RuntimeWarning,
                stacklevel=4,
            )
        self.resume = waiting

    def _begin(self, begin: Begin, workers: tuple[Any, ...], reading: Reading) -> tuple[Progress, int, Iterator[Drawn]]:
        """Also returns the sampler's batches, and the number of the first of them."""
        shares_globals = reading.seed is None
        if (resume := self.resume) and self.resumes_pass:
            state = resume.state
            position = Position(state["batches"], turn=state["turn"], workers=resume.workers or workers)
            try:
                if self._sampler is None:
                    return self._begun(position, None, reading), 0, begin()
                position = position._replace(first_undone=state["first_undone"], done_early=tuple(state["done_early"]))
                if resume.is_own:  # If that fails, the check of this pass shows whether it matters.
                    self._history.run_again(state["sampler"]["earlier"])
                sampler = SamplerPass(self._sampler, shares_globals)
                first, batches = sampler.resume(state["sampler"], position.first_undone, begin, resume.is_own)
                return self._begun(position, sampler, reading), first, batches
            except (pickle.UnpicklingError, SamplerDiffers) as error:
                self._refuse(error, resume.may_start_over)
        new = SamplerPass(self._sampler, shares_globals) if self._sampler else None
        batches = new.begin(begin) if new else begin()
        return self._begun(Position(workers=workers), new, reading), 0, batches

    def _begun(self, position: Position, sampler: SamplerPass | None, reading: Reading) -> Progress:
        if sampler:
            self._history.add(sampler, reading)
        explains_if_empty = bool(position.batches and self.resume and not self.resume.may_start_over)
        self.resume, self._progress = None, Progress(position, sampler, self.stats, explains_if_empty)
        return self._progress

    def _refuse(self, reason: Exception, may_start_over: bool) -> None:
        if not may_start_over:
            way_out = "To start the pass from its beginning, leave the state out."
            raise ValueError(f"the loader cannot go on from its state: {reason}. {way_out}") from None
        stored.warn_not_applied(reason)

    def _say_once(self, message: str) -> None:
        """In the log, since a program may have made warnings errors, and Lightning takes states unasked."""
        if message not in self._has_said:
            self._has_said.add(message)
            logging.getLogger("isolate").warning("isolate: %s", message)

    def _head(self, loader: Any) -> dict[str, Any]:
        size, rank = _torch_internals.world()
        return {
            "format": stored.FORMAT,
            "version": stored.VERSION,
            "loader": self.kind,
            "dataset": dict(self._identity),
            "rank": rank,
            "world_size": size,
            **self._settings(loader),
        }

    def _note_sampler(self, loader: Any) -> None:
        sampler, generator = self._sampler_of(loader), getattr(loader, "generator", None)
        if sampler is not None and not (self._sampler and self._sampler.sampler is sampler):
            self._sampler = SamplerState(sampler, loader.dataset, generator)
            self._history = SamplerHistory(self._sampler)

    def _before_pass(self, loader: Any) -> None:
        """Runs at each `iter(loader)`."""

    def _sampler_of(self, loader: Any) -> Any:
        """None if its batches do not depend on one."""
        raise NotImplementedError

    def _settings(self, loader: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _own_entries(self, loader: Any, position: Position | None) -> dict[str, Any]:
        """`position` is None between passes."""
        raise NotImplementedError

    def _take(self, loader: Any, resume: Resume) -> Resume | None:
        """Applies its own entries. Returns what must wait for the next pass."""
        raise NotImplementedError


class NotResumable(ValueError):
    """Says why no job could go on from a state."""


def for_pickle(loader: Any) -> dict[str, Any]:
    """The loader's attributes. A copy has counts and a position of its own."""
    attributes = dict(vars(loader))
    if (checkpoints := attributes.pop(KEPT, None)) and checkpoints.resume:
        attributes[_WAITING] = checkpoints.resume.state
    return attributes
