"""The RetryPolicy, as tables. No process is started."""

import itertools

import pytest

from isolate._diagnosis.facts import Incident
from isolate._process.outcomes import Died, Raised, SharedDescriptor
from isolate._supervise.retry import MAX_BLAMELESS, Attempt, RetryPolicy, Step, death_to_report

RETRY, GO_FRESH, BACK_TO_FORK, SPLIT, GIVE_UP, RAISE, BORROW = Step


def died(cause, detail=None, began=True, thread_error=None, **facts):
    death = Died(Incident(cause=cause, detail=detail), began, thread_error and thread_error.outcome)
    return Attempt(death, is_fresh=False)._replace(**facts)


def raised(text="no such record", **facts):
    error = RuntimeError(text)
    error.__cause__ = Exception(f"Traceback\nRuntimeError: {text}")
    return Attempt(Raised(error), is_fresh=False)._replace(**facts)


def trial(attempt):
    return attempt._replace(is_fresh=True, is_trial=True)


def fork_error(**facts):
    return raised("Cannot re-initialize CUDA in forked subprocess", **facts)


crash, deadlock, timeout, kill = died("signal"), died("deadlock"), died("timeout"), died("killed")
oom = died("killed", "probably by the OOM killer")
idle_death = died("signal", began=False, was_alone=False)
does_not_pickle = raised("it does not pickle", is_fresh=True, stage="start")
lacks_numpy = died("exit", began=False, is_fresh=True, stage="start")
setup_crash = died("signal", stage="setup")
shares = Attempt(crash.outcome._replace(shared=SharedDescriptor(5, 77, "a pipe")), is_fresh=False)
FREE = {"can_borrow": True}


def steps(attempts, retries=1, is_automatic=True, **more):
    policy = RetryPolicy(retries, is_automatic, **more)
    return [policy.decide(attempts[:count]).step for count in range(1, len(attempts) + 1)]


# Each row: the attempts in order, the policy's settings, and the step that follows each attempt.
TABLE = {
    "a crash is confirmed in a fork, then fresh": ([crash, crash, trial(crash)], {}, [RETRY, GO_FRESH, GIVE_UP]),
    "more retries": ([crash] * 4 + [trial(crash)], {"retries": 3}, [RETRY] * 3 + [GO_FRESH, GIVE_UP]),
    "no retries": ([crash], {"retries": 0}, [GIVE_UP]),
    "start is given": ([crash, crash], {"is_automatic": False}, [RETRY, GIVE_UP]),
    "a known site skips the fresh step": ([crash, crash], {"is_known_site": True}, [RETRY, GIVE_UP]),
    "it is fresh already": ([crash._replace(is_fresh=True)] * 2, {}, [RETRY, GIVE_UP]),
    "a deadlock goes fresh at once": ([deadlock, trial(deadlock)], {}, [GO_FRESH, GIVE_UP]),
    "a deadlock with no retries": ([deadlock], {"retries": 0}, [GIVE_UP]),
    "a deadlock that must stay forked": ([deadlock, deadlock], {"is_automatic": False}, [RETRY, GIVE_UP]),
    "a timeout is tried once, fresh": ([timeout, trial(timeout)], {"retries": 5}, [GO_FRESH, GIVE_UP]),
    "a timeout at a known site": ([timeout], {"is_known_site": True}, [GIVE_UP]),
    "a timeout after a trial on suspicion": ([timeout._replace(was_tried=True)], {}, [GIVE_UP]),
    "a timeout with no retries": ([timeout], {"retries": 0}, [GIVE_UP]),
    "no fresh step for a timeout": ([timeout, trial(does_not_pickle)], {}, [GO_FRESH, GIVE_UP]),
    "a shared descriptor, with no fresh step": ([shares, trial(does_not_pickle)], FREE, [GO_FRESH, BORROW]),
    "or one that raises": ([shares, trial(raised())], FREE, [GO_FRESH, BORROW]),
    "and another has it": ([shares, trial(does_not_pickle)], {}, [GO_FRESH, RAISE]),
    "a loan comes first": ([shares], {**FREE, "prefers_loan": True}, [BORROW]),
    "unless another has it": ([shares], {"prefers_loan": True}, [GO_FRESH]),
    "it must stay forked": ([shares, raised()], {**FREE, "is_automatic": False}, [BORROW, RAISE]),
    "a shared descriptor with no retries": ([shares], {**FREE, "retries": 0}, [RAISE]),
    "it uses no retry": ([shares, trial(crash), trial(crash)], {}, [GO_FRESH, RETRY, GIVE_UP]),
    "it splits no batch": ([shares._replace(position=1)], {}, [GO_FRESH]),
    "memory, after other samples": ([died("memory", was_alone=False), died("memory")], {}, [RETRY, GIVE_UP]),
    "the OOM killer": ([oom._replace(was_alone=False), oom], {}, [RETRY, GIVE_UP]),
    "a kill uses no retry": ([kill, kill, crash, crash], {}, [RETRY, RETRY, RETRY, GO_FRESH]),
    "a kill in a call that may run once": ([kill], {"retries": 0}, [GIVE_UP]),
    "a death before the call began": ([idle_death, crash], {"retries": 0}, [RETRY, GIVE_UP]),
    "kills without end": ([kill] * MAX_BLAMELESS, {}, [RETRY] * (MAX_BLAMELESS - 1) + [GIVE_UP]),
    "a start-up that always dies": ([setup_crash, setup_crash], {}, [RETRY, GO_FRESH]),
    "a start-up that has passed before": ([crash, setup_crash, setup_crash], {}, [RETRY] * 3),
    "an exception": ([raised()], {}, [RAISE]),
    "an exception after a crash": ([crash, raised()], {}, [RETRY, RAISE]),
    "an exception in setup": ([raised(stage="setup")], {}, [RAISE]),
    "a fork error": ([fork_error(), trial(fork_error())], {}, [GO_FRESH, RAISE]),
    "a fork error with no retries": ([fork_error()], {"retries": 0}, [RAISE]),
    "a fork error in a loader": ([fork_error()], {"retries": 0, "always_repeats": True}, [GO_FRESH]),
    "a fork error that must stay forked": ([fork_error()], {"is_automatic": False}, [RAISE]),
    "fresh cures a deadlock, and it raises": ([deadlock, trial(raised())], {}, [GO_FRESH, RAISE]),
    "it raises where it had crashed": ([crash, crash, trial(raised())], {}, [RETRY, GO_FRESH, GIVE_UP]),
    "no fresh step for a crash": ([crash, crash, trial(does_not_pickle)], {}, [RETRY, GO_FRESH, GIVE_UP]),
    "no fresh step for a deadlock": ([deadlock, trial(lacks_numpy), deadlock], {}, [GO_FRESH, BACK_TO_FORK, GIVE_UP]),
    "no fresh step for a fork error": ([fork_error(), trial(does_not_pickle)], {}, [GO_FRESH, RAISE]),
    "only another dataset needed fresh": ([does_not_pickle, crash, crash], {}, [BACK_TO_FORK, RETRY, GIVE_UP]),
    "fresh was asked for": ([lacks_numpy], {"is_automatic": False}, [RAISE]),
    "a thread's exception explains a hang": ([died("deadlock", thread_error=raised())], {}, [RAISE]),
    "a thread's fork error": ([died("deadlock", thread_error=fork_error())], {}, [GO_FRESH]),
    "a batch is split": ([crash._replace(position=2)], {"retries": 0}, [SPLIT]),
    "a killed batch is not": ([kill._replace(position=2), timeout._replace(position=-1)], {}, [RETRY, SPLIT]),
    "an iterator that cannot restart": ([deadlock], {"can_restart": False}, [GIVE_UP]),
    "even if it was idle": ([idle_death], {"can_restart": False}, [GIVE_UP]),
    "or has a fork error": ([fork_error()], {"can_restart": False}, [RAISE]),
}


