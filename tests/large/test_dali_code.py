"""The DALI code that Stoker hands out, run in CPU mode."""

import re

import pytest
import torch
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from stoker.advisor.diagnosis.rules.gpu_preprocessing import ImageWork, starting_pipeline
from stoker.evals.workloads.dali_common import photos
from stoker.knowledge.library import load_guides

UNSEEN = {"format": None, "height_and_width": None, "folder": None}


def defined_by(code):
    names = {}
    exec(code, names)
    return names


def starter(batch_size, **seen):
    work = ImageWork(share=1, location=None, **UNSEEN | seen)
    return defined_by(starting_pipeline(work, batch_size, threads=2))["dali_loader"]


def test_the_starting_pipeline_gives_batches_that_a_model_trains_on_for_several_epochs():
    loader = starter(4, folder=photos(range(40, 56)), height_and_width=(24, 32))(device_id=None)

    batches = [batch for _ in range(2) for [batch] in loader]

    assert [batch["images"].shape for batch in batches] == [(4, 3, 24, 32)] * 8
    images, labels = batches[0]["images"], batches[0]["labels"]
    assert 0 <= images.min() < 0.5 < images.max() <= 1
    assert torch.nn.functional.cross_entropy(images.flatten(1), labels[:, 0]).isfinite()


def test_what_was_not_seen_must_be_given_and_ranks_share_the_files():
    with pytest.raises(TypeError, match="'folder', 'size', and 'batch_size'"):
        starter(None)(device_id=None)

    given = {"folder": photos([40] * 16), "size": (8, 8), "batch_size": 2}
    assert len(list(starter(None)(**given, device_id=None, rank=1, ranks=2))) == 4


def test_the_guides_pipeline():
    [guide] = [guide for guide in load_guides() if guide.id == "dali"]
    [code] = re.findall(r"```python\n(.*?)```", guide.text, re.DOTALL)

    pipeline = defined_by(code)["images"](
        photos([40] * 8), 0, 2, device="cpu", device_id=None, batch_size=4
    )

    [[batch]] = list(DALIGenericIterator(pipeline, ["x", "y"], reader_name="files"))
    assert batch["x"].shape == (4, 224, 224, 3)
