import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from helpers import (
    EVERY_LEVER,
    checkpoint_steps,
    config_of,
    exit_code,
    logged_lines,
    outcome,
    records,
    signal_during_step,
    spawn,
    summary,
    wait_for,
)

from ivme_train.model.build import empty_model
from ivme_train.optim.muon import cost
from ivme_train.runtime.world import _attempt
from ivme_train.training.distributed import divide_by_cost

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def agent(port, cache, *arguments):
    """One machine's torchrun, with a token cache of its own."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    command += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    ]
    command += ["-m", "ivme_train", *arguments]
    own = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "IVME_CACHE": cache}
    return subprocess.Popen(command, env=own, stdout=subprocess.PIPE, text=True)


def on_ranks(count, *arguments, prelude=None, code=0, **per_rank):
    """As torchrun, without each rank's wait for importing torch. Returns what each showed."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    logs = [Path(tempfile.mkdtemp(dir="."), "log") for _ in range(count)]
    processes = [
        spawn(
            [*arguments, *(f"{key}={values[rank]}" for key, values in per_rank.items())],
            logs[rank],
            prelude,
            RANK=str(rank),
            GLOO_SOCKET_IFNAME=LOOPBACK,
            **shared,
        )
        for rank in range(count)
    ]
    assert list(map(exit_code, processes)) == [code] * count, logs[0].read_text()
    return [log.read_text() for log in logs]


def finish(process):
    shown = process.communicate(timeout=150)[0]
    assert process.returncode == 0, shown
    return shown


def ranks(process):
    children = Path(f"/proc/{process.pid}/task").glob("*/children")
    return sorted(int(pid) for path in children for pid in path.read_text().split())


def assert_follows(run, reference):
    for key in ("loss", "grad_norm", "val_loss"):
        assert [r[key] for r in records(run, key)] == pytest.approx(
            [r[key] for r in records(reference, key)], rel=2e-3
        )
    for name, group in records(reference)[9]["groups"].items():
        del group["optimizer"]
        actual = records(run)[9]["groups"][name]
        assert {key: actual[key] for key in group} == pytest.approx(group, rel=2e-3)


@pytest.mark.integration
def test_any_process_count_follows_one_process_and_resumes_any_other(cli, small):
    options = [*small, *EVERY_LEVER, "micro_batch_size=1", "optim.groups.norms.optimizer=frozen"]
    assert "".join(on_ranks(2, *options, "out=run")).count("Run folder") == 1
    shutil.copytree("run", "on_one")
    on_ranks(3, "resume", "run", "steps=30")
    assert "processes 2 -> 1" in cli("resume", "on_one", "steps=30").err
    cli(*options, "steps=30", "out=alone")
    assert_follows("run", "alone")
    assert_follows("on_one", "alone")


@pytest.mark.integration
def test_ranks_agree_on_the_steps_that_fit_in_minutes(small):
    endless = [option for option in small if not option.startswith("steps=")]
    on_ranks(2, *endless, "minutes=60", "most_epochs=1", "out=run")
    on_ranks(2, *endless, f"steps={summary('run')['steps']}", "out=plain")
    assert outcome("run") == outcome("plain")


@pytest.mark.integration
def test_two_nodes_and_more_ranks_than_matrices(cli, small):
    one_matrix = ["optim.groups.mlp.optimizer=adamw", "optim.groups.attention.optimizer=frozen"]
    one_matrix.append("+optim.groups.only={match:blocks.0.attn.v.weight,optimizer:muon}")
    shown = on_ranks(2, *small, *one_matrix, out=["node0", "node1"])
    assert list(map(bool, shown)) == [True, False] and not Path("node1").exists()
    cli(*small, *one_matrix, "out=alone")
    assert_follows("node0", "alone")


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
@pytest.mark.integration
def test_two_machines_restart_after_a_kill_and_end_in_the_same_bits(small):
    options, port = [*small, *EVERY_LEVER, "steps=60", "save_every=10"], free_port()
    agents = [agent(port, cache, *options, "out=run") for cache in ("first", "second")]
    try:
        wait_for(lambda: logged_lines("run") > 15)
        os.kill(ranks(agents[1])[0], signal.SIGKILL)
        assert "Resuming from step" in "".join(map(finish, agents))
    finally:
        for process in agents:
            process.terminate()
    on_ranks(2, *options, "out=unbroken")
    assert outcome("run") == outcome("unbroken") and summary("run")["hardware"]["processes"] == 2
    assert checkpoint_steps("run") == checkpoint_steps("unbroken")


def impatient_and_slow_to_prepare():
    from ivme_train.data import prepare
    from ivme_train.runtime import world

    real, world.STEP_TIMEOUT = prepare.write_tokens, timedelta(seconds=4)
    if os.environ["RANK"] == "1":
        os.environ["IVME_CACHE"] = "own"
        prepare.write_tokens = lambda *arguments: time.sleep(5) or real(*arguments)
        signal_during_step(9, signal.SIGUSR1)


@pytest.mark.integration
def test_ranks_wait_for_a_slow_machine_and_stop_as_one(small):
    shown = on_ranks(2, *small, "out=run", prelude=impatient_and_slow_to_prepare, code=143)
    assert "Stopped and saved at step 9" in shown[0] and Path("own/tokens").exists()


def test_ranks_find_each_other_whatever_dead_ones_left():
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(3) as pool:
        names = [set(pool.map(lambda rank: _attempt(store, rank, 3), range(3))) for _ in range(2)]
    assert list(map(len, names)) == [1, 1] and names[0] != names[1]


def test_a_sweep_under_torchrun_is_refused_with_the_command(cli, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "ivme-train -m hydra/launcher=joblib lr=0.1,0.2" in cli("-m", "lr=0.1,0.2", code=2).err


@pytest.mark.parametrize("count", [2, 3, 8])
def test_muon_work_is_divided_evenly(count):
    blocks = empty_model(config_of("model=xl").model).blocks
    matrices = {name: p for name, p in blocks.named_parameters() if p.ndim == 2}
    shares = divide_by_cost(matrices, count)
    assert sorted(name for share in shares for name in share) == sorted(matrices)
    loads = [sum(cost(matrices[name]) for name in share) for share in shares]
    assert max(loads) < 1.05 * sum(loads) / count
