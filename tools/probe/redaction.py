"""Removes secrets from text. It is part of the probe, whose recordings quote the job's source."""

from __future__ import annotations

import os
import re

REDACTED = "[redacted]"
# Shorter values ("none", "EMPTY", "image") are ordinary words.
_MIN_SECRET_CHARS = 12

# Each must end the name: --max-tokens and tokenizer=bert are no secrets.
_SURE = (
    r"secret|password|passwd|passphrase|senha|(?<=_)(?-i:KEY|PASS|PWD|TOKEN)"
    r"|(?:api|access|secret|private|account|auth|client|license|encryption|signing|master"
    r"|wandb|kaggle|openai|anthropic|comet|aws)[_. -]?(?:key|token)"
)
# Code uses these for much else, so a value must be spelled out, or look random.
_LIKELY = (
    r"token|(?:(?<![a-z])|(?<=my)|(?<=db))(?:pass|pwd|pw)|(?-i:(?<=[a-z])Pass)|credential|creds"
)
_POSSIBLE = r"key|auth|credentials|cookie|signature"
_NAME = rf"(?P<name>(?P<sure>{_SURE})|(?P<likely>{_LIKELY})|{_POSSIBLE})(?:_?\d\d?)?"
# With these names, too, a value must look random.
_ORDINARY = re.compile(
    r"(?i)(?:pad|eos|bos|unk|sep|cls|mask|per|image|special|start|end|stop|next|num|class"
    r"|placeholder).token$|(?:forward|backward|first|second|single|low|high).?pass$"
    r"|(?:image|img|label|text|input|target|data|mask|cache|sort|index|metric|feature)s?.key$"
)
_PATH_IN_A_MESSAGE = re.compile(r"/[\w.-]*:\Z")
_QUOTED = r"""\\"[^\n]{1,200}?\\"|"(?:\\.|[^"\\\n])+"|"[^"\n]+"|'[^'\n]+'"""
_QUOTED = rf"""(?:"{{3}}|'{{3}})[^"']{{1,4000}}["']{{3}}|{_QUOTED}"""
_VALUE = rf"""(?P<value>[bfru]?(?:{_QUOTED})|["']?[^\s"'`&]+)"""
_STRING = rf"(?P<value>{_QUOTED})"
_CODE = re.compile(
    r"(?:None|True|False|true|false|null|str|int|bool|lambda|await|\(|\$\{?[A-Z_]+\}?)\W*$"
    r"|[A-Za-z_][A-Za-z_.]*[(\[]|[{\[]|(?:self|args|cfg|config|os|settings)\.[A-Za-z_]"
    r"|(?i:[a-z_.]*(?:key|token|secret|password))[,)]"
)
_RANDOM = re.compile(r"(?=.*\d\D+\d|.*[a-z].*[A-Z]|.*[A-Z].*[a-z])(?=.*\d)[\w+/=-]+")
# The forms in which a name is given its value.
_NAMED = (
    rf"""{_NAME}\\?["']?\]?(?:: ?[\w.\[\] |]{{1,30}}(?= ?= ?(?:["']|\[red)))?"""
    rf"""(?:[ \t]*(?::?=>?(?!=)|:(?=[ \t"'\\])|\.{{3,}})[ \t]*(?:\(\s*(?=["']))?){_VALUE}""",
    rf"(?P<flag>(?<![\w-])--[\w.-]{{0,40}}?){_NAME}(?:[ \t]+(?:\\\n\s*)?|=)(?!-){_VALUE}",
    rf"""(?P<flag>["']--[\w.-]{{0,40}}?){_NAME}["'],\s*(?!["']-){_STRING}""",
    rf"""\(\s*(?:["']-\w["'], )?["'][\w.-]{{0,40}}?{_NAME}["'],\s*"""
    rf"""(?:[^()]{{0,200}}?default ?= ?)?(?!["']-){_STRING}""",
    rf"{_NAME}(?:: [\w\[\] |]{{1,30}})? = [^\n]{{0,80}}?(?: or |Secret\w*\(|default=){_STRING}",
    rf"""{_NAME}["']?,?\s+["']?value["']?: *{_VALUE}""",
    rf"\b(?-i:ENV|ARG|setenv|(?<=%)env|configure set) +\w{{0,40}}?{_NAME} +{_VALUE}",
    rf"{_NAME}(?:>| *[|│] +)(?P<value>[^\s<|│]+)(?=</| *[|│])",
)
# In a Kafka properties file, a value runs to the end of its line, and on after a backslash.
_PROPERTY = (
    r"^[ \t#!\ufeff]{0,40}[\w.-]{0,80}?\b(?:sasl|ssl|auth)\.[\w.]{0,60}?"
    r"(?:password|passphrase|secret|config|user\.info|key\.pem|keystore\.key)"
)
_REST_OF_PROPERTY = r"(?P<value>(?:\\[ \t]*\r?\n|[^\r\n])+)"
# What is a secret by its place or its shape.
_PLACED = (
    rf"{_PROPERTY}[ \t]*[=:][ \t]*{_REST_OF_PROPERTY}",
    # A space separates too, but "sasl.password is refused" is a sentence.
    rf"{_PROPERTY}[ \t]+(?![ \t=:]|(?:is|was|has|does|in|and|or) ){_REST_OF_PROPERTY}",
    r"(?P<value>-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\]*(?:-----END [A-Z ]+-----)?)",
    r"""://[^\s/:@]{0,100}:(?!\d{1,5}/)(?P<value>[^\s"']{1,200})(?=@)""",
    r"\bhttps?://(?P<value>[\w-]{20,200})(?=@)",
    r"\bcurl [^\n]{0,200}?(?:-u|--user) ?[\"']?[^\s:]{1,100}:(?P<value>[^\s\"']+)",
    r"\b(?:(?:sshpass|mysql|docker login) [^\n]{0,100}?(?<= )(?-i:-p) ?|redis-cli [^\n]{0,100}?"
    r"(?<= )-a |wandb login (?:--\w+ )*(?=\w{20}))(?P<value>\S+)",
    r"(?:\blogin \S+\s+|^[ \t]*)password[ \t]+(?P<value>[^\s=:]\S*)(?=[ \t\r]*$| account )",
    rf"""(?:auth(?: ?= ?)?\(|login\(|\w, (?:{_SURE}) =)\s*["'][^"'\n]*["'],\s*{_STRING}""",
    rf"\blogin\({_STRING}(?=\))",
    rf"(?:password|passphrase|senha|secret|api.?key) (?:[=!]=|is|é) {_STRING}",
    r"(?:password|passphrase|senha|api.?key) (?:is|é):? (?P<value>(?=\S*\d)[^\s\"']{6,200})",
    r"""(?:api_?key|password|secret)s["']? ?[=:] ?\[\s*(?P<value>["'][^\]]{1,2000})""",
    # A longer name, such as API_KEY_PROD, whose value is no word, name or number.
    rf"""(?:{_SURE})[_.][\w.]{{1,60}}["']?\]? ?[=:] ?["']?(?-i:(?![a-z_]+\b|[A-Z_]+\b|\d+\b))"""
    r"(?P<value>\w[\w+/=-]{9,})(?![\w(\[.])",
    r"(?:\bBearer |\bAuthorization[\"']?(?::|\] =) [\"']?\w{1,10} )"
    r"(?!authori)(?P<value>[\w.~+/=-]{12,})",
    r"(?:[?&]sig|[?&]signature|x-(?:amz|goog)-(?:signature|credential))=(?P<value>[^\s&\"'`]+)",
    r"(?:hooks\.slack\.com/services|/api/webhooks)/(?P<value>[\w/-]+)",
    r"\b(?P<value>(?:sk-(?=[\w-]{0,60}\d)|glpat-|xox[abp]-|github_pat_|wandb_v1_)[\w-]{16,}"
    r"|(?:hf_|gh[opsu]_)[a-z0-9]{20,}|(?-i:(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35})\b"
    r"|eyJ[\w-]{8,500}\.[\w-]{8,}\.[\w-]{8,})",
)
_SECRET_VARIABLE = re.compile(rf"(?i)(?:{_SURE}|token)$")