@pytest.mark.parametrize(("attempts", "settings", "expected"), TABLE.values(), ids=TABLE)
def test_the_step_after_each_attempt(attempts, settings, expected):
    assert steps(attempts, **settings) == expected


@pytest.mark.parametrize(
    ("attempts", "places"),
    [
        ([kill, crash, crash, trial(crash)], [1, 2, 3]),
        ([crash, crash, trial(does_not_pickle)], [0, 1]),
        ([crash, crash, trial(raised())], [0, 1]),
        ([crash, *[kill] * MAX_BLAMELESS], [0, MAX_BLAMELESS]),
    ],
)
def test_the_deaths_that_work_is_given_up_for(attempts, places):
    decision = RetryPolicy(1, True).decide(attempts)
    assert (decision.step, list(decision.deaths)) == (GIVE_UP, [attempts[place] for place in places])


def test_a_refusal_names_the_work_the_interpreter_and_the_cause():
    policy = RetryPolicy(1, True, name="Scans[3]", interpreter="envs/old/bin/python")
    error = policy.decide([first := fork_error(), trial(lacks_numpy)]).raised.error
    assert str(error).startswith("Scans[3] cannot run in a fork, and a fresh interpreter could not be tried: envs/old")
    assert error.__cause__ is first.error


@pytest.mark.parametrize(
    ("attempts", "reported"),
    [
        ([kill, crash], crash),
        ([kill], kill),
        ([died("memory")], None),
        ([lacks_numpy], None),
        ([fork_error()], None),
        ([shares], None),
    ],
)
def test_what_is_reported_of_work_that_passes_in_the_end(attempts, reported):
    assert death_to_report(attempts) is reported


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_every_repeating_pattern_of_failures_comes_to_an_end(retries):
    kinds = [crash, deadlock, kill, oom, idle_death, setup_crash, fork_error(), raised(stage="start"), lacks_numpy]
    kinds += [timeout, shares]
    for pattern in itertools.product(kinds, repeat=2):
        attempts, is_fresh, step = [], False, RETRY
        for attempt in itertools.islice(itertools.cycle(pattern), MAX_BLAMELESS + retries + 3):
            attempts.append(attempt._replace(is_fresh=is_fresh, is_trial=is_fresh))
            if (step := RetryPolicy(retries, True).decide(attempts).step) not in (RETRY, GO_FRESH, BACK_TO_FORK):
                break
            is_fresh = step is GO_FRESH or (is_fresh and step is RETRY)
        assert step in (GIVE_UP, RAISE), pattern
