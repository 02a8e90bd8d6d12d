"""Fault points in tasks. At each, a task reports to the test and blocks, so that the test can kill its host there."""

import json
import os
import socket

import torch

import recjobs
from tests.hosts.network import GATEWAY_ADDRESS

LISTENER_ADDRESS = (GATEWAY_ADDRESS, 7000)
ID_ASSIGNMENT, SCORING = "id assignment", "scoring"
RANK_0_TRAINING, RANK_1_TRAINING = "rank 0 at step 10", "rank 1 at step 20"


def report_fault_point(name):
    """Return when the test closes the connection, unless it kills this host."""
    report = {
        "name": name,
        "host": socket.gethostname(),
        "uid": os.getuid(),
        "thread_count": torch.get_num_threads(),
        "writable_paths": [path for path in (os.path.expanduser("~"), *recjobs.__path__) if os.access(path, os.W_OK)],
    }
    with socket.create_connection(LISTENER_ADDRESS) as connection:
        connection.sendall(f"{json.dumps(report)}\n".encode())
        connection.recv(1)
