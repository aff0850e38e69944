"""Start pytest so that nothing of the user's configuration reaches it."""

from pathlib import Path
from typing import Any

from verification.common.variables import environment

PACKAGE = Path(__file__).parent.parent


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
