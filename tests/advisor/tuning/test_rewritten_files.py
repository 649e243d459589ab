"""Whether a job writes, as it trains, a file that a function reads."""

import ast

import pytest

from stoker.advisor.tuning.rewritten_files import RewrittenFiles

JOB = """
LABELS = root / "labels.npy"

class Data:
    def __init__(self, path):
        self.path = path
    def __getitem__(self, index):
        return np.load(self.path)[index], read(args.box_file), load(f"{root}/masks/{index}.png")

def relabel(target):
    np.save(target, predict())

def train(batch):
    model(batch).backward()

def main():
    for part in range(3):
        np.save(LABELS, made(part))
    loader = DataLoader(Data(LABELS))
    for epoch in range(90):
        for batch in loader:
            train(batch)
        {late}
"""


@pytest.mark.parametrize(
    ("late", "is_rewritten"),
    [
        ("pass", False),
        ("if epoch % 30 == 29: relabel(LABELS)", True),
        ("relabel(root / 'scores.npy')", False),
        ("os.replace('new.npy', f'{root}/labels.npy')", True),
        ("json.dump(boxes, open(args.box_file, mode='w'))", True),
        ("json.load(open(args.box_file))", False),
        ("mask.save(f'out/masks/{number}.png')", True),
        ("mask.save(f'out/masks/new_{number}.png')", True),
        ("sample.save(f'{root}/samples/{epoch}.png')", False),
        ("LABELS.write_bytes(new)", True),
        ("path = f'{epoch}.pt'; torch.save((model, loader), path)", False),
        ("pass\nclass Hook:\n def on_train_epoch_end(self): relabel(LABELS)", True),
    ],
)
def test_only_a_write_of_the_same_file_during_training_counts(late, is_rewritten):
    files = RewrittenFiles([ast.parse(JOB.replace("{late}", late))])

    assert files.are_read_in("__getitem__") == is_rewritten
