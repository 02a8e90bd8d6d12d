"""Passes log messages and failures from workers to the driver, and stop requests back, as small files.

Storage is the only resource that they always share: under Spark Connect the driver is outside the cluster's network.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from traceback import format_exception

from pydantic import BaseModel

from recjobs.errors import InputError, RecjobsError
from recjobs.runtime import filesystem
from recjobs.runtime.logs import logger


class WorkerFailure(BaseModel):
    message: str
    traceback: str
    is_input_error: bool


class WorkerChannel:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._logged_files = set(filesystem.list_names(directory))
        self._stop_path = f"{directory}/{uuid.uuid4().hex}.stop"

    @contextmanager
    def redirect_logs(self, discard: bool) -> Iterator[None]:
        """On a worker: send log messages to the driver, or `discard` them."""
        original_handlers = logger.handlers
        logger.handlers = [logging.NullHandler() if discard else _CallbackHandler(self._send_message)]
        try:
            yield
        finally:
            logger.handlers = original_handlers

    def _send_message(self, message: str) -> None:
        """Raises after a stop request, because not every kind of Spark session can cancel another thread's job."""
        with suppress(OSError):  # a lost log message must not fail the training
            if self.is_stop_requested():
                raise RecjobsError("Training was stopped by the driver.")
            filesystem.write_bytes(f"{self._directory}/{time.time_ns()}-{uuid.uuid4().hex}.txt", message.encode())

    def log_new_messages(self) -> None:
        """On the driver: log the messages sent since the last call."""
        for name in filesystem.list_names(self._directory):
            if name.endswith(".txt") and name not in self._logged_files:
                self._logged_files.add(name)
                logger.info(filesystem.read_bytes(f"{self._directory}/{name}").decode())

    def request_stop(self) -> None:
        filesystem.write_bytes(self._stop_path, b"")

    def is_stop_requested(self) -> bool:
        return filesystem.exists(self._stop_path)

    def write_failure(self, attempt_id: str, error: Exception) -> None:
        is_input_error, traceback = isinstance(error, InputError), "".join(format_exception(error))
        message = str(error) if is_input_error else f"{type(error).__name__}: {error}"
        failure = WorkerFailure(message=message, traceback=traceback, is_input_error=is_input_error)
        filesystem.write_bytes(f"{self._directory}/{attempt_id}.json", failure.model_dump_json().encode())

    def read_failure(self, attempt_id: str) -> WorkerFailure | None:
        path = f"{self._directory}/{attempt_id}.json"
        return WorkerFailure.model_validate_json(filesystem.read_bytes(path)) if filesystem.exists(path) else None


class _CallbackHandler(logging.Handler):
    def __init__(self, callback: Callable[[str], None]) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        self._callback(record.getMessage())
