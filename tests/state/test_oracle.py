"""Whatever a dataset's habits and whatever befalls it, it gives the plain dataset's samples or warns of the attribute.

The long form runs until its time is up, and prints its counts and each kind of fault that it finds:

    ORACLE_SECONDS=3600 ORACLE_SEED=1 pytest -n0 -s tests/state/test_oracle.py -k long

A fault is printed with its scenario. To run that again, add it to FIXED.
"""

import collections
import dataclasses
import itertools
import os
import time

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

pytest.importorskip("torch")
pytest.importorskip("pandas")

from habits import HABITS, ORDERS, RECORDS
from oracle import COPIED_GENERATOR, check, compare, reduce
from scenarios import LAYERS, SKIPPED, Scenario, play

indices = st.integers(0, RECORDS - 1)
#: Hypothesis mixes in larger constants from whatever modules are loaded, so a seed would not fix the scenarios.
numbers = st.integers(0, 99)
seldom = st.sampled_from([False, False, False, True])
#: The first index and the count of the calls that follow a step. With none, two disturbances meet.
calls = st.tuples(indices, st.sampled_from([RECORDS, 0, 1, 2, 5]))
crashes = st.tuples(indices, st.sampled_from(["after", "before"]), st.sampled_from(["SIGSEGV", "SIGSEGV", "SIGKILL"]))


@st.composite
def setups(draw):
    """Scenarios that have no steps yet."""
    only_typical = draw(seldom)
    workers = draw(st.sampled_from([1, 2, 0]))
    # Hypothesis favours early entries, and the typical habits have scenarios of their own.
    habits = [name for name, habit in reversed(HABITS.items()) if habit.is_typical or not only_typical]
    if workers and not only_typical:
        habits.remove("InheritedDescriptor")
    count, bad = draw(st.sampled_from([6, 1, 2, 3, 10])), draw(st.sampled_from([0, 0, 1, 1, 2]))
    return Scenario(
        habits=tuple(draw(st.lists(st.sampled_from(habits), min_size=count, max_size=count, unique=True))),
        steps=(),
        order=draw(st.sampled_from([name for name, order in ORDERS.items() if order.is_typical or not only_typical])),
        decorated=draw(st.sampled_from(["object", "class", "method", None])),
        bad_records=tuple(draw(st.lists(indices, min_size=bad, max_size=bad, unique=True))),
        max_calls=draw(st.sampled_from([None, None, 5, 17])),
        workers=workers,
        persistent=draw(st.booleans()),
        batch_size=draw(st.sampled_from([3, 1, 5, RECORDS])),
        shuffle=draw(st.booleans()),
        seeds_workers=draw(st.booleans()),
        drops=draw(st.booleans()),
        layers=draw(st.sampled_from(list(LAYERS))),
    )


