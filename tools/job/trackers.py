"""Writes a job's pace to TensorBoard, W&B or MLflow.

The client runs in a child of Stoker's, where a crash or a hang can hold up nothing else. It always
makes a run of its own, as two writers would spoil the job's.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from stoker.tools.children import Cancelled, Child, Died, Silent
from stoker.tools.errors import StokerError, require
from stoker.tools.evidence.job import Pace

_PATIENCE_S = 120
_CLOSING_S = 30
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
_OF_THE_JOBS_RUN = (
    *("MLFLOW_RUN_ID", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_RESUME_FROM"),
    *("WANDB_FORK_FROM", "WANDB_SERVICE", "WANDB_SWEEP_ID", "WANDB_LAUNCH"),
)

# Takes the values by name, their step, and their Unix time.
Log = Callable[[dict[str, float], int, float], object]


class Tracker:
    """Takes points without ever blocking or raising. `on_failure` hears once what went wrong."""

    def __init__(self, name: str, folder: str | None, on_failure: Callable[[str], None]) -> None:
        self._name, self._folder, self._on_failure = name, folder, on_failure
        self._points: SimpleQueue[Pace | None] = SimpleQueue()
        self._given_up = threading.Event()
        self._thread = threading.Thread(target=self._forward, daemon=True)
        self._thread.start()

    def add(self, point: Pace) -> None:
        if self._thread.is_alive():
            self._points.put(point)

    def close(self) -> None:
        self._points.put(None)
        self._thread.join(_CLOSING_S)
        self._given_up.set()
        self._thread.join()

    def _forward(self) -> None:
        child, problem = None, ""
        try:
            require("it", self._name, extra=self._name)
            child = Child(f"{__name__}:serve", variables=_NO_TELEMETRY)
            message: object = (self._name, self._folder)
            while True:
                child.send(message)
                child.receive(_PATIENCE_S, self._given_up)
                if message is None:
                    break
                message = self._points.get()
        except (Cancelled, Silent):
            problem = "it did not answer in time"
        except (Died, StokerError, OSError) as error:
            problem = error.cause if isinstance(error, Died) else str(error)
        finally:
            if child:
                child.close()
        if problem:
            self._on_failure(f"Writing to {self._name} stopped: {problem}")


def serve(stoker: Connection) -> None:
    """Opens a tracker and logs each point, until None comes. It answers every message."""
    name, folder = stoker.recv()
    for variable in _OF_THE_JOBS_RUN:
        os.environ.pop(variable, None)
    run_name = f"stoker-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    opener = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}[name]
    with opener(folder, run_name) as log:
        stoker.send("opened")
        step = 0
        while point := stoker.recv():
            values = {"stoker/step_ms": point.step_ms}
            if point.input_wait_share is not None:
                values["stoker/input_wait_share"] = point.input_wait_share
            step = max(step + 1, point.step)  # W&B drops a step that goes back
            log(values, step, point.unix_s)
            stoker.send("logged")
    stoker.send("closed")


@contextmanager
def _tensorboard(folder: str | None, run_name: str) -> Iterator[Log]:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    # TensorBoard may follow only a folder's newest file, which must stay the job's.
    place = Path(folder or "runs")
    is_shared = not folder or (place.is_dir() and any(place.iterdir()))
    writer = EventFileWriter(str(place / run_name if is_shared else place))

    def log(values: dict[str, float], step: int, unix_s: float) -> None:
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        writer.add_event(Event(wall_time=unix_s, step=step, summary={"value": scalars}))
        writer.flush()

    yield log
    writer.close()


@contextmanager
def _wandb(folder: str | None, run_name: str) -> Iterator[Log]:
    import wandb

    # The job's own run has the machine's readings, the code and the `latest-run` link.
    settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, symlink=False
    )
    if folder:
        os.makedirs(folder, exist_ok=True)
    with wandb.init(dir=folder, name=run_name, job_type="stoker", settings=settings) as run:
        yield lambda values, step, _: run.log(values, step=step, commit=True)


@contextmanager
def _mlflow(folder: str | None, run_name: str) -> Iterator[Log]:
    import mlflow

    if folder or not os.environ.get("MLFLOW_TRACKING_URI"):
        # The small client has no other local store, and newer ones must be told to use it.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        mlflow.set_tracking_uri(Path(folder or "mlruns").absolute().as_uri())
    # Unlike the default experiment, a named one is made in a folder that exists already.
    if not os.environ.get("MLFLOW_EXPERIMENT_ID"):
        mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default"))
    with mlflow.start_run(run_name=run_name, log_system_metrics=False):
        yield lambda values, step, unix_s: mlflow.log_metrics(
            values, step, timestamp=round(1000 * unix_s)
        )
