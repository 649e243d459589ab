"""`stoker stream`: measure a Kafka topic or a tf.data service."""

from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.advisor.capabilities.base import Context, NewRun, flag
from stoker.advisor.capabilities.catalog.data import StreamArguments
from stoker.advisor.diagnosis.profile import JobProfile
from stoker.advisor.folders import data_folder
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Report
from stoker.advisor.storage.demand import has_timed_steps, measured_job
from stoker.advisor.streams.kafka_job import ConsumingJob, consuming_job
from stoker.advisor.streams.kafka_report import kafka_report
from stoker.advisor.streams.service import judge_service, with_demand
from stoker.tools.errors import StokerError, UsageError, require
from stoker.tools.evidence.streams import ClientSetting
from stoker.tools.streams.kafka_settings import (
    Properties,
    parse_address,
    read_properties,
    settings_in_code,
)

_MAX_SOURCE_FILES = 50
_SERVICE_ARGUMENTS = ("url", "seconds", "job")


def measure(arguments: StreamArguments, context: Context) -> NewRun:
    match arguments.url.partition("://")[0].lower():
        case "kafka":
            return NewRun(_measure_kafka(arguments, context))
        case "grpc":
            return NewRun(_measure_service(arguments, context))
    raise UsageError("Name a stream as kafka://HOST:PORT/TOPIC or grpc://HOST:PORT.")


def _measure_kafka(arguments: StreamArguments, context: Context) -> Report:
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
        context.say(text)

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


def _measure_service(arguments: StreamArguments, context: Context) -> Report:
    from stoker.tools.streams.service import measure_service  # gRPC is slow to import

    plain = StreamArguments(url=arguments.url)
    for name in arguments.__struct_fields__:
        if name not in _SERVICE_ARGUMENTS and getattr(arguments, name) != getattr(plain, name):
            raise UsageError(
                f"{flag(name)} is for Kafka. A tf.data service takes --seconds and --job."
            )
    run = saved.open_report(arguments.job, has_timed_steps) if arguments.job else None
    job = measured_job(run, arguments.job or "") if run else None
    evidence = measure_service(
        arguments.url,
        arguments.seconds,
        context.say,
        context.cancelled,
    )
    report = judge_service(evidence, arguments.url)
    if run is None or job is None:
        return report
    training = (loader.settings for loader in run.loaders if loader.role == "training")
    return with_demand(report, evidence, job, next(training, {}))
