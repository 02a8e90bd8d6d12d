"""A gRPC proxy for a Spark Connect server, which rejects the requests that Databricks serverless compute rejects."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf import any_pb2, message_factory
from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_status import rpc_status
from pyspark.sql.connect.proto import base_pb2

ALLOWED_KEYS = (
    "spark.databricks.execution.timeout",
    "spark.sql.ansi.enabled",
    "spark.sql.files.maxPartitionBytes",
    "spark.sql.legacy.timeParserPolicy",
    "spark.sql.session.timeZone",
    "spark.sql.shuffle.partitions",
)
# The prefixes of the keys that pyspark's client reads by itself, as in `createDataFrame`.
CLIENT_KEYS = (
    "spark.connect.",
    "spark.python.sql.dataFrameDebugging.",
    "spark.sql.connect.",
    "spark.sql.execution.",
    "spark.sql.pyspark.",
    "spark.sql.repl.",
    "spark.sql.session.localRelation",
    "spark.sql.timestampType",
)
REJECTED_MESSAGES = {
    "Persist",
    "Unpersist",
    "CacheTable",
    "RefreshTable",
    "CheckpointCommand",
    "CreateResourceProfileCommand",
}
SET_STATEMENT = re.compile(r"(?i)\s*(?:RE)?SET\b\s*([\w.]*)")
SERVICE = base_pb2.DESCRIPTOR.services_by_name["SparkConnectService"]
UNLIMITED_MESSAGES = [("grpc.max_receive_message_length", -1), ("grpc.max_metadata_size", 2**20)]


@contextmanager
def run_proxy(server_port, rejections):
    """Yield the proxy's port on loopback. The subject of each rejected request is appended to `rejections`."""
    with grpc.insecure_channel(f"127.0.0.1:{server_port}", UNLIMITED_MESSAGES) as channel:
        handlers = {method.name: _create_handler(channel, method, rejections) for method in SERVICE.methods}
        proxy = grpc.server(ThreadPoolExecutor(64), options=UNLIMITED_MESSAGES)
        proxy.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        try:
            yield port
        finally:
            proxy.stop(None).wait()


def _create_handler(channel, method, rejections):
    kind = "_".join("stream" if flag else "unary" for flag in (method.client_streaming, method.server_streaming))
    call = getattr(channel, kind)(f"/{SERVICE.full_name}/{method.name}")
    request_class = message_factory.GetMessageClass(method.input_type)

    @contextmanager
    def filter_request(request, context):
        if not method.client_streaming:
            for condition, subject in _find_errors(request_class.FromString(request)):
                rejections.append(subject)
                context.abort_with_status(_to_status(condition, subject))
        try:
            yield
        except grpc.RpcError as error:
            context.set_trailing_metadata(error.trailing_metadata())
            context.abort(error.code(), error.details())

    def forward_unary(request, context):
        with filter_request(request, context):
            return call(request)

    def forward_stream(request, context):
        with filter_request(request, context):
            yield from call(request)

    return getattr(grpc, f"{kind}_rpc_method_handler")(forward_stream if method.server_streaming else forward_unary)


def _find_errors(message):
    """Yield an error condition and its subject for each rejected part of `message`."""
    name, unsupported = message.DESCRIPTOR.name, "NOT_SUPPORTED_WITH_SERVERLESS"
    if name == "ConfigRequest":
        yield from (("CONFIG_NOT_AVAILABLE", f"Configuration {key}") for key in _list_rejected_keys(message.operation))
    elif name in REJECTED_MESSAGES:
        yield unsupported, name
    elif name == "MapPartitions" and (message.is_barrier or message.HasField("profile_id")):
        yield unsupported, "A barrier stage or a resource profile"
    elif name == "CreateDataFrameViewCommand" and message.is_global:
        yield unsupported, "A global temporary view"
    elif name == "WriteStreamOperationStart" and not (message.available_now or message.once):
        yield "INFINITE_STREAMING_TRIGGER_NOT_SUPPORTED", "The trigger"
    elif name == "SQL" and re.match(r"(?i)\s*(UN)?CACHE\b", message.query):
        yield unsupported, "CACHE TABLE"
    elif name == "SQL" and (match := SET_STATEMENT.match(message.query)) and match[1] not in ALLOWED_KEYS:
        yield "CONFIG_NOT_AVAILABLE", f"Configuration {match[1]}"
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                if isinstance(child, Message):
                    yield from _find_errors(child)


def _list_rejected_keys(operation):
    if (kind := operation.WhichOneof("op_type")) == "get_all":
        return ["*"]
    request = getattr(operation, kind)
    keys = [pair.key for pair in request.pairs] if kind in ("set", "get_with_default") else request.keys
    readable = () if kind in ("set", "unset") else CLIENT_KEYS
    return [key for key in keys if key not in ALLOWED_KEYS and not key.startswith(readable)]


def _to_status(condition, subject):
    """Return the status from which the client raises an `AnalysisException`."""
    exception_class, detail = "org.apache.spark.sql.AnalysisException", any_pb2.Any()
    metadata = {"classes": json.dumps([exception_class]), "errorClass": condition}
    detail.Pack(error_details_pb2.ErrorInfo(reason=exception_class, metadata=metadata))
    message = f"[{condition}] {subject} is not available."
    return rpc_status.to_status(status_pb2.Status(code=code_pb2.INTERNAL, message=message, details=[detail]))
