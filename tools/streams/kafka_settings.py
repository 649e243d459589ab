"""Reads Kafka settings from a topic's URL, a job's code and a client properties file.

Of a file, in Java's style or librdkafka's, only the keys that say how to connect are handed on, so
nothing in it can make Stoker join a group, commit or log. Importing this needs no Kafka library.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stoker.tools.errors import StokerError, UsageError
from stoker.tools.evidence.streams import ClientSetting

_DEFAULT_PORT = 9092
_BROKER = re.compile(r"(\[[0-9a-f:.]+(?:%\w+)?\]|[\w.-]{1,253})(?::(\d{1,5}))?", re.I | re.ASCII)
_TOPIC = re.compile(r"(?!\.\.?$)[\w.-]{1,249}", re.ASCII)

POLL_INTERVAL = "max.poll.interval.ms"
_NAMES = (
    POLL_INTERVAL, "max.partition.fetch.bytes", "fetch.max.bytes", "fetch.min.bytes",
    "fetch.wait.max.ms", "fetch.queue.backoff.ms", "queued.min.messages",
    "queued.max.messages.kbytes", "max.poll.records",
)  # fmt: skip
_ALIASES = {
    "fetch.message.max.bytes": "max.partition.fetch.bytes",
    "fetch.max.wait.ms": "fetch.wait.max.ms",
}
_MAX_SOURCE_BYTES = 1_000_000

_MAX_BYTES = 1_000_000
_MAX_NAMED_KEYS = 12
_CONNECTION_KEY = re.compile(
    r"security\.protocol|client\.(id|rack)|isolation\.level|broker\.address\.family"
    r"|enable\.(ssl\.certificate\.verification|sasl\.oauthbearer\.unsecure\.jwt)"
    r"|(ssl|https)\.(ca|certificate|key|keystore|crl)\.(location|pem|password)"
    r"|ssl\.(endpoint\.identification\.algorithm|providers)"
    r"|sasl\.(mechanisms?|username|password|kerberos\.(service\.name|principal|keytab))"
    r"|sasl\.oauthbearer\.(config|method|scope|extensions|grant\.type|token\.endpoint\.url"
    r"|client\.[a-z.]+|assertion\.[a-z.]+)"
)
_SECRET_KEY = re.compile(r"(password|passphrase|secret|username|key\.pem|config)$")
# As Spring, Spark and Kafka Connect write the same keys.
_PREFIX = re.compile(r"^(spring\.)?(kafka\.)?(consumer\.)?(properties\.)?")
_LIBRDKAFKA_ONLY = re.compile(
    r"^[ \t]*(sasl\.(username|password)|ssl\.(ca|key|certificate)\.location)\b", re.MULTILINE
)
# Any other "key" may be a piece of a secret that strayed onto its own line.
_NAMEABLE_KEY = re.compile(r"[a-z]{2,20}(\.[a-z]{2,20}){1,7}")
_NOT_TEXT = re.compile("[\x00-\x08\ud800-\udfff\ufffd]")
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_PLACEHOLDER = re.compile(r"\$\{[\w.:/-]+\}")

_JAAS_OPTION = re.compile(
    r"""(\w+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s;"']+))"""
)
_PASSWORD_OPTIONS = {"username": "sasl.username", "password": "sasl.password"}
# For each login module, the keys that its options become.
_LOGIN_MODULES = {
    "PlainLoginModule": _PASSWORD_OPTIONS,
    "ScramLoginModule": _PASSWORD_OPTIONS,
    "Krb5LoginModule": {"principal": "sasl.kerberos.principal", "keyTab": "sasl.kerberos.keytab"},
    "OAuthBearerLoginModule": {
        "clientId": "sasl.oauthbearer.client.id",
        "clientSecret": "sasl.oauthbearer.client.secret",
        "scope": "sasl.oauthbearer.scope",
    },
}
_INLINE_PEMS = {
    "ssl.truststore.certificates": "ssl.ca.pem",
    "ssl.keystore.certificate.chain": "ssl.certificate.pem",
    "ssl.keystore.key": "ssl.key.pem",
}
_JKS_MAGICS = (b"\xfe\xed\xfe\xed", b"\xce\xce\xce\xce")
_HOSTNAME_CHECK = "ssl.endpoint.identification.algorithm"


@dataclass(frozen=True)
class Address:
    brokers: str
    topic: str

    @property
    def url(self) -> str:
        return f"kafka://{self.brokers}/{self.topic}"


def parse_address(url: str) -> Address:
    """Returns a URL's brokers and topic. No error repeats the URL, which may hold a password."""
    rest = url.strip().partition("://")[2]
    if "@" in rest or "?" in rest:
        raise UsageError(
            "Credentials and options do not go in the URL, which shell histories and reports keep. "
            "Put them in a client properties file, and give it with --properties FILE."
        )
    brokers, _, topic = rest.removesuffix("/").partition("/")
    listed = ",".join(dict.fromkeys(map(_broker, brokers.split(","))))
    if not _TOPIC.fullmatch(topic):
        raise UsageError(
            "End the URL with one topic, as in kafka://HOST:PORT/TOPIC. Its name has up to 249 "
            "letters, digits, dots, hyphens and underscores."
        )
    return Address(listed, topic)


