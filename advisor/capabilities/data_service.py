"""`stoker stream grpc://HOST:PORT`: what a tf.data service delivers."""

from stoker.advisor.capabilities.base import Context, Progress
from stoker.advisor.capabilities.catalog.streams import StreamArguments
from stoker.advisor.report import saved
from stoker.advisor.report.schema import Report
from stoker.advisor.storage.demand import has_timed_steps, measured_job
from stoker.advisor.streams.service import judge_service, with_demand
from stoker.tools.errors import UsageError
from stoker.tools.streams.service import measure_service

_USED = ("url", "seconds", "job")


def measure(arguments: StreamArguments, context: Context) -> Report:
    plain = StreamArguments(url=arguments.url)
    for name in arguments.__struct_fields__:
        if name not in _USED and getattr(arguments, name) != getattr(plain, name):
            option = name.replace("_", "-")
            raise UsageError(
                f"--{option} is for Kafka. A tf.data service takes --seconds and --job."
            )
    run = saved.open_report(arguments.job, has_timed_steps) if arguments.job else None
    job = measured_job(run, arguments.job or "") if run else None
    evidence = measure_service(
        arguments.url,
        arguments.seconds,
        lambda text: context.progress(Progress(text)),
        context.cancelled,
    )
    report = judge_service(evidence, arguments.url)
    if run is None or job is None:
        return report
    training = (loader.settings for loader in run.loaders if loader.role == "training")
    return with_demand(report, evidence, job, next(training, {}))
