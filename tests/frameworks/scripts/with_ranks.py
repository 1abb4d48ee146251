import torch
from records import EPOCHS, Records, main
from torch.utils.data import DataLoader, DistributedSampler


def train(is_damaged):
    model, seen = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), []
    sampler = DistributedSampler(dataset := Records(is_damaged))
    loader = DataLoader(dataset, batch_size=4, sampler=sampler, num_workers=1, persistent_workers=True)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for batch in loader:
            model(batch).sum().backward()
            seen.append(batch)
    return seen


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    main(train)
    torch.distributed.destroy_process_group()