def _broker(text: str) -> str:
    match = _BROKER.fullmatch(text.strip())
    if not match or not 0 < (port := int(match[2] or _DEFAULT_PORT)) < 2**16:
        raise UsageError(
            "Name each broker as HOST:PORT, with a port from 1 to 65535, commas between brokers "
            "and IPv6 in brackets: kafka://a:9092,[::1]:9092/TOPIC."
        )
    return f"{match[1]}:{port}"


def setting_name(key: str) -> str | None:
    """Returns a known setting's usual name, also for an alias or kafka-python's underscores."""
    name = key.replace("_", ".")
    return name if name in _NAMES else _ALIASES.get(name)


def settings_in_code(files: Iterable[str]) -> list[ClientSetting]:
    """Finds settings by parsing the files. One that has gone, or is no Python, gives nothing."""
    found = []
    for path in map(Path, files):
        try:
            if not path.is_file() or path.stat().st_size > _MAX_SOURCE_BYTES:
                continue
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
        constants = _constants(tree)
        for key, value in _pairs(tree):
            if name := setting_name(key):
                origin = f"{path.name}:{value.lineno}"
                number = _number(value, constants)
                found.append(ClientSetting(name=name, value=number, origin=origin))
    return found


def _pairs(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(tree):
        match node:
            case ast.keyword(arg=str(key)):
                yield key, node.value
            case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value=str(key)))]):
                yield key, node.value
            case ast.Dict():
                for name, value in zip(node.keys, node.values, strict=True):
                    if isinstance(name, ast.Constant) and isinstance(name.value, str):
                        yield name.value, value


def _constants(tree: ast.Module) -> dict[str, int | None]:
    """Returns the value of each name that the file binds just once, at its top level."""
    bindings = Counter(
        node.arg if isinstance(node, ast.arg) else node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.arg)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )
    constants: dict[str, int | None] = {}
    for node in tree.body:
        match node:
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                if node.value and bindings[name] == 1:
                    constants[name] = _number(node.value, constants)
    return constants


def _number(node: ast.expr, constants: dict[str, int | None]) -> int | None:
    match node:
        case ast.Name(name):
            return constants.get(name)
        case ast.Constant(value=int(number)):
            return number
        case ast.Constant(value=str(text)) if text.isdecimal():
            return int(text)
        case ast.BinOp(op=ast.Mult()):
            left, right = _number(node.left, constants), _number(node.right, constants)
            return None if left is None or right is None else left * right
    return None


@dataclass(frozen=True)
class Properties:
    connection: dict[str, str] = field(default_factory=dict, repr=False)
    # They describe the job's consumer, and are not applied to Stoker's.
    settings: list[ClientSetting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def without_secrets(self, text: str) -> str:
        """Returns what a library or a broker said, with this file's secrets redacted."""
        secrets = [value for key, value in self.connection.items() if _SECRET_KEY.search(key)]
        for secret in sorted(secrets, key=len, reverse=True):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "[redacted]", text)
        return text


def read_properties(name: str) -> Properties:
    path = Path(name).expanduser()
    given = {_PREFIX.sub("", key): value.strip() for key, value in _parse(path).items()}
    if given.get("security.protocol", "SSL").upper() not in _PROTOCOLS:
        raise StokerError(
            f"security.protocol in {path.name} must be one of {', '.join(_PROTOCOLS)}. Values "
            "take no quotes, and no comment after them."
        )
    for key in given.keys() & {"sasl.mechanism", "sasl.mechanisms"}:
        given[key] = given[key].upper()
    values = _translate_java(given, path.name)
    connection = {k: v for k, v in values.items() if v and _CONNECTION_KEY.fullmatch(k)}
    for key, value in connection.items():
        if _NOT_TEXT.search(value):
            raise StokerError(f"{key} in {path.name} is not plain text. Save the file as UTF-8.")
        if _PLACEHOLDER.fullmatch(value):
            raise StokerError(f"{key} in {path.name} is a placeholder. Write the value itself.")
    settings = [
        ClientSetting(
            name=known,
            value=int(value) if re.fullmatch("[0-9]{1,12}", value) else None,
            origin=path.name,
        )
        for key, value in values.items()
        if (known := setting_name(key))
    ]
    others = [key for key in values if not (_CONNECTION_KEY.fullmatch(key) or setting_name(key))]
    named = [key for key in others if values[key] and _NAMEABLE_KEY.fullmatch(key)]
    if not (connection or settings or named):
        raise StokerError(f"{path} holds no Kafka settings. Each is a line of key=value.")
    named = named[:_MAX_NAMED_KEYS]
    if unnamed := len(others) - len(named):
        named.append(f"{unnamed} more" if named else f"{unnamed} of its lines")
    note = f"Stoker connects without these from {path.name}: {', '.join(named)}."
    return Properties(connection, settings, [note] if others else [])


