"""`stoker mcp`: the capabilities, served to a coding agent."""

from pathlib import Path

SKILL = Path(__file__).with_name("skills") / "stoker" / "SKILL.md"
