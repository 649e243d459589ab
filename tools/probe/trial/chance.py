"""Seeds the job's random generators, and tells what was drawn from them."""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from typing import Any

from . import shared

# Generators that the data set or its collator holds.
own: list[Any] = []


def find_own(*holders: Any) -> None:
    kinds = [random.Random, sys.modules["torch"].Generator]
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += [numpy_random.Generator, numpy_random.RandomState]
    known = set(map(id, own))
    reachable = shared.reachable(holders)
    found = {id(each): each for each in reachable if type(each) in kinds and id(each) not in known}
    own.extend(found.values())


def own_states() -> list[int]:
    def content(generator: Any) -> bytes:
        is_torchs = hasattr(generator, "manual_seed")
        return bytes(generator.get_state().tolist()) if is_torchs else pickle.dumps(generator)

    return [zlib.crc32(content(each)) for each in own]


def seed_own(*parts: Any) -> None:
    seed = zlib.crc32(ascii(("own", parts)).encode())
    for each in own:
        if hasattr(each, "bit_generator"):
            each.bit_generator.state = type(each.bit_generator)(seed).state
        else:
            getattr(each, "manual_seed", each.seed)(seed)


def seed_all(*parts: Any) -> None:
    """Seeds Python's, NumPy's and torch's global generators from any values that print the same."""
    seed = zlib.crc32(ascii(parts).encode())
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda._initialized and not torch.cuda._is_in_bad_fork():
            torch.cuda.manual_seed_all(seed)
    # NumPy loads its `random` on first use, which would leave that first draw unseeded.
    if numpy_random := getattr(sys.modules.get("numpy"), "random", None):
        seed_numpy(numpy_random, seed)


def seed_numpy(numpy_random: Any, seed: int) -> None:
    numpy_random.seed(seed)
    # default_rng() without a seed draws one from here.
    numpy_random.bit_generator.randbits = random.getrandbits


def states() -> set[int]:
    """Returns a digest of each generator's state."""
    found: list[Any] = [random.getstate()[1]]
    if torch := sys.modules.get("torch"):
        found.append(tuple(torch.get_rng_state()[:256].tolist()))
        if torch.cuda._initialized and not torch.cuda._is_in_bad_fork():
            found.append(tuple(torch.cuda.get_rng_state().tolist()))
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)["state"]
        found.append((int(state["key"][0]), state["pos"]) if "key" in state else ())
    return {*map(hash, found), *own_states()}
