"""Runs a sampler's earlier passes again, if it keeps something from pass to pass that a state cannot hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from isolate._loading.resume import plain
from isolate._loading.resume.sampler_pass import SamplerPass
from isolate._loading.resume.sampler_state import SamplerState
from isolate._loading.samplers import seed_globals
from isolate._loading.tasks import Drawn, drawn_from
from isolate._state.rng_adapters import preserving_global_states

_MAX_BYTES = 16 << 20


class Reading(NamedTuple):
    """How a pass has read the sampler. The first two are arguments of `drawn_from`."""

    sees_form: bool = False
    is_batched: bool = True
    #: Batcher's, for the global generators. Without one, the sampler shares those with the trainer.
    seed: int | None = None


class SamplerHistory:
    def __init__(self, state: SamplerState) -> None:
        self._state = state
        #: Encoded. A None ends them once they are too large.
        self._earlier: tuple[str | None, ...] = ()
        self._bytes = 0
        self._latest: tuple[SamplerPass, Reading] | None = None

    def add(self, latest: SamplerPass, reading: Reading) -> None:
        if self._state.may_hide_state:
            self._earlier = self._with_latest()
            self._bytes += len(self._earlier[-1] or "") if self._latest else 0
            self._latest = latest, reading

    def get_state(self, is_in_pass: bool) -> tuple[str | None, ...]:
        return () if not self._state.hidden else self._earlier if is_in_pass else self._with_latest()

    def run_again(self, passes: Any) -> bool:
        """Returns whether each pass has given the batches that it gave before."""
        self._earlier, self._latest, self._bytes = tuple(passes), None, sum(len(text or "") for text in passes)
        self._state.hidden |= bool(passes)
        return None not in passes and all(self._repeats(*plain.decode(text)) for text in passes)

    def _with_latest(self) -> tuple[str | None, ...]:
        if self._latest is None or self._earlier[-1:] == (None,):
            return self._earlier
        latest, reading = self._latest
        return *self._earlier, plain.encode((latest.summary(), tuple(reading))) if self._bytes < _MAX_BYTES else None

    def _repeats(self, summary: dict[str, Any], reading: tuple[Any, ...]) -> bool:
        sees_form, is_batched, seed = reading

        def begin() -> Iterator[Drawn]:
            if seed is not None:
                seed_globals(seed)
            return drawn_from(self._state.sampler, sees_form, is_batched)

        with preserving_global_states():
            return SamplerPass(self._state, shares_globals=seed is None).repeats(summary, begin)
