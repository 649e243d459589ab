"""`stoker dataset`: inspect a data set's layout, and race formats or decoders on a sample of it."""

import os
from pathlib import Path

from msgspec.structs import replace

from stoker.advisor.capabilities.base import Context, NewRun
from stoker.advisor.capabilities.catalog.data import DatasetArguments
from stoker.advisor.datasets.file_rules import Training
from stoker.advisor.datasets.judge import judge
from stoker.advisor.redaction import redact
from stoker.advisor.report.dataset import Recipe
from stoker.advisor.report.schema import Report
from stoker.tools.datasets.race.recipes import FILE_NAMES, recipe_files
from stoker.tools.datasets.store import BUCKET_LIMIT_BYTES, BUCKET_LIMIT_REQUESTS
from stoker.tools.datasets.supervision import RaceRequest, Request, examine, new_scratch
from stoker.tools.errors import UsageError
from stoker.tools.storage.objects import is_object_url

# Each of six entrants keeps this many processes alive.
_MAX_RACE_WORKERS = 8
_USUAL_IMAGE_SIZE = 224
_MAX_RACED_IMAGE_SIZE = 4096


def inspect(arguments: DatasetArguments, context: Context) -> Report | NewRun:
    _check(arguments)
    training = Training(arguments.ranks, arguments.workers, arguments.image_size)
    race = None
    if arguments.race:
        # One thread gives a core's rate, which is what a DataLoader worker has.
        is_single = arguments.race == "decoders" and arguments.workers is None
        wanted = 1 if is_single else training.readers_of_a_rank
        race = RaceRequest(
            name=arguments.race,
            workers=min(wanted, len(os.sched_getaffinity(0)), _MAX_RACE_WORKERS),
            image_size=arguments.image_size or _USUAL_IMAGE_SIZE,
            scratch=new_scratch(arguments.scratch),
        )
    if is_object_url(arguments.path):
        allowances = 2 if arguments.race == "formats" else 1
        cap = (
            f"This makes at most {allowances * BUCKET_LIMIT_REQUESTS:,} requests, "
            f"for at most {allowances * BUCKET_LIMIT_BYTES // 10**6:,} MB."
        )
        context.say(cap, alert=True)
    evidence, failures = examine(
        Request(location=arguments.path, race=race),
        context.say,
        context.cancelled,
    )
    if evidence is None:
        return Report(command="dataset", summary="Stopped before the data set was inspected.")
    if race and not (evidence.race or evidence.decoder_race or failures):
        evidence = replace(evidence, gaps=[*evidence.gaps, "The race was stopped before its end."])
    report = _with_recipe(judge(evidence, training), arguments.convert_to, arguments.write_to)
    return NewRun(replace(report, failures=[*report.failures, *failures]))


def _check(arguments: DatasetArguments) -> None:
    """Refuses bad arguments before measuring, so that a race is not wasted."""
    if "://" in arguments.path and redact(arguments.path) != arguments.path:
        raise UsageError("Leave secrets out of the URL: the usual credentials are used.")
    if arguments.race != "formats" and arguments.scratch:
        raise UsageError("--scratch belongs to a race of formats: --race formats.")
    if arguments.race != "formats" and arguments.write_to and not arguments.convert_to:
        raise UsageError("--write-to needs a format: give --convert-to, or --race formats.")
    if arguments.race == "decoders" and (arguments.image_size or 0) > _MAX_RACED_IMAGE_SIZE:
        raise UsageError(f"A race of decoders takes an --image-size up to {_MAX_RACED_IMAGE_SIZE}.")
    if any("://" in (folder or "") for folder in (arguments.scratch, arguments.write_to)):
        raise UsageError("--scratch and --write-to take folders. For a bucket, name its mount.")
    if arguments.write_to:
        folder = Path(arguments.write_to).expanduser().absolute()
        if taken := [name for name in FILE_NAMES if os.path.lexists(folder / name)]:
            raise UsageError(f"{folder / taken[0]} exists already. Name another folder.")
        nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UsageError(f"Cannot write to {folder}. Name a writable folder.")


def _with_recipe(report: Report, named: str | None, write_to: str | None) -> Report:
    dataset = report.dataset
    if not dataset or not (format := named or (dataset.race and dataset.race.fastest_format)):
        return report
    files, failures = recipe_files(format), list(report.failures)
    if dataset.table:
        refusal = f"A {dataset.table} table cannot be converted. Export it to plain Parquet first."
        return replace(report, failures=[*failures, refusal])
    folder = Path(write_to).expanduser().absolute() if write_to else None
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                with (folder / name).open("x") as file:
                    file.write(text)
    except OSError as error:
        failures.append(f"Cannot write to {folder}: {error.strerror}. The report holds the files.")
        folder = None
    recipe = Recipe(files=files, written_to=str(folder) if folder else None)
    if dataset.race and not named:
        dataset = replace(dataset, race=replace(dataset.race, recipe=recipe))
    else:
        dataset = replace(dataset, convert_to=named, recipe=recipe)
    return replace(report, dataset=dataset, failures=failures)
