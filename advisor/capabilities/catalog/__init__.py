"""Every capability, with its arguments."""

from importlib.metadata import entry_points
from typing import Any

from stoker.advisor.capabilities.base import Capability
from stoker.advisor.capabilities.catalog import code, data, files, jobs, platform, tuning

CAPABILITIES: tuple[Capability[Any], ...] = (
    *jobs.CAPABILITIES,
    *tuning.CAPABILITIES,
    *files.CAPABILITIES,
    *platform.CAPABILITIES,
    *data.CAPABILITIES,
    *files.LOOK_UPS,
    # `eval` joins here, since the advisor cannot import the package that scores it.
    *(point.load() for point in entry_points(group="stoker.capabilities")),
)
# What a model can call, in the chat and over MCP.
TOOLS: tuple[Capability[Any], ...] = (
    *(each for each in CAPABILITIES if each.tool),
    files.READ_GUIDE,
    *code.TOOLS,
)
