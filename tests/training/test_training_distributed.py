import json
import subprocess
import sys

import pytest
import torch

from charcnn_ext.models.saved import load_model

# One job makes all the runs, because starting it is the slow part.
SCRIPT = """
import json, os, signal, sys
import torch.distributed as dist
from charcnn_ext.errors import CharCNNError
from charcnn_ext.training import Interrupted, configure, loop, train

dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
full, hierarchical, whole, stopped = json.loads(sys.argv[3])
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
dist.destroy_process_group()
"""


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed package")
def test_two_processes(runs, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    plain = {"dropout": 0.0, "lr": 0.1, "clip": 1.0, "epochs": 1, "encoder": "char+word"}
    options = [runs.options(name, softmax=name, **plain) for name in ("full", "hierarchical")]
    options += [runs.options(name, bptt=5) for name in ("whole", "stopped")]
    store = (runs.root / "store").as_uri()
    processes = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, store, str(rank), json.dumps(options)])
        for rank in range(2)
    ]
    assert [process.wait() for process in processes] == [0, 0]

    assert runs.outcome("stopped") == runs.outcome("whole")
    for softmax in ("full", "hierarchical"):
        alone = runs.train(f"{softmax}-alone", softmax=softmax, **plain)
        weights = [load_model(f)[0].state_dict() for f in (alone.folder, runs.root / softmax)]
        torch.testing.assert_close(*weights)
        for name in ("train_ppl", "valid_ppl"):
            expected = runs.metrics(f"{softmax}-alone")[0][name]
            assert runs.metrics(softmax)[0][name] == pytest.approx(expected, rel=1e-5)
