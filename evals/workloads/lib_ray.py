"""One actor of Ray Data computes each sample in a Python loop."""

import os
import socket
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ray

from .kit import fit, network


class Features:
    def __call__(self, row: Any) -> Any:
        total = sum(value * value % 7 for value in range(90_000))  # culprit
        return {"x": np.full(64, total % 5, np.float32), "id": row["id"]}


if [name for _, name in socket.if_nameindex()] != ["lo"]:
    raise SystemExit("Start this job in a network namespace that has loopback alone.")
with tempfile.TemporaryDirectory() as home:
    # Without this file Ray asks cloud metadata addresses who hosts it, even with statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0")
    ray.init(
        address="local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
    )
    rows = ray.data.range(1600, override_num_blocks=200)
    rows = rows.map(Features, compute=ray.data.ActorPoolStrategy(size=1))
    batches = rows.iter_torch_batches(batch_size=8, device="cpu")
    fit(network(64), ((batch["x"], batch["id"]) for batch in batches))
    ray.shutdown()
