import datasets
import torch
import transformers
from records import EPOCHS, LENGTH, decode, main


class Model(torch.nn.Linear):
    def forward(self, x):
        self.seen.append(x)
        return {"loss": super().forward(x).sum()}


def train(is_damaged):
    table = datasets.Dataset.from_dict({"x": range(LENGTH), "unused": ["a"] * LENGTH})
    dataset = table.with_transform(lambda rows: {"x": [decode(index, is_damaged) for index in rows["x"]]})
    model = Model(4, 1)
    model.seen = []
    sizes = {"per_device_train_batch_size": 4, "num_train_epochs": EPOCHS, "dataloader_num_workers": 2}
    arguments = transformers.TrainingArguments("out", report_to=[], save_strategy="no", use_cpu=True, **sizes)
    transformers.Trainer(model, arguments, train_dataset=dataset).train()
    return model.seen


if __name__ == "__main__":
    main(train)
