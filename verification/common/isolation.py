"""Start pytest so that nothing of the user's configuration reaches it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parent.parent


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def run_pytest(arguments: list[str], plugins: list[Any]) -> int:
    import pytest

    with environment(
        dict.fromkeys(("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_XDIST_WORKER"), "")
    ):
        configuration = [
            "-c",
            str(Path(__file__).with_name("pytest.ini")),
            "--rootdir",
            str(PACKAGE),
        ]
        return int(pytest.main([*configuration, *arguments], plugins))
