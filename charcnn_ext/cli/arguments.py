"""Flags from type annotations, and errors as one line."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tyro

from charcnn_ext.errors import CharCNNError
from charcnn_ext.extension import ExtensionError


def parse[T](target: Callable[..., T], argv: Sequence[str], prog: str, **options: Any) -> T:
    """Build a dataclass, or call a function, from `argv`; nested fields become plain flags.

    The parser's complaints are caught on standard error, so `target` should only build a value.
    """
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            config = (tyro.conf.OmitArgPrefixes,)
            return tyro.cli(target, args=argv, prog=prog, config=config, **options)
    except SystemExit as stop:
        if not stop.code:  # --help
            raise
        # The parser draws a box, whose section under the title says what is wrong.
        box = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue())
        cause = re.split(r"(?m)^\s*(?:[╭╰─].*|-{5,} *|Got errors.*)$", box)[:2][-1]
        raise CharCNNError(f"{' '.join(cause.split()).rstrip('.')}; see {prog} --help") from None


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Turn what the user can fix into one line on standard error and a non-zero exit."""
    try:
        yield
    except BrokenPipeError:
        # The reader has gone, as after `| head`; keep the final flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (CharCNNError, ExtensionError, OSError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        raise SystemExit(1) from None
    except MemoryError:
        print("error: out of memory", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
