"""What each command does. torch is imported only by those that need it in this process."""

import sys
from argparse import Namespace
from itertools import groupby
from typing import Any

from verification import known, results
from verification import report as files
from verification.errors import UsageError
from verification.report import tables
from verification.report.terminal import summary
from verification.request import BUNDLED, Request, constructor_arguments
from verification.results import EXIT_STATUS, Record
from verification.runner import Runner


def check(options: Namespace) -> int:
    request = _request(options)
    runner = Runner(request, options.jobs, options.time_limit)
    try:
        files.invalidate(options.out)
        unfinished = runner.run()
    except KeyboardInterrupt:
        unfinished = "the run was interrupted"
    found = runner.recorder.results(unfinished)
    accepted = _accept(found, options) if options.accept and not found["unfinished"] else []
    page = files.write_checks(found, options.out)
    if runner.recorder.usage_error:
        raise UsageError(runner.recorder.usage_error)
    print("\n".join([*summary(found, page, brief=not options.targets), *accepted]))
    return EXIT_STATUS[found["verdict"]]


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


def _accept(found: Record, options: Namespace) -> list[str]:
    titles = {
        (subject["name"], claim): finding["title"]
        for subject in found["subjects"]
        for finding in subject["findings"][::-1]
        for claim in (finding["claim"], *finding["also_fails"])
    }
    violated = [check for check in found["checks"] if check["status"] == "violated"]
    known.accept(options.known, violated, titles)
    results.concluded(found)
    return [f"accepted: {len(violated)} violated checks are now listed in {options.known}"]


def claims(options: Namespace) -> int:
    from verification.claims import CATALOGUE
    from verification.report.page import claim_reference

    catalogue = [claim.describe() for claim in CATALOGUE.values()]
    if options.markdown:
        print(claim_reference(catalogue))
        return 0
    for topic, group in groupby(catalogue, lambda claim: claim["topic"]):
        print(topic)
        for claim in group:
            print(f"  {claim['name']} ({claim['level']})\n      {claim['statement']}")
    return 0


def report(options: Namespace) -> int:
    from jinja2 import UndefinedError

    from verification.report.page import render

    runs = [results.load(run) for run in options.runs]
    for path, run in zip(options.runs, runs, strict=True):
        try:
            render(run)
        except (KeyError, TypeError, ValueError, UndefinedError) as error:
            raise UsageError(f"{path} holds damaged results: {error}") from error
    merged = results.merge(runs)
    print("\n".join(summary(merged, files.write(merged, options.out), brief=True)))
    return EXIT_STATUS[merged["verdict"]]


def experiment(options: Namespace) -> int:
    from verification.experiment import data, run

    files.existing(options.out)  # refuse a damaged folder before the work, not after
    arrays = data.load(options.data)
    if not (layers := _measured_layers(options)):
        return EXIT_STATUS["incomplete"]
    record = run.run(
        layers, arrays, options.device, options.epochs, options.batch_size, options.seeds
    )
    outcomes = [
        f"statement {s['id']}, {s['subject']}: {s['outcome']} ({s['measured']})"
        for s in record["statements"]
    ]
    return _add(
        "experiments",
        record,
        [*tables.aligned(tables.experiment(record)), *sorted(outcomes)],
        options,
    )


def bench(options: Namespace) -> int:
    from verification.bench import run

    files.existing(options.out)
    if not (layers := _measured_layers(options)):
        return EXIT_STATUS["incomplete"]
    record = run.run(layers, options.device, options.rounds)
    legend = "Ratios to torch's time. In brackets: the memory kept for backward, in inputs."
    return _add("benchmarks", record, [*tables.aligned(tables.benchmark(record)), legend], options)


def _measured_layers(options: Namespace) -> dict[str, Any]:
    from verification.measured import profiles
    from verification.target import is_available

    if not is_available(options.device):
        print("bnverify: not run: there is no GPU here", file=sys.stderr)
        return {}
    return profiles(options.targets, options.arg, options.device, options.threads)


def _add(key: str, record: Record, lines: list[str], options: Namespace) -> int:
    """Put the record on the folder's page, in place of an earlier one with its label."""
    found = files.existing(options.out)
    found[key] = [*(old for old in found[key] if old["label"] != record["label"]), record]
    print("\n".join([record["label"], *lines, f"report: {files.write(found, options.out)}"]))
    return 0
