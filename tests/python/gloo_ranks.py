"""Runs a check in each process of a gloo group."""

import datetime
import os
import socket
import sys

import pytest
import torch
import torch.distributed as dist

WORLD_SIZE = 2


def run_rank(rank, check, folder):
    size = str(WORLD_SIZE)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, WORLD_SIZE, rank)
    check(rank, folder)
    dist.barrier()
    # A rank can abort while Python shuts down, probably in one of gloo's threads. So a rank
    # that has passed leaves without that shutdown.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def check_on_each_rank(check, folder):
    """Calls check(rank, folder) in each process, and raises if one of them does."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Or a mesh would start NCCL too.
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        torch.multiprocessing.spawn(run_rank, (check, folder), WORLD_SIZE)
