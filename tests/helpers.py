import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from hypothesis import strategies as st

from ivme_train.cli.main import main
from ivme_train.config.composer import Composer
from ivme_train.events import Listener
from ivme_train.model.build import new_model
from ivme_train.optim.schedule import Schedule
from ivme_train.planning.resolve import resolve
from ivme_train.planning.sources import Sources
from ivme_train.runtime.machine import ANY_MACHINE

ROOT = Path(__file__).parent.parent
SMALL = [
    "optim=muon_hybrid",
    "model.layers=2",
    "model.width=32",
    "model.heads=2",
    "model.ffn=64",
    "model.vocab_size=320",
    "model.context=32",
    "batch_size=4",
    "steps=20",
    "warmup=4",
    "log_every=1",
    "device=cpu",
    "precision=fp32",
    "compile=false",
    "threads=1",
]
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "café", "İstanbul"]
WORDS += ["ığdır", "slowly", "and", "then", "42", "don't"]
schedules = st.builds(
    Schedule,
    steps=st.integers(3, 14),
    warmup=st.sampled_from([0, 2, 3]),
    decay_frac=st.sampled_from([0, 0.1, 0.25, 0.5, 1]),
    shape=st.sampled_from(["linear", "sqrt", "cosine"]),
    floor=st.sampled_from([0, 0.5, 1]),
)


def prose(words, seed=0):
    rng = random.Random(seed)
    lines = (" ".join(rng.choices(WORDS, k=10)) + "." for _ in range(words // 10))
    return "\n".join(lines)


def config_of(*overrides):
    return Composer().config(overrides)


def data_of(config):
    """The one source of a config, with its tokenizer."""
    run = resolve(config, Sources(), Listener(), machine=ANY_MACHINE)
    data = run.data
    (source,) = data.sources.values()
    parts = {
        "tokens": source.tokens,
        "tokenizer": data.tokenizer,
        "backend": data.tokenizer.backend,
    }
    return SimpleNamespace(**vars(source), **parts)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


EVERY_OPTION = ["model.layers=3", "model.pattern=ca", "model.qk_norm=true", "model.xsa=true"]
EVERY_OPTION += ["model.tie_embeddings=false"]
EVERY_LEVER = [*EVERY_OPTION, "softmax_samples=16", "model.dropout=0.1"]


def loud_model(*overrides):
    """Weights large enough that a wrong layout changes the logits visibly."""
    config = config_of(*SMALL, "model.heads=4", "model.init_std=0.3", *overrides).model
    model = new_model(config, seed=1)
    generator = torch.Generator().manual_seed(2)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter.data.uniform_(0.5, 1.5, generator=generator)
    return model


def read_json(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    return json.loads(path if isinstance(path, str) else path.read_bytes(), parse_constant=refuse)


def summary(run):
    return read_json(Path(run, "summary.json"))


def records(run, key="loss"):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [record for record in map(read_json, lines) if key in record]


def outcome(run):
    """All that must be the same in two runs that are bit-identical."""
    log = [{k: v for k, v in r.items() if k != "tokens_per_s"} for r in records(run, "step")]
    final = max(Path(run, "checkpoints").iterdir()) / "model.safetensors"
    return summary(run)["status"], summary(run)["weights_sha256"], final.read_bytes(), log


def checkpoint_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


def written(name, content):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def logged_lines(run):
    path = Path(run, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


# Real processes, forked from a server that has paid for importing torch once.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["hypothesis", "preload", "pytest"])


def spawn(arguments, output, prelude=None, **environment):
    arguments = list(map(str, arguments))
    process = processes.Process(
        target=_child, args=(arguments, dict(os.environ) | environment, output, prelude)
    )
    process.start()
    return process


def exit_code(process):
    process.join(120)
    return process.exitcode


def _child(arguments, environment, output, prelude):
    gc.freeze()  # a collection would copy every page of the server
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.modules["ivme_train.reporting.figures"] = SimpleNamespace(figures=lambda entries: [])
    sys.modules["ivme_train.api.training"].SAMPLE_TOKENS = 4
    if prelude:
        prelude()
    sys.exit(main(arguments))


def signal_during_step(step, *numbers):
    from ivme_train.training.trainer import Trainer

    real = Trainer.train_step

    def signalled(self, at, *arguments):
        for number in numbers if at == step else ():
            signal.raise_signal(number)
        return real(self, at, *arguments)

    Trainer.train_step = signalled


def die_at_sync(count):
    """Every atomic write syncs before and after its rename, so this reaches inside each one."""
    real, calls = os.fsync, iter(range(1, 10**9))

    def fsync(descriptor):
        if next(calls) == count:
            signal.raise_signal(signal.SIGKILL)
        real(descriptor)

    os.fsync = fsync


def write_to_full_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def limit_file_size(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