class Training(RuleBasedStateMachine):
    """The rules write a scenario, which is played whole: once plain and once under isolate, each in a new process.

    Two datasets that took each step together in one process would share the global generators.
    """

    def __init__(self, drawn):
        super().__init__()
        self.drawn, self.setup, self.steps = drawn, None, []

    @initialize(setup=setups())
    def build(self, setup):
        self.setup = setup
        self.changes = [(name, method) for name in setup.habits for method in HABITS[name].changes]
        self.reshuffles = [(setup.order, method) for method in ORDERS[setup.order].changes]

    def add(self, step, then):
        self.steps += [step, ("call", *then)] if then[1] else [step]

    @rule(first=indices, count=st.integers(1, RECORDS), trainer_draws=st.booleans())
    def call(self, first, count, trainer_draws):
        self.steps.append(("call", first, count))
        if trainer_draws:
            self.steps.append(("draw",))

    @precondition(lambda self: self.setup.decorated)
    @rule(crash=crashes, before=st.integers(0, 3), after=st.integers(0, 5))
    def crash_in_a_call(self, crash, before, after):
        self.steps.append(("call", (crash[0] - before) % RECORDS, before + 1 + after, crash))

    @precondition(lambda self: self.changes)
    @rule(data=st.data(), then=calls)
    def change(self, data, then):
        self.add(("change", *self.draw_change(data, self.changes)), then)

    @precondition(lambda self: self.changes)
    @rule(data=st.data(), count=st.integers(2, 5))
    def change_between_calls(self, data, count):
        """One change at a time, since isolate may look closer once it has seen another."""
        self.steps.append(("call", 0, 1))
        for _ in range(count):
            self.add(("change", *self.draw_change(data, self.changes)), (1, RECORDS))

    @rule(data=st.data(), then=calls)
    def reshuffle(self, data, then):
        self.add(("change", *self.draw_change(data, self.reshuffles)), then)

    @rule(then=calls)
    def kill(self, then):
        self.add(("kill",), then)

    @rule(how=st.sampled_from(["pickle", "deepcopy"]), then=calls)
    def copy(self, how, then):
        self.add(("copy", how), then)

    @rule(data=st.data(), looks=st.booleans(), crash=crashes | st.none(), changes_midway=seldom)
    def epoch(self, data, looks, crash, changes_midway):
        library = data.draw(st.sampled_from(["torch", "isolate"])) if self.setup.decorated else "isolate"
        if looks:
            self.steps.append(("call", 0, 1))
        change = self.draw_change(data, self.changes + self.reshuffles) if changes_midway else None
        self.steps.append(("epoch", library, crash, change))

    def draw_change(self, data, changes):
        return *data.draw(st.sampled_from(changes)), data.draw(numbers)

    def teardown(self):
        if self.setup:
            last = ("call", 0, RECORDS) if self.setup.decorated else ("epoch", "isolate")
            self.drawn.append(dataclasses.replace(self.setup, steps=(*self.steps, last, ("draw",))))


