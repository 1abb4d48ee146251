from monai import transforms
from monai.data import DataLoader, Dataset
from records import EPOCHS, LENGTH, decode, main


def train(is_damaged):
    steps = [
        transforms.Lambdad("image", lambda index: decode(index, is_damaged)[None], track_meta=False),
        transforms.RandGaussianNoised("image", prob=1, std=0.01),  # MONAI seeds it in each worker.
    ]
    dataset = Dataset([{"image": index} for index in range(LENGTH)], transforms.Compose(steps))
    loader = DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2)
    return [batch["image"][:, 0] for _ in range(EPOCHS) for batch in loader]


if __name__ == "__main__":
    main(train)
