import pytest

from stoker.tools.errors import StokerError, UsageError
from stoker.tools.streams.kafka_settings import parse_address, read_properties, settings_in_code

LOGIN = "org.apache.kafka.common.security.scram.ScramLoginModule required"
JAVA = f"""\
# Exported from the cluster's console
bootstrap.servers=elsewhere:9092
security.protocol : SASL_SSL
sasl.mechanism SCRAM-SHA-512
sasl.jaas.config={LOGIN} \\
    username='me' \\
    password="open; \\\\"sesame\\\\"";
ssl.endpoint.identification.algorithm=
group.id=train
enable.auto.commit=true
value.deserializer=org.apache.kafka.common.serialization.ByteArrayDeserializer
max.poll.interval.ms=60000
sesame
"""


def read(folder, text, encoding="utf-8"):
    path = folder / "client.properties"
    path.write_bytes(text.encode(encoding))
    return read_properties(str(path))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_java_file_gives_only_the_way_to_connect(tmp_path, encoding, newline):
    properties = read(tmp_path, JAVA.replace("\n", newline), encoding)
    assert properties.connection == {
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": "me",
        "sasl.password": 'open; "sesame"',
        "ssl.endpoint.identification.algorithm": "none",
    }
    assert [(s.name, s.value) for s in properties.settings] == [("max.poll.interval.ms", 60000)]
    assert "group.id, enable.auto.commit, value.deserializer, 1 more" in properties.notes[0]
    assert "sesame" not in repr(properties)


def test_a_librdkafka_file_keeps_its_backslashes(tmp_path):
    text = "security.protocol=sasl_plaintext\nsasl.password=a\\user=#1 \ndebug=all\n"
    assert read(tmp_path, text).connection == {
        "security.protocol": "sasl_plaintext",
        "sasl.password": "a\\user=#1",
    }


def test_a_key_store_is_told_by_its_content(tmp_path):
    store = tmp_path / "client.jks"
    text = f"security.protocol=SSL\nssl.keystore.location={store}\n"
    store.write_bytes(b"\x30\x82")
    assert read(tmp_path, text).connection["ssl.keystore.location"] == str(store)
    store.write_bytes(b"\xfe\xed\xfe\xed")
    with pytest.raises(StokerError, match="keytool -importkeystore"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("security.protocol=SSL\nssl.truststore.location=t.jks", "ssl.ca.location=ca.pem"),
        ("sasl.username=me\nsasl.password=sesame", "no security.protocol"),
        (f'sasl.jaas.config={LOGIN}\n username="me"\n password="sesame";', "backslash"),
        ("sasl.jaas.config=software.amazon.msk.auth.iam.IAMLoginModule required;", "only in Java"),
        ("security.protocol=SASL_SSL\nsasl.password=${file:/sesame:key}", "placeholder"),
        ("security.protocol=SSL\nssl.key.password=\\usesame", "Unicode escape"),
        ("security.protocol=SSL\nssl.key.password=ses\0ame", "not plain text"),
        ('security.protocol="SASL_SSL"\nsasl.password="sesame"', "no quotes"),
        ("sesame", "no Kafka settings"),
        pytest.param("#" * 1_000_001, "over 1 MB", id="large"),
    ],
)
def test_a_file_that_cannot_work_is_refused_without_its_secret(tmp_path, text, message):
    with pytest.raises(StokerError, match=message) as refusal:
        read(tmp_path, text)
    assert "sesame" not in str(refusal.value)


def test_several_brokers_and_ipv6():
    address = parse_address("KAFKA://a,b.example:1,[::1]:9093/my.topic-1/")
    assert address.url == "kafka://a:9092,b.example:1,[::1]:9093/my.topic-1"


@pytest.mark.parametrize(
    "rest",
    ["a:1", "/t", "a:0/t", "a:70000/t", "::1:9092/t", "a,/t", "a/t/u", "a/t?password=sesame"],
)
def test_a_bad_url_is_misuse(rest):
    with pytest.raises(UsageError) as refusal:
        parse_address(f"kafka://{rest}")
    assert "sesame" not in str(refusal.value)


def test_settings_are_found_in_code_and_not_in_comments(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        '# "fetch.min.bytes": 9\n'
        'settings = {"fetch.message.max.bytes": "512"}\n'
        'settings["fetch.min.bytes"] = options.least\n'
        "KafkaConsumer(max_poll_interval_ms=MINUTE_MS)\n"
        "SECOND_MS = 1000; MINUTE_MS: int = 60 * SECOND_MS; size = 1\n"
        "def make(size): return KafkaConsumer(fetch_max_bytes=size)\n"
    )
    found = settings_in_code([str(script), str(tmp_path / "gone.py")])
    assert {(each.name, each.value, each.origin) for each in found} == {
        ("max.partition.fetch.bytes", 512, "train.py:2"),
        ("fetch.min.bytes", None, "train.py:3"),
        ("max.poll.interval.ms", 60000, "train.py:4"),
        ("fetch.max.bytes", None, "train.py:6"),
    }
