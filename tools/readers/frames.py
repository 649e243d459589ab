"""Frames that a file names. Their source is never opened: the file could name any path."""

import re
import sys
from functools import lru_cache

from stoker.tools.evidence.readings import CodeLine
from stoker.tools.evidence.stacks import Frame, Stack, users_frame

_INSTALLED = re.compile(r"/(?:site|dist)-packages/|/(?:lib|lib64)/python3|/Python3\d+/Lib/|^/?[<~]")
# Profilers shorten paths, so that only the first name says whose code it is.
_STANDARD = sys.stdlib_module_names - {"code"}  # far more often a project's folder
_PACKAGES = re.compile(
    r"(torch\w*|triton|numpy|scipy|pandas|PIL|cv2|sklearn|skimage|albumentations|kornia|timm|einops"
    r"|(pytorch_)?lightning\w*|transformers|tokenizers|accelerate|deepspeed|diffusers|peft|apex"
    r"|safetensors|huggingface_hub|webdataset|h5py|lmdb|zarr|pyarrow|fsspec|s3fs|boto3|botocore"
    r"|urllib3|requests|tqdm|rich|wandb|mlflow|tensorboardX?|loguru|matplotlib|imageio|av|decord"
    r"|librosa|nibabel|pydicom|tifffile|joblib|hydra|omegaconf|click|ray|nvidia|google)/"
    r"|datasets/(arrow_dataset|iterable_dataset|table|formatting/|features/)"
    r"|(typing_extensions|soundfile)\.py"
)
# pstats and py-spy may leave no folder at all. Projects have files of the first two names too.
_BARE_LIBRARY = re.compile(
    r"dataloader\.py:_(?!_getitem|_call__)|collate\.py:(default_collate|collate(_\w+_fn)?)$"
    r"|(fetch|worker|module|_tensor|connection|queues|process)\.py:"
)


def is_installed(path: str) -> bool:
    return _INSTALLED.search(path) is not None


def starts_with_library(path: str) -> bool:
    return path.partition("/")[0].removesuffix(".py") in _STANDARD or bool(_PACKAGES.match(path))


@lru_cache(maxsize=100_000)
def frame_of(file: str, line: int, function: str, source: str = "") -> Frame:
    path = file.replace("\\", "/")
    # For newer Pythons py-spy gives qualified names. A built-in's name is a phrase.
    name = function if path == "~" else function.rpartition(".")[2]
    is_library = (
        is_installed(path) or starts_with_library(path) or _BARE_LIBRARY.match(f"{path}:{name}")
    )
    return Frame(path[-300:], line, name[:100], not is_library, source[:200])


def code_line(frame: Frame) -> CodeLine:
    return CodeLine(file=frame.file, line=frame.line, function=frame.function, source=frame.source)


def users_line(stack: Stack) -> CodeLine | None:
    frame = users_frame(stack)
    return code_line(frame) if frame else None


def is_in(frame: Frame, file: str, *functions: str) -> bool:
    """Returns whether a frame is in a library's file, of whose path it may give only the end."""
    path = f"/{frame.file}"
    matches = path.endswith(f"/{file}") or f"/{file}".endswith(path)
    return matches and (not functions or frame.function in functions)


def is_next_batch(frame: Frame) -> bool:
    return is_in(frame, "torch/utils/data/dataloader.py", "__next__", "__iter__")


def is_fetch(frame: Frame) -> bool:
    return is_in(frame, "torch/utils/data/_utils/fetch.py", "fetch")


def phase_of(frame: Frame) -> str | None:
    """Returns the phase of a step that a call of this frame's function is, if any."""
    if is_next_batch(frame):
        return "wait"
    if is_in(frame, "torch/serialization.py", "save"):
        return "saving"
    if is_in(frame, "torch/autograd/__init__.py", "backward"):
        return "backward"
    if is_in(frame, "torch/nn/modules/module.py", "_call_impl"):
        return "forward"
    return "update" if is_in(frame, "torch/optim/optimizer.py", "wrapper", "zero_grad") else None
