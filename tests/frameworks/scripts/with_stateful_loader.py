import itertools

from records import Records, main
from torchdata.stateful_dataloader import StatefulDataLoader


def train(is_damaged):
    """The first epoch is stopped, and resumed by a new loader."""
    first, second = (StatefulDataLoader(Records(is_damaged), 4, shuffle=True, num_workers=2) for _ in range(2))
    seen = list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    return [*seen, *second, *second]


if __name__ == "__main__":
    main(train)
