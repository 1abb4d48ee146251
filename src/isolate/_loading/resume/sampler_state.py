"""What a sampler keeps from one pass to the next: its own state_dict(), its attributes and its random generators."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch.utils import data

from isolate._loading.resume import plain
from isolate._loading.samplers import NamedSampler
from isolate._state.rng_adapters import adapter_for, state_of

if sys.platform == "linux":  # Finding generators takes the C helper.
    from isolate._state.snapshot import named_rngs

if TYPE_CHECKING:
    from isolate._state.rngs import Rng

#: An attribute of more bytes is no longer compared once a whole pass has left it as it was.
_LARGE = 4096
_MAX_SAMPLERS = 64
_OUTLINE_DEPTH, _OUTLINE_WIDTH = 3, 16
_ABSENT: Any = object()

#: The sampler's own state_dict(), and those of its attributes that differ from when the loader was built. Both are
#: encoded. The first is None if it has none.
Capture = tuple[str | None, str]


class SamplerState:
    """`sampler` is the loader's batch sampler, if it has one, and `generator` is the loader's."""

    def __init__(self, sampler: Any, dataset: Any, generator: Any = None) -> None:
        self.sampler = sampler
        self._dataset, self._generator = dataset, generator
        inner: Any = sampler.sampler if type(sampler) is data.BatchSampler else sampler
        self.is_stateful = all(callable(getattr(inner, name, None)) for name in ("state_dict", "load_state_dict"))
        self._stateful = inner
        #: Whether the state is that of a sampler inside a BatchSampler.
        self.is_inner = inner is not sampler
        #: Whether all of it is torch's own code, which keeps nothing but its generator.
        self.is_torchs = all(_is_torchs(part) for _, part in self._samplers())
        #: The names of the generators that the sampler or the loader has drawn from.
        self.drawn_from: set[str] = {"loader"}
        self._rngs: dict[str, Rng] = {}
        self._passes = 0
        #: By its path, each attribute as it was at first; and the values that are compared only once replaced.
        self._at_first: dict[str, str | None] = {}
        self._constant: dict[str, Any] = {}
        self._has_changed: set[str] = set()
        for path, owner, name, value in self._attributes():
            is_constant = _is_torchs(owner) and name != "sampler" and hasattr(value, "__len__")
            self._at_first[path] = None if is_constant or _is_rng(value) else plain.encode_if_plain(value)
            if self._at_first[path] is None:
                self._constant[path] = value
        self.may_hide_state = not (self.is_torchs or self.is_stateful or isinstance(inner, NamedSampler))
        #: What can be seen of the attributes that cannot be copied, and whether they may have changed.
        self._outlines = self._outline_others()
        self.hidden = False
        self._held_rngs = {path for path, value in self._constant.items() if _is_rng(value)}

    def capture(self, begins_pass: bool = False) -> Capture:
        changed = {}
        for path, owner, name, value in self._attributes():
            if self._constant.get(path, _ABSENT) is value or path in self._held_rngs:
                continue
            text = plain.encode_if_plain(value)
            # The first pass of a resumed job may already have had its set_epoch().
            if text is not None and (text != self._at_first.get(path) or _is_epoch(owner, name)):
                changed[path] = text
                self._has_changed.add(path)
            elif text is None or (self._passes and len(text) > _LARGE and path not in self._has_changed):
                self._constant[path] = value
        self._passes += begins_pass
        if self.may_hide_state and not self.hidden:
            self.hidden = self._outline_others() != self._outlines
        return self.own_state(), plain.encode(changed)

    def restore(self, capture: Capture) -> None:
        """The attributes come last. A sampler's load_state_dict() may note a position for its next pass to skip to."""
        self.load_own_state(capture[0])
        at_first = {path: text for path, text in self._at_first.items() if text and path not in self._constant}
        self.put_attributes(at_first | plain.decode(capture[1]))

    def put_attributes(self, texts: dict[str, str]) -> None:
        for prefix, owner in list(self._samplers()):
            for path, text in texts.items():
                parent, _, name = path.rpartition(".")
                if parent == prefix and plain.encode_if_plain(vars(owner).get(name, _ABSENT)) != text:
                    self._constant.pop(path, None)
                    _put(owner, name, plain.decode(text))

    def epochs(self) -> list[Any]:
        """What set_epoch() has set."""
        return [value for _, owner, name, value in self._attributes() if _is_epoch(owner, name)]

    def own_state(self) -> str | None:
        try:
            return plain.encode(self._stateful.state_dict()) if self.is_stateful else None
        except Exception:  # The program may never call it, so it must not fail a pass.
            return None

    def load_own_state(self, text: str | None) -> None:
        if text is not None and self.is_stateful:
            self._stateful.load_state_dict(plain.decode(text))

    def find_rngs(self) -> dict[str, Rng]:
        """Those that the sampler may draw from, apart from the global ones."""
        if sys.platform == "linux":
            known = {"loader": self._generator}
            if self.is_torchs:  # A walk would go through the dataset too.
                known |= {path: getattr(part, "generator", None) for path, part in self._samplers()}
            self._rngs = named_rngs(known, None if self.is_torchs else self.sampler)
        return self._rngs

    def rng_states(self) -> str:
        rngs = self._rngs
        return plain.encode({name: state_of(rngs[name].subject) for name in self.drawn_from if name in rngs})

    def put_rng_states(self, text: str) -> None:
        self.drawn_from.update(put_states(self.find_rngs(), text))

    def _outline_others(self) -> dict[str, Any]:
        if not self.may_hide_state:
            return {}
        known = {id(self._dataset), *(id(part) for _, part in self._samplers())}
        return {
            path: _outline(value, known, _OUTLINE_DEPTH)
            for path, _, _, value in self._attributes()
            if path not in self._has_changed and self._at_first.get(path) is None
        }

    def _samplers(self) -> Iterator[tuple[str, Any]]:
        """The sampler and those inside it, each with its path."""
        found = [("sampler", self.sampler)] if _is_sampler(self.sampler) else []
        for path, owner in found:
            yield path, owner
            for name, value in list(vars(owner).items()):
                is_group = type(value) in (list, tuple) and len(value) <= _MAX_SAMPLERS
                for place, part in enumerate(value) if is_group else [("", value)]:
                    is_new = part is not self._dataset and not any(part is other for _, other in found)
                    is_its_data = name in ("data_source", "dataset") and _is_torchs(owner)
                    if is_new and not is_its_data and len(found) < _MAX_SAMPLERS and _is_sampler(part):
                        found.append((f"{path}.{name}{place}", part))

    def _attributes(self) -> Iterator[tuple[str, Any, str, Any]]:
        for path, owner in self._samplers():
            for name, value in list(vars(owner).items()):
                if value is not self._dataset:
                    yield f"{path}.{name}", owner, name, value


