"""The `stoker` command and its grammar. It imports little before parsing, to answer quickly."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence

from stoker.advisor.capabilities.arguments import add_arguments, arranged, usage
from stoker.advisor.capabilities.catalog import CAPABILITIES
from stoker.advisor.report.text import printable
from stoker.tools.errors import StokerError, UsageError, require

_STATUSES = "Exit status: 0 done, 1 failed, 2 misuse, 130 interrupted."
_JOB_STATUS = (
    "The job keeps standard output, and the report goes to standard error. "
    "The exit status is the job's, or 0 if a limit ended it; 1 if only --max-input-wait fails."
)


def main(argv: Sequence[str] | None = None) -> int:
    # Readers build many small objects and no cycles, and collecting took a fifth of their time.
    gc.set_threshold(50_000)
    options = parse(argv)
    if options.version:
        from importlib.metadata import version

        print(f"stoker {version('stoker')}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every locale has the charts' characters
    try:
        if options.serves_mcp:
            return _serve_mcp(options)
        if options.capability is None and options.question is None:
            from stoker.advisor.cli.chat import chat

            return chat(options.conversation)
        if options.conversation is not False:
            raise UsageError("-c and --resume open the chat, and take no command.")
        from stoker.advisor.cli.commands import execute

        return execute(options)
    except StokerError as error:
        print(f"stoker: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `stoker runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _serve_mcp(options: argparse.Namespace) -> int:
    import asyncio

    from stoker.advisor import mcp

    if options.skill:
        print(mcp.SKILL.read_text(), end="")
        return 0
    require("`stoker mcp`", "mcp", extra="mcp")
    from stoker.advisor.mcp.server import serve

    asyncio.run(serve(options.yes))
    return 0


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, argv = build_parser(), sys.argv[1:] if argv is None else argv
    if named := next((each for each in CAPABILITIES if each.name in argv[:1]), None):
        argv = [named.name, *arranged(named, argv[1:])]
    options, extra = parser.parse_known_args(argv)
    takes_patterns = options.capability and options.capability.takes_pattern
    if extra and takes_patterns and all(map(os.path.lexists, extra)):
        parser.error(
            f"this command takes one path, and got {len(extra) + 1}. "
            "Give their folder, or put the pattern in quotes."
        )
    return parser.parse_args(argv) if extra else options


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker",
        description="Finds out why a training job's GPUs wait. With no command, opens the chat.",
        epilog="Start with: stoker run -- python train.py",
    )
    parser.add_argument(
        "-c",
        "--continue",
        dest="conversation",
        action="store_true",
        help="continue the last conversation",
    )
    parser.add_argument(
        "--resume",
        dest="conversation",
        nargs="?",
        const="",
        metavar="ID",
        help="reopen a conversation, or pick one",
    )
    parser.add_argument("--version", action="store_true", help="show Stoker's version and exit")
    parser.set_defaults(capability=None, question=None, serves_mcp=False)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    ask = _add_command(commands, "ask", "Ask one question, without the chat's screen.")
    ask.add_argument(
        "question", nargs="+", metavar="QUESTION", help="what you would type in the chat"
    )
    ask.add_argument(
        "--attach",
        action="append",
        default=[],
        metavar="PATH",
        help="a file to read; repeat it for more",
    )
    ask.add_argument("--yes", action="store_true", help="approve whatever needs approval")

    summary = "Serve Stoker's tools to a coding agent, over MCP on standard input and output."
    mcp = commands.add_parser("mcp", help=summary, description=summary)
    mcp.add_argument("--yes", action="store_true", help="approve whatever needs approval")
    mcp.add_argument("--skill", action="store_true", help="print SKILL.md for the agent, and exit")
    mcp.set_defaults(serves_mcp=True)

    for capability in CAPABILITIES:
        group, _, name = capability.name.rpartition(" ")
        siblings = commands
        if group:
            parent = commands.add_parser(group, help=f"{name}: {capability.summary}")
            siblings = parent.add_subparsers(required=True, metavar=name)
        command = _add_command(siblings, name, capability.summary, capability.wraps_job)
        command.set_defaults(capability=capability)
        add_arguments(command, capability)
        if capability.has_csv:
            command.add_argument("--csv", metavar="FILE", help="write its rows as CSV")
        command.usage = usage(capability)
    return parser


def _add_command(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]",
    name: str,
    summary: str,
    wraps_job: bool = False,
) -> argparse.ArgumentParser:
    epilog = _JOB_STATUS if wraps_job else _STATUSES
    parser = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
    files = parser.add_argument_group("report" if wraps_job else "report (- is standard output)")
    files.add_argument("--full", action="store_true", help="print all of it, not its short form")
    files.add_argument("--json", metavar="FILE", help="write it as JSON")
    files.add_argument("--markdown", metavar="FILE", help="write it as Markdown")
    files.add_argument("--html", metavar="FILE", help="write it as one page with charts")
    return parser


if __name__ == "__main__":
    sys.exit(main())