def drawn_scenarios(first_seed):
    """Without end. Hypothesis follows an example with several that are much like it, and those are left out."""
    # Hypothesis would shrink for minutes, at two processes a try. `reduce` has a bound.
    options = settings(
        max_examples=50,
        stateful_step_count=10,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    for number in itertools.count():
        drawn = []
        machine = seed(f"{first_seed} {number}")(lambda drawn=drawn: Training(drawn))
        run_state_machine_as_test(machine, settings=options)
        by_habits = {}
        for scenario in drawn[1:]:  # The first is the simplest one, whatever the seed.
            by_habits.setdefault(scenario.habits, scenario)
        yield from by_habits.values()


def report(scenario, kind, text, tries):
    smaller = reduce(scenario, kind, tries)
    return f"{kind}: {check(smaller).faults.get(kind, text)}\n    {smaller}"


def test_drawn_scenarios():
    counts = collections.Counter()
    for scenario in itertools.islice(drawn_scenarios(0), 20):
        verdict = check(scenario)
        for kind, text in verdict.faults.items():
            pytest.fail(report(scenario, kind, text, tries=20), pytrace=False)
        counts += verdict.counts
    assert counts["fields compared"] > 1000
    assert all(counts[name] for name in ("crashes", "kills", "bad records skipped", "typical examples")), counts


@pytest.mark.skipif("ORACLE_SECONDS" not in os.environ, reason="set ORACLE_SECONDS to run it")
@pytest.mark.timeout(0)  # Each scenario has a time limit of its own.
def test_drawn_scenarios_for_a_long_time():
    end = time.monotonic() + float(os.environ["ORACLE_SECONDS"])
    first_seed = os.environ.get("ORACLE_SEED", "1")
    counts, reports = collections.Counter(), {}
    for scenario in itertools.takewhile(lambda _: time.monotonic() < end, drawn_scenarios(first_seed)):
        verdict = check(scenario)
        counts.update(verdict.counts)
        for kind, text in verdict.faults.items():
            counts[f"faults: {kind}"] += 1
            if kind not in reports:
                reports[kind] = report(scenario, kind, text, tries=20 if time.monotonic() < end else 0)
                print(f"\n{reports[kind]}", flush=True)
    print(f"\nseed {first_seed}", *(f"{count:>10,} {name}" for name, count in sorted(counts.items())), sep="\n")
    assert counts["fields compared"]
    assert not reports, "\n".join(reports.values())


def with_every_change(habits, **setup):
    """The drawn scenarios are too few to reach each habit and each change."""
    steps = [("call", 0, 5), ("kill",), ("call", 5, 4, (6, "after", "SIGSEGV"))]
    steps += [("epoch", "torch"), ("epoch", "isolate", (7, "after", "SIGSEGV"))]
    for name in ("ListOrder", *habits):
        for method in {**ORDERS, **HABITS}[name].changes:
            steps += [("change", name, method, len(steps)), ("call", 0, RECORDS)]
    steps += [("copy", "pickle"), ("call", 0, RECORDS), ("draw",)]
    return Scenario(tuple(habits), tuple(steps), **setup)


FIXED = {
    "typical": with_every_change([name for name, habit in HABITS.items() if habit.is_typical], workers=2),
    # A normal draw would show isolate a change in the generator's own memory.
    "uniform draws": with_every_change(["GlobalUniformDraws"], workers=1),
    "all habits": with_every_change(HABITS),
    **{
        f"look-ahead through {layers}, with {workers} workers": Scenario(
            ("GlobalUniformDraws", "Counter", "DictCache", "Transforms"),
            (
                ("epoch", "torch", (5, "after", "SIGSEGV"), ("Transforms", "set_factor", 3)),
                ("draw",),
                ("epoch", "torch", (2, "before", "SIGKILL")),
                ("draw",),
            ),
            bad_records=(7,),
            workers=workers,
            batch_size=6,
            shuffle=True,
            layers=layers,
        )
        for layers in LAYERS
        for workers in (0, 2)
    },
    "the trainer after a loader": Scenario(("NestedHelper",), (("epoch", "isolate"), ("call", 11, 12)), decorated=None),
}


@pytest.mark.parametrize("name", FIXED)
def test_fixed_scenario(name):
    assert check(FIXED[name]).faults == {}


def test_the_plain_dataset_repeats_itself():
    """Otherwise a difference would not be isolate's fault."""
    scenario = with_every_change([name for name in HABITS if name != "InheritedDescriptor"], workers=2, shuffle=True)
    verdict = compare(scenario, play(scenario, is_protected=False), play(scenario, is_protected=False))
    assert verdict.faults == {}
    assert verdict.counts["fields compared"] > 10_000


def test_a_change_that_never_arrives_is_a_fault_unless_a_warning_may_excuse_it():
    changes = [("change", "LargeDict", "set_entry", 1), ("change", "Transforms", "set_factor", 5)]
    scenario = Scenario(("LargeDict", "Transforms", "Counter"), (*changes, ("call", 0, 3)))
    plain = play(scenario, is_protected=False)
    stale = play(dataclasses.replace(scenario, steps=(("kill",), ("kill",), ("call", 0, 3))), is_protected=False)

    def faults(*warnings):
        return set(compare(scenario, plain, dataclasses.replace(stale, warnings=warnings)).faults)

    assert faults() == {"LargeDict", "Transforms"}
    assert faults("isolate: Samples.served", "isolate: Samples.captions_2") == {"LargeDict", "Transforms"}
    assert faults("isolate: Samples.captions[272]", "isolate: Samples.transform") == {"Transforms"}


def test_a_lost_record_and_a_needless_warning_are_faults():
    scenario = Scenario(("DictCache",), (("call", 0, 3),))
    plain = play(scenario, is_protected=False)
    lost = dataclasses.replace(plain, samples=[[SKIPPED, *plain.samples[0][1:]]], warnings=["isolate: Samples.order"])
    assert set(compare(scenario, plain, lost).faults) == {"ListOrder", "needless warning"}


def test_a_warning_in_a_worker_is_collected():
    scenario = Scenario(("OwnGenerators",), (("epoch", "torch"),), workers=2)
    warnings = play(scenario, is_protected=True).warnings
    assert warnings
    assert all(COPIED_GENERATOR in text for text in warnings)
