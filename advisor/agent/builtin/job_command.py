"""Finds the training command in a sentence, in English or Portuguese."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass

from stoker.advisor.agent import patterns

_MAX_LAUNCHER_WORDS = 60
_LAUNCHER = re.compile(
    r"(?:\S*/)?(?:python[\d.]*|torchrun|accelerate|deepspeed|srun|mpirun|mpiexec|horovodrun"
    r"|bash|sh|zsh|uv|poetry|pixi|pdm|conda|micromamba|env|taskset|numactl)"
)
# These need no script after them.
_TRAINER = re.compile(
    r"(?:\S*/)?(?:llamafactory-cli train|axolotl train|tune run|yolo (?:\w+ )?train|fairseq-train"
    r"|nnUNetv2_train)(?= )|make train[\w-]*"
)
_SCRIPT = re.compile(r"""["']?[^-=][^=]*\.(?:py|sh)["']?""")
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=.*")
_WORD = re.compile(r"""(?:(?<!\w)"[^"]*"|(?<!\w)'[^']*'|\S)+""")
_QUOTED = re.compile(r"""`+([^`]+)`+|(?<!\S)["“]([^"”]+)["”]|(?<!\S)'([^']+)'""")
_SHELL_OPERATOR = re.compile(r"&&?|\|\|?|;|[12&]?>.*|<")
_SHELL_SETUP = re.compile(r"(?<!\S)(?:(?:cd|source|export|conda activate) [^&;`]+&& *)+$")


@dataclass(frozen=True)
class JobCommand:
    command: str
    cwd: str = "."


def find_command(sentence: str) -> JobCommand | None:
    for match in _QUOTED.finditer(sentence):
        quoted = next(group for group in match.groups() if group).strip().removeprefix("$ ")
        # A quoted command after a launcher is that launcher's argument: bash -c "...".
        is_argument = sentence[: match.start()].rstrip().endswith(" -c")
        if not is_argument and " " in quoted and (found := _search(quoted, exact=True)):
            return _with_folder(found, sentence[: match.start()] + sentence[match.end() :])
    found = _search(sentence.replace("`", ""), exact=False)
    return found and _with_folder(found, sentence.replace(found.command, ""))


def command_for_script(path: str) -> str:
    return f"{_interpreter(path)} {shlex.quote(path)}"


def _interpreter(script: str) -> str:
    if script.endswith(".sh"):
        return "bash"
    return "python" if shutil.which("python") else "python3"


def _search(text: str, exact: bool) -> JobCommand | None:
    """Returns the first command in the text. With `exact`, the user marked where it ends."""
    matches = list(_WORD.finditer(text))
    words = [match[0] for match in matches]
    for start, match in enumerate(matches):
        program = start
        while program < len(words) - 1 and _ASSIGNMENT.fullmatch(words[program]):
            program += 1
        head = _head_length(words[program:])
        if head is None:
            continue
        rest = words[program + head :]
        count = _exact_length(rest) if exact else _arguments_length(rest, alone=start == 0)
        command = words[start : program + head + count]
        if not exact:
            command[-1] = _unpunctuated(command[-1])
        script = command[program - start]
        if _SCRIPT.fullmatch(script) and not _is_executable(script):
            command.insert(program - start, _interpreter(script))
        return _after_setup(text[: match.start()], " ".join(command))
    return None


def _head_length(words: list[str]) -> int | None:
    """Returns the count of words up to and including the script, if a command starts here."""
    first = _unpunctuated(words[0])
    if trainer := _TRAINER.match(" ".join(words[:4])):
        return len(trainer[0].split())
    if not _LAUNCHER.fullmatch(first):
        if _SCRIPT.fullmatch(first):
            found = first.startswith("./") or os.path.isfile(os.path.expanduser(first))
        else:
            found = first.startswith("./") and _is_executable(first)
        return 1 if found else None
    for index, word in enumerate(words[1:_MAX_LAUNCHER_WORDS], 1):
        before, bare = words[index - 1], _unpunctuated(word)
        is_module = before in ("-m", "--module") and not bare.startswith("torch.distributed.")
        is_code = before == "-c" and word[0] in "\"'"
        if _SCRIPT.fullmatch(bare) or is_module or is_code:
            return index + 1
        is_prose = word != "run" and not before.startswith("-") and _is_prose(word)
        if is_prose or before != _unpunctuated(before):
            break
    return None


def _exact_length(words: list[str]) -> int:
    return next((i for i, word in enumerate(words) if _SHELL_OPERATOR.fullmatch(word)), len(words))


def _arguments_length(words: list[str], alone: bool) -> int:
    """Returns how many of the words after the script are its arguments."""
    words = words[: _exact_length(words)]
    certain = 0
    for index, word in enumerate(words):
        bare = _unpunctuated(word)
        following = words[index + 1] if index + 1 < len(words) else ""
        after_flag = index > 0 and re.fullmatch(r"--?[a-zA-Z][^=]*", words[index - 1])
        if patterns.VERBS.fullmatch(bare) and not (after_flag and following.startswith("--")):
            # "main.py fit is slow": the word before the verb still belongs to its subject.
            return index if index == certain + 1 and bare in ("is", "está", "takes") else certain
        ends_value = not following or following[0] == "-" or patterns.VERBS.fullmatch(following)
        if word[0] == "(" or (
            patterns.LINK_WORDS.fullmatch(bare) and not (after_flag and ends_value)
        ):
            return certain
        if after_flag or not bare.isalpha():
            certain = index + 1
        if bare != word:
            return certain
    return len(words) if alone else certain


def _after_setup(before: str, command: str) -> JobCommand:
    setup = _SHELL_SETUP.search(before)
    if setup is None:
        return JobCommand(command)
    if folder := re.fullmatch(r"cd (\S+) *&& *", setup[0]):
        return JobCommand(command, folder[1])
    return JobCommand(shlex.join(["bash", "-c", setup[0] + command]))


def _with_folder(found: JobCommand, prose: str) -> JobCommand:
    """Reads "in ~/project", unless the script is at hand and that folder is something else."""
    scripts = [word for word in found.command.split() if _SCRIPT.fullmatch(word)]
    if found.cwd == "." and not any(map(os.path.isfile, scripts)):
        for name in map(_unpunctuated, patterns.FOLDER.findall(prose)):
            if os.path.isdir(os.path.expanduser(name)):
                return JobCommand(found.command, name)
    return found


def _is_prose(word: str) -> bool:
    return bool(patterns.VERBS.fullmatch(word) or patterns.LINK_WORDS.fullmatch(word))


def _is_executable(word: str) -> bool:
    if "/" not in word or os.path.isdir(word):
        return False
    # A missing ./run.sh is left as written, for the launcher to report.
    return os.access(word, os.X_OK) or not os.path.exists(os.path.expanduser(word))


def _unpunctuated(word: str) -> str:
    return re.sub(r"""(?<=[\w"'/\]])[.,;:?!]+$""", "", word)
