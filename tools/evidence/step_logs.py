"""What the launches of a proof record: each step's time, and the data that it trained on."""

from typing import Literal

from msgspec import Struct


class LogRequest(Struct, frozen=True, kw_only=True):
    """Tells the probe what to record, and how to steer the job's chance and epochs."""

    # Whether to fingerprint the data, which spoils the timing.
    compares: bool
    # A step is a backward pass, or a batch where the job runs none.
    step: Literal["backward", "batch"] = "backward"
    # Gives each batch a seed of its own, from this one and its samples. Its random draws then
    # depend neither on the worker that makes it nor on the batches before it.
    batch_seed: int | None = None
    # A pass that would take longer is cut short, and its samples are drawn again.
    longest_pass_s: float | None = None
    # For each rank, the batches after which an earlier launch made that cut.
    cut_after: dict[int, int] = {}
    # Batches to pass over at first, as earlier launches left their files in the page cache.
    skipped_batches: int = 0
    # Settings that no diff or flag could carry, for the loaders of this class of data set.
    settings: dict[str, int | bool] = {}
    dataset: str = ""
    # Files of which to note whether the job loads them.
    watched_files: list[str] = []
    # For each site that the source has been made to report: the variables that it reads and sets.
    sites: list[tuple[list[str], list[str]]] = []


class Picture(Struct, frozen=True, array_like=True):
    """Where a field's thumbnails lie in its rank's picture file: one for each sample."""

    offset: int
    height: int
    width: int
    channels: int


class Field(Struct, frozen=True, kw_only=True):
    """One tensor that a step trained on, with a row for each sample where it has those."""

    # What the job calls it, and where it stands in the computation.
    name: str
    key: str
    # False for what the model derives such a tensor from. A patch may move that work.
    meets_weights: bool
    shape: tuple[int, ...]
    is_float: bool
    item_bytes: int
    digests: list[int]
    # Doubles. For each row: its norm, mean, least and greatest value and roughness; then
    # projections on random signs.
    sketches: bytes
    picture: Picture | None = None


class Step(Struct, frozen=True, kw_only=True, tag=True):
    # On the GPU's clock, where there is one.
    at_s: float
    # How many the job's loaders have delivered so far.
    batches: int
    world_size: int
    loss: float | None = None
    fields: list[Field] = []
    # The tensors of the loader's batches that no call has used so far.
    untouched: list[str] = []
    # By call, a digest of the Python numbers that indexed or scaled what follows from the weights.
    numbers: dict[str, int] = {}


class Pass(Struct, frozen=True, kw_only=True, tag=True):
    """The start of a pass over a DataLoader."""

    batches: int | None
    samples: int | None
    workers: int
    batches_in_flight: int
    # Set where the pass before was cut short, and this one draws its samples again.
    cut_after: int | None = None


class Shuffle(Struct, frozen=True, kw_only=True, tag=True):
    # The usual distance between indices that follow each other, as a share of the data set.
    jump_share: float


class Alive(Struct, frozen=True, kw_only=True, tag=True):
    """A sign that the job draws batches, though it may not be training."""

    batches: int


Event = Step | Pass | Shuffle | Alive


class Value(Struct, frozen=True, kw_only=True):
    """What a variable or an expression held in the watched calls of a site."""

    # Its class under its top package, such as "numpy.ndarray".
    kind: str
    dtype: str
    size_bytes: int
    # The most that pickling it takes: a tensor brings along all that it is a view of.
    stored_bytes: int
    # Whether it was always a number, a string, a path or a tuple of those.
    is_plain: bool
    can_close: bool
    follows_weights: bool
    digests: list[int]


class SiteFacts(Struct, frozen=True, kw_only=True):
    """What one statement or expression did in one process."""

    calls: int
    # Of that process's time, and of the site's own.
    share: float
    blocked_share: float
    mean_s: float
    draws: bool
    is_edited_later: bool
    # Whether it ever gave another object than the time before.
    makes_new: bool
    inputs: dict[str, Value]
    # An expression's value has the name "".
    outputs: dict[str, Value]
