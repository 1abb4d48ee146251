from records import EPOCHS, Records, main
from torch.utils.data import DataLoader


def train(is_damaged):
    loader = DataLoader(Records(is_damaged), batch_size=4, shuffle=True, num_workers=2)
    return [batch for _ in range(EPOCHS) for batch in loader]


main(train)
