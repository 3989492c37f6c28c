"""Classification of the errors of checkpoint storage, and suppression of Orbax's duplicate reports of them."""

import errno
import functools
import logging
import os
import sys
import traceback
from typing import Any

# TensorStore raises ValueError for every failure, and starts the message with the status code.
_TENSORSTORE_STATUSES = ("PERMISSION_DENIED", "UNAUTHENTICATED", "UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")
_GCSFS_FORBIDDEN = "Forbidden:"  # gcsfs raises a plain OSError without an errno for HTTP 403.
# Their exception classes are matched by package, so that a run on a local disk does not import them.
_NETWORK_PACKAGES = ("gcsfs.", "aiohttp.", "requests.", "google.auth.", "google.api_core.")
_ORBAX_LOG_MARKERS = ("/orbax/", "tensorstore", "OCDBT")


def get_root_cause(error: BaseException) -> str:
    """Returns the innermost exception's message, without the spec and source locations that TensorStore appends."""
    if error.__cause__:
        return get_root_cause(error.__cause__)
    return str(error).partition(" [")[0] or repr(error)


def is_storage_unavailable(error: BaseException) -> bool:
    """Returns whether `error` or one of its causes is an access failure, which does not imply corrupt files."""
    match error:
        case PermissionError() | ConnectionError() | TimeoutError() | OSError(errno=errno.ESTALE):
            return True
        case OSError() if str(error).startswith(_GCSFS_FORBIDDEN):
            return True
        case ValueError() if str(error).startswith(_TENSORSTORE_STATUSES) or os.strerror(errno.ESTALE) in str(error):
            return True
    if type(error).__module__.startswith(_NETWORK_PACKAGES):
        return True
    return error.__cause__ is not None and is_storage_unavailable(error.__cause__)


@functools.cache
def suppress_orbax_logs() -> None:
    """Suppresses the tracebacks of the operations that Orbax abandons after one read or write fails.

    The failure itself is still raised to the caller. This replaces `sys.unraisablehook` and filters the "asyncio" and
    "absl" loggers for the entire process, so only commands call it.
    """
    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: Any) -> None:
        is_from_orbax = any("/orbax/" in frame.filename for frame in traceback.extract_tb(unraisable.exc_traceback))
        if not (is_from_orbax or str(unraisable.exc_value) == "Event loop is closed"):
            previous_hook(unraisable)

    def is_unrelated_to_orbax(record: logging.LogRecord) -> bool:
        text = logging.Formatter().format(record)  # Includes the traceback, which may have the only marker.
        return not any(marker in text for marker in _ORBAX_LOG_MARKERS)

    sys.unraisablehook = report_unraisable
    logging.getLogger("asyncio").addFilter(is_unrelated_to_orbax)
    logging.getLogger("absl").addFilter(
        lambda record: not (record.levelno == logging.ERROR and "[process=" in str(record.msg))
    )
