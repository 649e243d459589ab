"""For each format, `convert_FORMAT.py` and `read_FORMAT.py`. Users get these very files."""

from pathlib import Path

FILE_NAMES = ("convert.py", "reader.py", "sharded.py")
_FOLDER = Path(__file__).parent


def recipe_formats() -> list[str]:
    return sorted(path.stem.removeprefix("read_") for path in _FOLDER.glob("read_*.py"))


def recipe_files(format: str) -> dict[str, str]:
    sources = (f"convert_{format}.py", f"read_{format}.py", "sharded.py")
    # The user's reader lies beside its helper, in no package.
    return {
        name: (_FOLDER / source).read_text().replace("from .sharded import", "from sharded import")
        for name, source in zip(FILE_NAMES, sources, strict=True)
    }
