"""Proofs on a real GPU, with mixed precision and dropout."""

import sys

import pytest

from stoker.advisor.proving.diffs import make_diff
from support import jobs

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]

JOB = """\
import time
import torch
from torch import nn

class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 512
    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.randint(256, (3, 64, 64), dtype=torch.uint8).float() / 255, index % 10

layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.Dropout(), nn.Flatten(), nn.LazyLinear(10)]
model = nn.Sequential(*layers).cuda()
for epoch in range(2):
    for images, labels in torch.utils.data.DataLoader(Pictures(), 16, shuffle=True):
        images = images.cuda()
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(images), labels.cuda())
        loss.backward()
"""
ON_DEVICE = JOB.replace("0.004", "0").replace(".float() / 255", "")


@pytest.mark.parametrize(
    ("scaling", "result"), [(".float() / 255", "improved"), (".half() / 255", "changes_data")]
)
def test_work_that_moves_to_the_device_is_compared_there(scaling, result, tmp_path):
    (tmp_path / "train.py").write_text(JOB)
    diff = make_diff("train.py", JOB, ON_DEVICE.replace("images.cuda()", f"images.cuda(){scaling}"))
    words = ["prove", "-", "--json", "-", "--", sys.executable, "train.py"]

    proof = jobs.read_report(jobs.stoker(*words, cwd=tmp_path, input=diff).stdout).proof

    assert (proof.result, proof.fields) == (result, ["images", "an argument of cross_entropy"])
