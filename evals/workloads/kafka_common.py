"""What the Kafka workloads share. KAFKA_SERVERS names the brokers: see KafkaCase."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from confluent_kafka import Consumer

from .common import FEATURES

TOPIC = "samples"
GROUP = "train"
BATCH = 16


def subscribe(settings: dict[str, Any] | None = None) -> Any:
    ours = {
        "bootstrap.servers": os.environ["KAFKA_SERVERS"],
        "group.id": GROUP,
        "auto.offset.reset": "earliest",
        "auto.commit.interval.ms": 500,
        "log_level": 0,
    }
    consumer = Consumer(ours | (settings or {}))
    consumer.subscribe([TOPIC])
    return consumer


def as_sample(value: bytes) -> tuple[torch.Tensor, int]:
    return torch.frombuffer(bytearray(value[:FEATURES]), dtype=torch.uint8) / 255, value[0] % 10


def as_batch(values: Iterable[bytes]) -> tuple[torch.Tensor, torch.Tensor]:
    rows = torch.frombuffer(bytearray(b"".join(values)), dtype=torch.uint8).view(-1, FEATURES)
    return rows / 255, rows[:, 0].long() % 10
