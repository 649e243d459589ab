"""Search by meaning: MiniLM on ONNX Runtime, and the guides' passages in a Chroma store."""

import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import chromadb
import numpy as np
from chromadb.api.shared_system_client import SharedSystemClient
from chromadb.config import Settings
from numpy.typing import NDArray
from tokenizers import Tokenizer

from stoker.knowledge.environment import variables_set
from stoker.knowledge.library import Guide
from stoker.knowledge.model import TOKENIZER_FILE, WEIGHTS_FILE, locked
from stoker.knowledge.words import to_english

MAX_TOKENS = 256
EXPLAINING_SECTIONS = ("Why it happens", "Fix")
NEAREST_PASSAGES = 200


class Embedder:
    def __init__(self, folder: Path) -> None:
        weights = (folder / WEIGHTS_FILE).read_bytes()
        self.digest = hashlib.sha256(weights).hexdigest()
        self._session = _open_session(weights)
        self._tokenizer = _open_tokenizer(folder / TOKENIZER_FILE)

    def embed(self, text: str) -> NDArray[np.float32]:
        """Returns one text's unit vector. In a batch, quantized texts would change each other."""
        text = text.encode(errors="ignore").decode()  # A pasted log may hold stray bytes.
        ids = np.array([self._tokenizer.encode(text).ids], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        vector: NDArray[np.float32] = self._session.run(None, inputs)[0][0].mean(axis=0)
        vector /= np.linalg.norm(vector)
        return vector


def _open_tokenizer(path: Path) -> Any:
    # Versions before and after 1.0 share the file format, but not the calls that change settings.
    settings = json.loads(path.read_bytes())
    settings["padding"] = None
    settings["truncation"]["max_length"] = MAX_TOKENS
    tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
    # From 1.0 on, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _open_session(weights: bytes) -> Any:
    with variables_set(ORT_DISABLE_TELEMETRY="1"):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        # The cores are the job's. Left alone, the runtime also pins threads outside a Slurm mask.
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # Errors are raised; printing them would tear the chat.
        return onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])


def similarities(
    queries: Sequence[str],
    guides: Sequence[Guide],
    embedder: Embedder,
    folder: Path,
    progress: Callable[[str], None],
) -> list[dict[str, float]]:
    """Returns, for each query, its cosine with each nearby guide's closest passage."""
    query = functools.partial(_query, queries, guides, embedder, folder, progress)
    # Two processes cannot create one store, and an open client misses the other's new rows:
    # so a client lives only while the lock is held.
    with locked(folder.with_suffix(".lock"), progress):
        try:
            return query()
        except Exception:
            # Chroma reports a damaged store in many ways, and this one is only a cache.
            SharedSystemClient.clear_system_cache()  # It keeps a client that failed to open.
            shutil.rmtree(folder, ignore_errors=True)
            return query()


def _query(
    queries: Sequence[str],
    guides: Sequence[Guide],
    embedder: Embedder,
    folder: Path,
    progress: Callable[[str], None],
) -> list[dict[str, float]]:
    # The stamp is absent during writes, so a store that was cut short is never trusted.
    stamp = folder / f"whole-{chromadb.__version__}-{embedder.digest[:16]}"
    if not stamp.exists():
        shutil.rmtree(folder, ignore_errors=True)
    passages = {
        f"{guide.id}/{hashlib.sha256(text.encode()).hexdigest()[:16]}": text
        for guide in guides
        for text in _passages(guide)
    }
    client: Any = chromadb.PersistentClient(folder, _settings())
    with client:
        collection = client.get_or_create_collection(
            "guides", embedding_function=None, configuration={"hnsw": {"space": "cosine"}}
        )
        stored = set(collection.get(include=[])["ids"])
        if stored != passages.keys():
            new = sorted(passages.keys() - stored)
            vectors = []
            for done, key in enumerate(new):
                if done % 20 == 0:
                    progress(f"Indexing the guides: {done} of {len(new)} passages")
                vectors.append(embedder.embed(passages[key]))
            stamp.unlink(missing_ok=True)
            if stale := stored - passages.keys():
                collection.delete(ids=sorted(stale))
            for start in range(0, len(new), most := client.get_max_batch_size()):
                collection.add(new[start : start + most], vectors[start : start + most])
        found = collection.query(
            list(map(embedder.embed, queries)), n_results=NEAREST_PASSAGES, include=["distances"]
        )
    stamp.touch()
    return list(map(_closest, found["ids"], found["distances"]))


def _closest(keys: list[str], distances: list[float]) -> dict[str, float]:
    closest: dict[str, float] = {}
    for key, distance in zip(keys, distances, strict=True):
        closest.setdefault(key.partition("/")[0], 1 - distance)
    return closest


def _settings() -> Settings:
    # The user's own Chroma settings, in the environment or a .env file, are for their own stores.
    return Settings(
        _env_file=None,  # type: ignore[call-arg]
        anonymized_telemetry=False,
        chroma_api_impl="chromadb.api.rust.RustBindingsAPI",
        chroma_otel_granularity=None,
    )


@functools.lru_cache(maxsize=1024)
def _passages(guide: Guide) -> list[str]:
    """Returns the texts to index: each symptom alone, like a question, and then the prose."""
    title, *symptoms = map(to_english, [guide.title, *guide.symptoms])
    prose = [" ".join(symptoms), *(to_english(guide.prose(name)) for name in EXPLAINING_SECTIONS)]
    return [
        title,
        *symptoms,
        *map(to_english, guide.phrasings),
        *(f"{title}. {text}" for text in prose if text),
    ]