def _parse(path: Path) -> dict[str, str]:
    import javaproperties

    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise StokerError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _MAX_BYTES:
        raise StokerError(f"{path} is over 1 MB, so it is no client properties file.")
    text = content.decode(json.detect_encoding(content), "replace")
    if _LIBRDKAFKA_ONLY.search(text):  # there a backslash is an ordinary character
        text = re.sub(r"\\(?![\r\n])", r"\\\\", text)
    try:
        return javaproperties.loads(text)
    except javaproperties.InvalidUEscapeError:
        raise StokerError(
            f"{path.name} has a \\u that is no Unicode escape. Write a backslash as \\\\."
        ) from None


def _translate_java(given: dict[str, str], file_name: str) -> dict[str, str]:
    """Respells Java's security settings for librdkafka. If a file has both, librdkafka's stand."""
    values = dict(given)
    protocol = values.get("security.protocol", "").upper()
    translated: dict[str, str] = {}
    if jaas := values.pop("sasl.jaas.config", None):
        translated |= _login(jaas, file_name)
    if not protocol and (jaas or "sasl.password" in values):
        raise StokerError(
            f"{file_name} has credentials but no security.protocol, so they would not be used. "
            "Add security.protocol=SASL_SSL, or SASL_PLAINTEXT for brokers without TLS."
        )
    if "sasl.oauthbearer.token.endpoint.url" in values:
        translated["sasl.oauthbearer.method"] = "oidc"
    if values.get(_HOSTNAME_CHECK) == "":
        values[_HOSTNAME_CHECK] = "none"
    for java, ours in _INLINE_PEMS.items():
        if pem := values.pop(java, None):
            translated[ours] = _with_line_breaks(pem)
    if protocol.endswith("SSL"):
        translated |= _trust_store(values, file_name) | _key_store(values, file_name)
    else:
        values = {key: value for key, value in values.items() if not key.startswith("ssl.")}
    return translated | values


def _login(jaas: str, file_name: str) -> dict[str, str]:
    keys = _LOGIN_MODULES.get(jaas.split()[0].rpartition(".")[2])
    if keys is None:
        raise StokerError(
            f"The login module in {file_name}'s sasl.jaas.config runs only in Java. "
            "Use PLAIN, SCRAM, OAUTHBEARER with a token endpoint, or a client certificate."
        )
    options = {
        name: re.sub(r"\\(.)", r"\1", double or single or bare)
        for name, double, single, bare in _JAAS_OPTION.findall(jaas)
    }
    if keys is _PASSWORD_OPTIONS and not all(map(options.get, keys)):
        raise StokerError(
            f'sasl.jaas.config in {file_name} lacks username="..." or password="...". '
            "If it has several lines, each but the last must end in a backslash."
        )
    login = {keys[name]: value for name, value in options.items() if name in keys}
    extensions = [f"{n[10:]}={v}" for n, v in options.items() if n.startswith("extension_")]
    return login | {"sasl.oauthbearer.extensions": ",".join(extensions)}


def _with_line_breaks(pem: str) -> str:
    """Restores the line breaks that continuation lines lose, and OpenSSL needs."""
    parts = re.split(r"(-----[A-Z ]+-----)", pem)
    lines = (part if part.startswith("-----") else "\n".join(part.split()) for part in parts)
    return "\n".join(filter(None, lines)) + "\n"


def _trust_store(values: dict[str, str], file_name: str) -> dict[str, str]:
    if not values.get("ssl.truststore.location") or "ssl.ca.location" in values:
        return {}
    store = values.pop("ssl.truststore.location")
    if _store_format(store, values.pop("ssl.truststore.type", "")) != "PEM":
        raise StokerError(
            f"The trust store in {file_name} is JKS or PKCS#12, which only Java reads. Export it "
            "with `keytool -list -rfc -keystore STORE > ca.pem`, and set ssl.ca.location=ca.pem."
        )
    return {"ssl.ca.location": store}


def _key_store(values: dict[str, str], file_name: str) -> dict[str, str]:
    if not (store := values.pop("ssl.keystore.location", "")) or "ssl.key.location" in values:
        return {}
    kind = _store_format(store, values.pop("ssl.keystore.type", ""))
    if kind == "JKS":
        raise StokerError(
            f"The key store in {file_name} is JKS, which only Java reads. Convert it with `keytool "
            "-importkeystore -srckeystore STORE -destkeystore client.p12 -deststoretype PKCS12`, "
            "and set ssl.keystore.location=client.p12."
        )
    if kind == "PEM":
        return {"ssl.key.location": store, "ssl.certificate.location": store}
    return {"ssl.keystore.location": store}


def _store_format(store: str, declared: str) -> str:
    """Tells a store's format by its content: since Java 9, many a .jks file is PKCS#12."""
    try:
        with Path(store).open("rb") as file:
            start = file.read(4096)
    except (OSError, ValueError):
        return declared.upper() or Path(store).suffix[1:].upper().replace("CRT", "PEM")
    return "JKS" if start.startswith(_JKS_MAGICS) else "PEM" if b"-----BEGIN" in start else "PKCS12"
