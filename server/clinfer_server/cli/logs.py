"""The server's log, on standard error."""

import json
import logging
import warnings
from datetime import UTC, datetime
from typing import Literal, TypeAlias

LogFormat: TypeAlias = Literal["text", "json"]


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)  # with the traceback, if there is one
        return json.dumps(
            {"time": time, "level": record.levelname, "logger": record.name, "message": message}
        )


def configure(log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    if log_format == "json":
        handler.setFormatter(_JsonFormatter())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.captureWarnings(True)
    warnings.filterwarnings(
        "ignore", "XDG_RUNTIME_DIR is not set"
    )  # the log names the socket that was chosen
    logging.getLogger("clinfer_server").setLevel(logging.INFO)
