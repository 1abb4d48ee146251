import torch
from records import EPOCHS, LENGTH, decode, main
from torch_geometric.data import Data, Dataset
from torch_geometric.loader import DataLoader


class Graphs(Dataset):
    def __init__(self, is_damaged):
        super().__init__()
        self.is_damaged = is_damaged

    def len(self):
        return LENGTH

    def get(self, index):
        return Data(x=decode(index, self.is_damaged)[None], edge_index=torch.zeros(2, 1, dtype=torch.long))


def train(is_damaged):
    loader = DataLoader(Graphs(is_damaged), batch_size=4, shuffle=True, num_workers=2)
    return [batch.x for _ in range(EPOCHS) for batch in loader]


if __name__ == "__main__":
    main(train)
