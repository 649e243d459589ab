import unicodedata

import pytest

from stoker.knowledge.library import load_guides
from stoker.knowledge.words import to_english


@pytest.mark.parametrize(
    ("portuguese", "english"),
    [
        ("A placa de vídeo está ociosa", "GPU is idle"),
        ("ModelCheckpoint lento a 3 it/s", "ModelCheckpoint slow 3 it/s"),
        ("a placa de video esta ociosa", "GPU is idle"),
        (unicodedata.normalize("NFD", "um nó lento"), "node slow"),
        ("lento no pod", "slow in pod"),
        ("transformações travando", "transform hang"),
        ("erro com num_workers=8 e self.cache", "error with num_workers=8 and self.cache"),
    ],
)
def test_portuguese_is_translated(portuguese, english):
    assert to_english(portuguese) == english


def test_a_pasted_english_log_does_not_hide_the_question():
    log = "It is possible that the workers are out of shared memory, so try to raise your limit."
    assert to_english(f"Meu treino trava com este erro: {log}").startswith("my training hang")


def test_english_is_left_alone():
    texts = ["num_workers", "no data", "model format", "do a test run", "", "???"]
    texts += [text for guide in load_guides() for text in (*guide.symptoms, guide.prose("Fix"))]
    assert [text for text in texts if to_english(text) != text] == []
