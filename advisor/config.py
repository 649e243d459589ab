"""The language model to talk to, and a team's guides: the environment overrides config.toml."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from stoker.advisor.folders import config_folder
from stoker.tools.errors import StokerError

OPENAI_URL = "https://api.openai.com/v1"
DEFAULT_MODEL = "gpt-5.4"


class _ConfigFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1] = 1
    model: str | None = None
    base_url: str | None = None
    api_key: str | None = None
    reasoning_effort: str | None = None
    api: Literal["responses", "chat_completions"] | None = None
    guides_folder: str | None = None


@dataclass(frozen=True)
class ModelSettings:
    name: str
    base_url: str
    api_key: str | None = field(repr=False)
    reasoning_effort: str | None = None
    # Where a key for this server is set.
    key_setting: str = "OPENAI_API_KEY"
    api: str | None = None

    @property
    def uses_responses(self) -> bool:
        """Whether to use the Responses API, which OpenAI's newer models need for tools."""
        is_openai = f".{self.host}".endswith(".api.openai.com")
        return self.api == "responses" if self.api else is_openai

    @property
    def host(self) -> str:
        return _server(self.base_url)[-1]

    @property
    def notice(self) -> str:
        return f"Messages and reports go to {self.name}, at {self.host}."


def config_path() -> Path:
    return config_folder() / "config.toml"


def load_model_settings() -> ModelSettings | None:
    """Returns None where neither a key nor an endpoint is set.

    A key goes only to the server that it was set with, which is OpenAI's if it was set alone.
    """
    file, variables = _read(config_path()), os.environ
    variables_url = variables.get("OPENAI_BASE_URL") or variables.get("OPENAI_API_BASE")
    base_url = variables_url or file.base_url or OPENAI_URL
    keys = [(variables.get("OPENAI_API_KEY"), variables_url), (file.api_key, file.base_url)]
    if not any(key or url for key, url in keys):
        return None
    if not base_url.startswith(("http://", "https://")):
        raise StokerError(
            "The model's base URL must start with http:// or https://. "
            f"Correct OPENAI_BASE_URL, or base_url in {config_path()}."
        )
    server = _server(base_url)
    api_key = next((key for key, url in keys if key and _server(url or OPENAI_URL) == server), None)
    is_files = not variables_url and server != _server(OPENAI_URL)
    return ModelSettings(
        name=variables.get("STOKER_MODEL") or file.model or DEFAULT_MODEL,
        base_url=base_url,
        api_key=api_key.strip() if api_key else None,
        reasoning_effort=file.reasoning_effort,
        key_setting=f"api_key in {config_path()}" if is_files else "OPENAI_API_KEY",
        api=file.api,
    )


def _server(url: str) -> list[str]:
    """Returns the scheme, and the host with its port."""
    return [part.rpartition("@")[2] for part in url.lower().split("/")[:3:2]]


def team_guides_folder() -> Path | None:
    if folder := os.environ.get("STOKER_GUIDES"):
        return Path(os.path.expanduser(folder))
    folder = _read(config_path()).guides_folder
    # Relative to the file, so that it means the same wherever Stoker runs.
    return config_folder() / os.path.expanduser(folder) if folder else None


def _read(path: Path) -> _ConfigFile:
    try:
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=_ConfigFile)
    except (FileNotFoundError, NotADirectoryError):
        return _ConfigFile()
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise StokerError(
            f"Cannot use {path}: {error}. Correct it or remove it. "
            "Its keys are format (1), model, base_url, api_key, reasoning_effort, api and "
            "guides_folder."
        ) from error
