import pytest

from stoker.advisor.agent.briefing import brief_message
from stoker.advisor.agent.builtin.intent import measurement_for
from stoker.advisor.agent.messages import Message, read_attachment
from stoker.tools.errors import UsageError

URL = "kafka://a:9092,[::1]:9092/clicks"


@pytest.mark.parametrize(
    ("question", "url", "group"),
    [
        (f"Is {URL} fast enough?", URL, None),
        (f"why does group trainers lag on {URL}?", URL, "trainers"),
        (f"My consumer group is falling behind on `{URL}`", URL, None),
        (f"check {URL} --group ml.v2.", URL, "ml.v2"),
        (f"the group lags on {URL}, its group.id is 'training'", URL, "training"),
        ("how fast is grpc://dispatcher:5050?", "grpc://dispatcher:5050", None),
    ],
)
def test_a_named_stream_is_measured_once_approved(question, url, group):
    call = measurement_for(Message(question, []), "run-1")
    assert (call.arguments.url, call.arguments.group, call.arguments.job) == (url, group, "run-1")
    assert url in call.approval
    assert ("No group is joined" in call.approval) == url.startswith("kafka")


def test_a_command_that_holds_a_url_is_run():
    call = measurement_for(Message(f"profile `python train.py --source {URL}`", []))
    assert call.capability.name == "run"


def test_attached_properties_are_used_and_their_secrets_kept_from_the_model(tmp_path):
    path = tmp_path / "client.properties"
    path.write_text("security.protocol SASL_SSL\nsasl.username me\nsasl.password sesame\n")
    message = Message(f"measure {URL}", [read_attachment(str(path))])

    call = measurement_for(message)
    assert call.arguments.properties == str(path)
    assert str(path) in call.approval
    assert "SASL_SSL" in brief_message(message, [])
    assert "sesame" not in brief_message(message, [])


def test_credentials_in_a_url_never_reach_an_approval():
    with pytest.raises(UsageError, match="--properties") as refusal:
        measurement_for(Message("measure kafka://me:sesame@a:9092/clicks", []))
    assert "sesame" not in str(refusal.value)
