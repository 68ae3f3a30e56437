"""Tables, notes and errors for a person at a terminal."""

import io
import os
import sys
from collections.abc import Callable, Sequence

from texelc.runtime.common.errors import Error
from texelc.runtime.common.progress import clear_progress, printable


def note(text: str) -> None:
    clear_progress()
    print(f"texelc: {printable(text)}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[str]], alignment: str) -> None:
    """`alignment` has a "<" or ">" for each column."""
    clear_progress()
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True))
        print("  ".join(padded).rstrip())


def exit_status(tool: str, work: Callable[[], int]) -> int:
    """What `work` returns. A failure that a user can cause is printed without a traceback, and gives 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Standard error already escapes what the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = work()
        sys.stdout.flush()
    except (Error, MemoryError) as error:
        clear_progress()
        lines = (str(error) or "the host is out of memory").split("\n")
        print(f"{tool}: error:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        clear_progress()
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