def redact(text: str, variables: list[str] | None = None) -> str:
    """Return the text with as many lines, and no secret. `variables` are `secret_variables()`."""
    for value in secret_variables() if variables is None else variables:
        text = text.replace(value, REDACTED)
    has_name = re.search(_NAME, text, flags=re.IGNORECASE)
    for pattern in _PLACED + _NAMED if has_name else _PLACED:
        text = re.sub(pattern, _without_value, text, flags=re.IGNORECASE | re.MULTILINE)
    return text


def secret_variables() -> list[str]:
    """Return the values of the environment's secrets."""
    values = (os.getenv(name, "") for name in os.environ if _SECRET_VARIABLE.search(name))
    return [value for value in values if len(value) >= _MIN_SECRET_CHARS]


def _without_value(match: re.Match[str]) -> str:
    start, end = match.span("value")
    if "name" in match.re.groupindex:
        if not _is_secret(match):
            return match[0]
        if match["value"][0] not in "\"'\\":  # the code that follows it stays
            end = start + len(re.sub(r"[,)\]}]+$", "", match["value"]))
    blank = REDACTED + "\n" * match["value"].count("\n")
    return match.string[match.start() : start] + blank + match.string[end : match.end()]


def _is_secret(match: re.Match[str]) -> bool:
    value, name_end = match["value"], match.end("name")
    before = match.string[max(match.start("value") - 60, 0) : match.start("value")]
    if _CODE.match(value) or before.endswith(f".{value} = "):  # self.password = password
        return False
    if _PATH_IN_A_MESSAGE.search(match.string, max(name_end - 60, 0), name_end + 1):
        return False
    word = value.strip("\\\"',;)]}")
    is_spelled_out = value[-1] in "\"'" or "flag" in match.re.groupindex
    if _ORDINARY.search(match.string, max(name_end - 20, 0), name_end):
        return len(word) >= _MIN_SECRET_CHARS and _RANDOM.fullmatch(word) is not None
    if match["sure"] or (match["likely"] and is_spelled_out and word[:1] not in "<["):
        return True
    least_chars = _MIN_SECRET_CHARS // 2 if match["likely"] else _MIN_SECRET_CHARS
    is_identifier = re.fullmatch(r"[a-z_.\[\]]*\d*|\W.*", word) is not None
    looks_random = not is_identifier if match["likely"] else _RANDOM.fullmatch(word) is not None
    return len(word) >= least_chars and looks_random
