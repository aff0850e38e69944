"""What each command does. torch is imported only by those that need it in this process."""

import sys
from argparse import Namespace
from itertools import groupby
from typing import TYPE_CHECKING

from msgspec.structs import replace

from verification.common.errors import UsageError
from verification.report import folder, tables
from verification.report.terminal import summary
from verification.results import files
from verification.results.merge import merge
from verification.results.records import Results
from verification.results.request import BUNDLED, Request, constructor_arguments
from verification.results.verdicts import EXIT_STATUS
from verification.run.supervisor import Supervisor

if TYPE_CHECKING:
    from verification.subjects.drive.device import Device


def check(options: Namespace) -> int:
    request = _request(options)
    supervisor = Supervisor(request, options.jobs, options.time_limit)
    try:
        folder.invalidate(options.out)
        unfinished = supervisor.run()
    except KeyboardInterrupt:
        unfinished = "the run was interrupted"
    found = supervisor.recorder.results(unfinished)
    accepted = []
    if options.accept and not found.unfinished:
        from verification.engine.accept import ACCEPTED, accept

        count = sum(check.status in ACCEPTED for check in found.checks)
        found = accept(options.known, found)
        accepted = [f"accepted: {count} failed checks are now listed in {options.known}"]
    page = folder.write_checks(found, options.out)
    if supervisor.recorder.usage_error:
        raise UsageError(supervisor.recorder.usage_error)
    print("\n".join([*summary(found, page, brief=not options.targets), *accepted]))
    return EXIT_STATUS[found.verdict]


def _request(options: Namespace) -> Request:
    if options.accept and not options.known:
        raise UsageError("--accept needs --known FILE, the file to write")
    if options.known and not options.known.exists() and not options.accept:
        raise UsageError(f"there is no file {options.known}; --accept would create it")
    for target in options.targets:
        if options.targets.count(target) > 1:
            raise UsageError(f"two subjects are named {target}")
    constructor_arguments(options.arg)
    return Request(
        options.targets or list(BUNDLED),
        *(options.device, options.dtype, options.level, options.claim, options.case, options.arg),
        convention=options.convention,
        known=str(options.known) if options.known and options.known.exists() else None,
        strict=options.strict,
        threads=options.threads,
        seed=options.seed,
    )


def claims(options: Namespace) -> int:
    from verification.claims import CATALOGUE
    from verification.report.page import claim_reference

    catalogue = [claim.describe() for claim in CATALOGUE.values()]
    if options.markdown:
        print(claim_reference(catalogue))
        return 0
    for topic, group in groupby(catalogue, lambda claim: claim.topic):
        print(topic)
        for claim in group:
            print(f"  {claim.name} ({claim.level})\n      {claim.statement}")
    return 0


def report(options: Namespace) -> int:
    merged = merge([files.load(run) for run in options.runs])
    print("\n".join(summary(merged, folder.write(merged, options.out), brief=True)))
    return EXIT_STATUS[merged.verdict]


def experiment(options: Namespace) -> int:
    from verification.studies.compared import discoveries
    from verification.studies.experiment import data, run

    folder.existing(options.out)  # refuse a damaged folder before the work, not after
    arrays = data.load(options.data)
    if not (device := _device(options)):
        return EXIT_STATUS["incomplete"]
    layers = discoveries(options.targets, options.arg, device, options.threads)
    record = run.run(layers, arrays, device, options.epochs, options.batch_size, options.seeds)
    outcomes = [
        f"statement {s.id}, {s.subject}: {s.outcome} ({s.measured})" for s in record.statements
    ]
    found = folder.existing(options.out)
    kept = [old for old in found.experiments if old.label != record.label]
    lines = [record.label, *tables.aligned(tables.experiment(record)), *sorted(outcomes)]
    return _publish(replace(found, experiments=[*kept, record]), lines, options)


def bench(options: Namespace) -> int:
    from verification.studies.bench import run
    from verification.studies.compared import discoveries

    folder.existing(options.out)
    if not (device := _device(options)):
        return EXIT_STATUS["incomplete"]
    layers = discoveries(options.targets, options.arg, device, options.threads)
    record = run.run(layers, device, options.rounds)
    legend = "Ratios to torch's time. In brackets: the memory kept for backward, in inputs."
    found = folder.existing(options.out)
    kept = [old for old in found.benchmarks if old.label != record.label]
    lines = [record.label, *tables.aligned(tables.benchmark(record)), legend]
    return _publish(replace(found, benchmarks=[*kept, record]), lines, options)


def _device(options: Namespace) -> "Device | None":
    from verification.subjects.drive.device import device_named

    if (device := device_named(options.device)).is_here:
        return device
    print(f"bnverify: not run: {device.absence}", file=sys.stderr)
    return None


def _publish(results: Results, lines: list[str], options: Namespace) -> int:
    print("\n".join([*lines, f"report: {folder.write(results, options.out)}"]))
    return 0
