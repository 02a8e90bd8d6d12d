"""The `recjobs` logger. It writes to standard error unless the caller has added a handler before this import."""

import logging
import sys


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)  # resolved on each call: notebooks replace sys.stderr


logger = logging.getLogger("recjobs")
if not logger.handlers:
    logger.addHandler(_StderrHandler())
    logger.handlers[0].setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger.setLevel(logging.INFO)
    logger.propagate = False
