"""Start pytest so that nothing of the user's configuration reaches it."""

import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

PACKAGE = Path(__file__).parent


def run_pytest(arguments: list[str], plugins: list[Any]) -> int:
    import pytest

    with patch.dict(os.environ):
        for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
            os.environ.pop(name, None)
        configuration = ["-c", str(PACKAGE / "pytest.ini"), "--rootdir", str(PACKAGE)]
        return int(pytest.main([*configuration, *arguments], plugins))
