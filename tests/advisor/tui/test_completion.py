from pathlib import Path

import pytest

from stoker.advisor.agent.messages import mentioned_paths
from stoker.advisor.tui.completion import MAX_CHOICES, path_completions


@pytest.fixture(autouse=True)
def files(working_folder):
    for name in ("my logs/rank 0.log", "traces/train.json", ".env", "odd.", "bad\x1b[2J"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    Path("traces/loop").symlink_to("..")


def texts(line, asked=False):
    found = path_completions(line, in_command=line.startswith("/"), asked=asked)
    return [choice.text for choice in found.choices]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("see @trai", ["@train.py ", "@traces/train.json "]),
        ("@tjson", ["@traces/train.json "]),
        ("@traces/", ["@traces/loop/", "@traces/train.json "]),
        ('@"my logs/"r', ['@"my logs/rank 0.log" ']),
        ('@"my l', ['@"my logs/"', '@"my logs/rank 0.log" ']),
        ("/analyze @rank", ["'my logs/rank 0.log' "]),
        ("@.env", ["@.env "]),
        *((line, []) for line in ("@env", "@bad", "@missing/", "@a\0/", "me@train", "/run tr")),
    ],
)
def test_paths(line, expected):
    assert texts(line) == expected


def test_tab_completes_the_argument_of_a_command():
    assert texts("/run python end", asked=True) == ["endless.py "]


@pytest.mark.parametrize(("typed", "path"), [("@rank", "my logs/rank 0.log"), ("@odd", "odd.")])
def test_a_completion_attaches_that_file(typed, path):
    assert mentioned_paths(texts(typed)[0]) == [path]


def test_a_large_folder_gives_a_short_list():
    for number in range(2 * MAX_CHOICES):
        Path(f"{number}.jpg").touch()
    assert len(texts("@jpg")) == MAX_CHOICES
