import lightning
import torch
from records import EPOCHS, Records, main
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self, is_damaged):
        super().__init__()
        self.layer, self.dataset, self.seen = torch.nn.Linear(4, 1), Records(is_damaged), []

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=4, shuffle=True, num_workers=2, persistent_workers=True)

    def training_step(self, batch, number):
        self.seen.append(batch)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train(is_damaged):
    lightning.seed_everything(2, workers=True)
    model = Model(is_damaged)
    lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, logger=False, enable_checkpointing=False).fit(model)
    return model.seen


if __name__ == "__main__":
    main(train)
