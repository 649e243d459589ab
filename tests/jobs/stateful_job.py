import time

import torch
from torchdata.stateful_dataloader import StatefulDataLoader


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        time.sleep(0.01)  # culprit
        return torch.randn(8)


torch.set_num_threads(1)
model = torch.nn.Linear(8, 1)
loader = StatefulDataLoader(Rows(), batch_size=4, num_workers=2)  # loader
for batch in loader:
    model(batch).sum().backward()
    loader.state_dict()
