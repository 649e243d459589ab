"""Where Stoker keeps its files: the XDG folders."""

from pathlib import Path

from platformdirs.unix import Unix

# The same layout on every system, so that the docs can name one.
_FOLDERS = Unix("stoker")


def config_folder() -> Path:
    return _FOLDERS.user_config_path


def data_folder() -> Path:
    return _FOLDERS.user_data_path


def state_folder() -> Path:
    return _FOLDERS.user_state_path


def recordings_folder() -> Path:
    """Under the home folder, which a cluster's nodes usually share."""
    return state_folder() / "recordings"


def cache_folder() -> Path:
    return _FOLDERS.user_cache_path