def numbers_in(capture: Capture, only_epochs: bool = False) -> dict[str, str]:
    """Of its attributes, those that are the same on every rank if any are."""
    texts = small_attributes(capture)
    wanted = {path: text for path, text in texts.items() if path.endswith(".epoch") or not only_epochs}
    return {path: text for path, text in wanted.items() if isinstance(plain.decode(text), int | float)}


def small_attributes(capture: Capture) -> dict[str, str]:
    return {path: text for path, text in plain.decode(capture[1]).items() if len(text) < _LARGE}


def _outline(value: Any, known: set[int], depth: int) -> Any:
    """Differs once the value is replaced, or something near its top has changed. An iterator is never the same."""
    if isinstance(value, int | float | str | None):
        return repr(value)
    if hasattr(type(value), "__next__"):
        return object()
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else None
    if parts is None and not (callable(value) or hasattr(type(value), "__array__") or isinstance(value, ModuleType)):
        parts = getattr(value, "__dict__", {}).values()
    if not (depth and parts) or id(value) in known:
        return id(value)
    return id(value), len(parts), [_outline(part, known, depth - 1) for part in itertools.islice(parts, _OUTLINE_WIDTH)]


def put_states(rngs: dict[str, Rng], text: str) -> Iterable[str]:
    """Returns the names in the encoded states."""
    states = plain.decode_rng_states(text)
    for name in states.keys() & rngs.keys():
        rngs[name].apply(states[name])
    return states


def _is_sampler(thing: Any) -> bool:
    """What can be indexed holds data, unless it says otherwise."""
    kind = type(thing)
    is_like_one = hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__")
    return hasattr(thing, "__dict__") and (is_like_one or issubclass(kind, data.Sampler))


def _is_torchs(sampler: Any) -> bool:
    return type(sampler).__module__.startswith("torch.utils.data.")


def _is_rng(value: Any) -> bool:
    return (
        adapter_for(getattr(value, "bit_generator", value) if "numpy" in type(value).__module__ else value) is not None
    )


def _is_epoch(owner: Any, name: str) -> bool:
    return name == "epoch" and hasattr(owner, "set_epoch")


def _put(owner: Any, name: str, value: Any) -> None:
    now = vars(owner).get(name)
    if type(now) is type(value) is list:  # The program may hold the list too.
        now[:] = value
    elif _is_epoch(owner, name) and isinstance(value, int) and value != now:  # It may pass the epoch on.
        owner.set_epoch(value)
    else:
        vars(owner)[name] = value
