import json
import os
import subprocess
import sys

import pytest
import torch

from charcnn_ext.models.saved import load_model

# One job makes all the runs, because starting it is the slow part.
SCRIPT = """
import atexit, json, pathlib, signal, sys
import torch.distributed as dist
from charcnn_ext.errors import CharCNNError
from charcnn_ext.training import Interrupted, configure, loop, train

@atexit.register
def print_threads():
    print(*(name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))

full, hierarchical, whole, stopped = json.loads(sys.argv[1])
for options in (full, hierarchical, whole):
    assert (train(configure(**options)) is None) == (dist.get_rank() == 1)

def refused(kind, options):
    try:
        train(configure(**options))
    except kind:
        return True

assert refused(CharCNNError, whole)
assert refused(CharCNNError, stopped | {"batch_size": 3})

take_step = loop.Step.__call__
def signalled(self, batch, lr):
    if dist.get_rank() == 1:
        signal.raise_signal(signal.SIGTERM)
    take_step(self, batch, lr)
loop.Step.__call__ = signalled
assert refused(Interrupted, stopped)
loop.Step.__call__ = take_step
train(configure(**stopped, resume=True))
"""


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed package")
def test_two_processes(runs, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    plain = {"dropout": 0.0, "lr": 0.1, "clip": 1.0, "epochs": 1, "encoder": "char+word"}
    options = [runs.options(name, softmax=name, **plain) for name in ("full", "hierarchical")]
    options += [runs.options(name, bptt=5) for name in ("whole", "stopped")]
    # The store is served from here, as torchrun's agent serves it.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    job = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    job |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", SCRIPT, json.dumps(options)]
    processes = [
        subprocess.Popen(command, env=job | {"RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    for process in processes:
        threads_at_exit, _ = process.communicate()
        assert process.returncode == 0
        assert "gloo" not in threads_at_exit  # they could abort the process as Python shuts down

    assert runs.outcome("stopped") == runs.outcome("whole")
    for softmax in ("full", "hierarchical"):
        alone = runs.train(f"{softmax}-alone", softmax=softmax, **plain)
        weights = [load_model(f)[0].state_dict() for f in (alone.folder, runs.root / softmax)]
        torch.testing.assert_close(*weights)
        for name in ("train_ppl", "valid_ppl"):
            expected = runs.metrics(f"{softmax}-alone")[0][name]
            assert runs.metrics(softmax)[0][name] == pytest.approx(expected, rel=1e-5)
