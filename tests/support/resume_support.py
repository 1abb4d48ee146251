"""A training loop that saves after every batch, and samplers as people write them."""

import io
import itertools
import os
import random
import types

import numpy as np
import torch
from loader_support import draws, plain
from torch.utils import data


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def generators():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_generators(states):
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(loader, epochs, start=None, at_epoch=None, steps=None):
    """Returns each step's batch and the trainer's own draws, and the checkpoints, as (steps before it, its content).

    There is one before the first pass, one after each batch and one after each pass.
    """
    seen, checkpoints, first = [], [], 0

    def save(epoch):
        checkpoints.append((len(seen), (epoch, through_a_file(loader.state_dict()), generators())))

    if start:
        first, state, states = start
        loader.load_state_dict(state)
        set_generators(states)
    save(first)
    for epoch in range(first, epochs):
        if at_epoch:
            at_epoch(loader, epoch)
        for batch in loader:
            seen.append((epoch, plain(batch), draws()))
            save(epoch)
            if len(seen) == steps:
                return seen, checkpoints
        save(epoch + 1)
    return seen, checkpoints


def assert_resumes_anywhere(make, epochs=2, at_epoch=None, every=1, make_again=None, steps=None):
    """The new loader is built under other seeds, as if the job's generators had been restored only afterwards."""
    seed_all(1)
    seen, checkpoints = train(make(), epochs, at_epoch=at_epoch, steps=steps)
    assert len(seen) > 2
    for place, (done, checkpoint) in enumerate(checkpoints[: -1 if steps else None : every]):
        seed_all(100 + place)
        rest, later = train((make_again or make)(), epochs, checkpoint, at_epoch, steps and steps - done)
        assert rest == seen[done:], f"from checkpoint {place * every}"
        if place % 4 == 2 and len(later) > 3:  # A resumed job is stopped too.
            for more, again in later[0], later[2]:
                rest, _ = train((make_again or make)(), epochs, again, at_epoch, steps and steps - done - more)
                assert rest == seen[done + more :], f"a second time from checkpoint {place * every}"
    return seen


def tell_sampler(loader, epoch):
    loader.sampler.set_epoch(epoch)


class Plain(data.Sampler):
    length = 10

    def __len__(self):
        return self.length


class CountsEpochs(Plain):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(self.length))


class ShufflesInPlace(Plain):
    def __init__(self):
        self.order = list(range(self.length))

    def __iter__(self):
        random.shuffle(self.order)
        yield from self.order


class OwnGenerator(Plain):
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __iter__(self):
        left = list(range(self.length))
        while left:
            yield left.pop(self.rng.integers(len(left)))


class LateGenerator(Plain):
    rng = None

    def __iter__(self):
        self.rng = self.rng or random.Random(3)
        yield from self.rng.sample(range(self.length), self.length)


class DrawsAsItGoes(Plain):
    """It takes turns with the trainer on the global generator, and remembers what it has drawn."""

    def __iter__(self):
        left = list(range(self.length))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield random.randrange(10)


class EagerBatches:
    """torch calls iter() on a batch sampler twice."""

    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        order = torch.randperm(10).roll(self.calls).tolist()
        return iter([order[:1], order[1:5], order[5:7], order[7:]])


class InChunks(Plain):
    """Each epoch takes the next samples of one endless generator."""

    def __init__(self):
        self.endless = (index for turn in itertools.count() for index in random.Random(turn).sample(range(10), 10))

    def __iter__(self):
        return iter(list(itertools.islice(self.endless, 7)))


class WithHelper(Plain):
    def __init__(self):
        self.helper = types.SimpleNamespace(epochs=0)

    def __iter__(self):
        self.helper.epochs += 1
        yield from random.Random(self.helper.epochs).sample(range(10), 10)


class Unrepeatable(Plain):
    def __iter__(self):
        return iter(random.Random(os.urandom(8)).sample(range(self.length), self.length))


class Positioned(Plain):
    """Its state covers its position, and it starts the next epoch by itself."""

    def __init__(self):
        self.state, self.given = {"epoch": 0, "position": 0}, []

    def __iter__(self):
        order = random.Random(self.state["epoch"]).sample(range(self.length), self.length)
        while self.state["position"] < self.length:
            self.state["position"] += 1
            self.given.append(order[self.state["position"] - 1])
            yield self.given[-1]
        self.state = {"epoch": self.state["epoch"] + 1, "position": 0}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class Lagging(Positioned):
    """It counts a sample only when it is asked for the next."""

    def __iter__(self):
        order = random.Random(self.state["epoch"]).sample(range(self.length), self.length)
        for index in order[self.state["position"] :]:
            yield index
            self.state["position"] += 1
        self.state = {"epoch": self.state["epoch"] + 1, "position": 0}


class OnlyEpoch(Positioned):
    def __iter__(self):
        yield from random.Random(self.state["epoch"]).sample(range(self.length), self.length)
        self.state = {"epoch": self.state["epoch"] + 1}


class OnlyPosition(Positioned):
    """Its order comes from a generator that its state leaves out."""

    def __init__(self):
        super().__init__()
        self.rng = random.Random(5)

    def __iter__(self):
        order = self.rng.sample(range(self.length), self.length)
        while self.state["position"] < self.length:
            self.state["position"] += 1
            yield order[self.state["position"] - 1]
        self.state["position"] = 0


class FollowsTheLoss(Plain):
    """The trainer tells it how each step went, so running it again could not give the same batches."""

    def __init__(self):
        self.state = {"position": 0, "loss": 0}

    def __iter__(self):
        while self.state["position"] < self.length:
            self.state["position"] += 1
            yield (self.state["position"] + self.state["loss"]) % self.length
        self.state["position"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)
