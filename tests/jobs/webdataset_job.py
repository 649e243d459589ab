import time

import torch
import webdataset

with webdataset.ShardWriter("shard-%d.tar", maxcount=40, verbose=0) as writer:
    for number in range(160):
        writer.write({"__key__": str(number), "cls": number})


def read_features(sample):
    time.sleep(0.005)  # culprit
    return torch.full((8,), float(sample["cls"]))


shards = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=False).decode().map(read_features)
model = torch.nn.Linear(8, 1)
for batch in webdataset.WebLoader(shards, batch_size=4, num_workers=2):  # loader
    model(batch).sum().backward()
