import time

import lightning
import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)  # culprit
        return torch.randn(8)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        time.sleep(0.01)  # the model's own work
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


training = DataLoader(Rows(80, 0.005), batch_size=4)  # loader
validation = DataLoader(Rows(8, 0.03), batch_size=4)
trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, accelerator="cpu")
trainer.fit(Module(), training, validation)
