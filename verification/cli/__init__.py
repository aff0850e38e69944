"""The bnverify command. `arguments` has its options, and `commands` what each one does."""

import io
import signal
import sys
from collections.abc import Sequence

from verification.common.errors import UsageError
from verification.run.processes import warm_up


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack ± and ≠
    words = sys.argv[1:] if argv is None else list(argv)
    if words[:1] == ["check"]:
        warm_up()  # first of all: it imports torch while this process imports the rest
    from verification.cli.arguments import parser

    options = parser().parse_args(words)
    # A CI runner cancels with SIGTERM; that, too, must leave a page marked incomplete.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(options.run(options))
    except UsageError as error:
        print(f"bnverify: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("bnverify: interrupted", file=sys.stderr)
        return 3
    finally:
        signal.signal(signal.SIGTERM, previous)
