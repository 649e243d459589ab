"""`stoker stream kafka://HOST:PORT/TOPIC`."""

from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.capabilities.catalog.streams import StreamArguments
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.folders import data_folder
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Report
from stoker.advisor.storage.demand import has_timed_steps
from stoker.advisor.streams.kafka_job import ConsumingJob, consuming_job
from stoker.advisor.streams.kafka_report import kafka_report
from stoker.tools.errors import StokerError, UsageError, require
from stoker.tools.evidence.streams import ClientSetting
from stoker.tools.streams.kafka_settings import (
    Properties,
    parse_address,
    read_properties,
    settings_in_code,
)

_MAX_SOURCE_FILES = 50


def measure(arguments: StreamArguments, context: Context) -> Report:
    address = parse_address(arguments.url)
    group = arguments.group
    if group is not None and not (group.strip() and group.isprintable()):
        raise UsageError("--group needs the name of a consumer group.")
    require("Measuring Kafka", "confluent_kafka", "javaproperties", extra="kafka")
    from stoker.tools.streams.kafka_watch import watch_topic

    properties = read_properties(arguments.properties) if arguments.properties else Properties()
    job, in_code = _load_job(arguments.job) if arguments.job else (None, [])

    def on_time(elapsed_s: float | None) -> None:
        text = f"Connecting to {address.brokers}"
        if elapsed_s is not None:
            text = f"Reading {address.topic}: {elapsed_s:.0f} of {arguments.seconds:g} s"
        context.progress(Progress(text))

    evidence = watch_topic(
        address, properties, group, arguments.seconds, on_time, context.cancelled
    )
    if evidence is None:
        return Report(command="stream", summary="Interrupted before the brokers answered.")
    report = kafka_report(evidence, job, [*properties.settings, *in_code])
    return msgspec.structs.replace(report, gaps=[*report.gaps, *properties.notes])


def _load_job(name: str) -> tuple[ConsumingJob, list[ClientSetting]]:
    report, profile = saved.open_report(name, has_timed_steps), None
    for folder in (Path(name).expanduser(), data_folder() / "runs" / Path(report.id or "").name):
        with suppress(StokerError):
            profile = profile or JobProfile(saved.read_evidence(folder))
    lines = [each.location for each in report.findings] + [each.location for each in report.loaders]
    files = [line.file for line in lines if line]
    if profile:
        recording = profile.evidence.recording
        processes = (*recording.trainers, *recording.workers)
        files += [frame.file for each in processes for frame in each.frames if frame.is_users]
    in_code = settings_in_code(list(dict.fromkeys(files))[:_MAX_SOURCE_FILES])
    return consuming_job(
        report.id if name == "last" and report.id else name, report, profile
    ), in_code
