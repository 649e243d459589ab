"""The report's `scores` section."""

from typing import Literal

from msgspec import Struct

Split = Literal["tuning", "held_out"]


class CaseScore(Struct, frozen=True, kw_only=True):
    """One contender on one case. It passed, and a check held, only if so in every try."""

    id: str
    split: Split
    fingerprint: str
    passed: bool
    checks: dict[str, bool]
    figures: dict[str, float] = {}
    tries: int = 1
    passed_tries: int
    # Of each failing try, or else of the first. Baselines keep none.
    transcript: str = ""


class Unscored(Struct, frozen=True, kw_only=True):
    """A try with no score: it ended in an error, or the machine lacks what it needs."""

    id: str
    contender: str
    status: Literal["skipped", "error"]
    reason: str


class Mean(Struct, frozen=True, kw_only=True):
    """A check's or figure's mean over the cases that it applies to, each weighted equally."""

    mean: float
    cases: int


class Confusion(Struct, frozen=True, kw_only=True):
    expected: str
    given: str
    tries: int


class Standing(Struct, frozen=True, kw_only=True):
    """One contender's scores on one split."""

    contender: str
    split: Split | Literal["all"]
    passed: int
    total: int
    # The mean of each case's share of passing tries, and its 95% interval.
    pass_share: float
    interval: tuple[float, float]
    checks: dict[str, Mean] = {}
    figures: dict[str, Mean] = {}
    confusion: list[Confusion] = []
    # A model's opinion, from 1 to 5. It never decides whether a case passes.
    judge_grade: Mean | None = None


class Scores(Struct, frozen=True, kw_only=True):
    """The results of one suite. `passed`, `total` and `cases` are those of `contender`."""

    passed: int
    total: int
    suite: str = ""
    contender: str = ""
    model: str | None = None
    repeats: int = 1
    # Whether every try was made, and none ended in an error.
    finished: bool = True
    standings: list[Standing] = []
    cases: list[CaseScore] = []
    baselines: dict[str, list[CaseScore]] = {}
    unscored: list[Unscored] = []
    # Contenders that could not take part, each with the reason.
    absent: dict[str, str] = {}
    notes: list[str] = []
