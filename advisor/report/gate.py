"""The check behind `--max-input-wait`."""

from msgspec.structs import replace

from stoker.advisor.report.schema import Report


def gated(report: Report, limit_percent: float | None, judged: Report | None = None) -> Report:
    """Returns the report, with a failure unless `judged`, or itself, is known to wait no more."""
    if limit_percent is None:
        return report
    judged = judged or report
    share = judged.steps.input_wait_share if judged.steps else None
    if judged.verdict == "hang" or (judged.job and judged.job.exit_status):
        failure = "--max-input-wait is not met, as the job hung or failed."
    elif share is None or judged.verdict == "unknown":
        failure = "--max-input-wait cannot be checked, as the input wait is unknown."
    elif round(100 * share, 6) > limit_percent:
        failure = f"Input wait is {share:.1%}, and the limit is {limit_percent:g}%."
    else:
        return report
    return replace(report, failures=[*report.failures, failure])
