"""The bnverify command's entry point, which must not depend on what `verification` names."""

import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> int:
    ours, found = Path(__file__).parent / "verification", find_spec("verification")
    if found and found.origin and not Path(found.origin).with_name("deviations").is_dir():
        print(
            f"bnverify: {found.origin} hides bnverify's own package, {ours}. "
            "Take its folder off PYTHONPATH, or rename it.",
            file=sys.stderr,
        )
        return 2
    from verification import cli

    return cli.main()
