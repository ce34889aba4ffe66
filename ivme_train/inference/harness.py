"""Runs lm-evaluation-harness on our own model, so every model option can be benchmarked."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from torch.nn.utils.rnn import pad_sequence

from ivme_train.errors import InputError, IvmeError, import_extra, suggest
from ivme_train.inference.sampling import Sampling, encode, stream_text
from ivme_train.runs.trained import Trained

lm_eval = import_extra("lm_eval", "eval")
TemplateLM: Any = import_extra("lm_eval.api.model", "eval").TemplateLM
BATCH_TOKENS = 2048

Pair = tuple[list[int], list[int]]  # a context and its continuation


class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self._model, self._tokenizer = trained.model, trained.tokenizer
        self._window = trained.checkpoint.spec.seq_len

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_id

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        return encode(self._tokenizer, string)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each request ends in a Pair. A continuation beyond the window is scored in parts."""
        parts = [
            (i, part) for i, request in enumerate(requests) for part in self._windows(*request[-2:])
        ]
        parts.sort(key=lambda item: -sum(map(len, item[1])))
        results = [(0.0, True)] * len(requests)
        start = 0
        while start < len(parts):
            batch = parts[start : start + max(1, BATCH_TOKENS // sum(map(len, parts[start][1])))]
            for (i, _part), (score, greedy) in zip(
                batch, self._score([p for _, p in batch]), strict=True
            ):
                results[i] = (results[i][0] + score, results[i][1] and greedy)
            start += len(batch)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        pairs = [([self.eot_token_id], self.tok_encode(request.args[0])) for request in requests]
        return [score for score, _ in self._loglikelihood_tokens(pairs)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        until = options.get("until") or []
        stops, text = [until] if isinstance(until, str) else until, ""
        lengths = (options.get(key) for key in ("max_gen_toks", "max_new_tokens", "max_tokens"))
        is_sampled = options.get("do_sample", bool(options.get("temperature")))
        sampling = Sampling(
            length=next(filter(None, lengths), 256),
            temperature=options.get("temperature", 1) if is_sampled else 0,
            top_k=max(0, options.get("top_k") or 0),
            top_p=options.get("top_p") or 1,
            seed=int(torch.randint(2**31, ())),  # which the harness has seeded
        )
        for part in stream_text(self._model, self._tokenizer, prompt, sampling):
            text += part
            if found := [text.index(stop) for stop in stops if stop and stop in text]:
                return text[: min(found)]
        return text

    def _windows(self, context: list[int], continuation: list[int]) -> Iterator[Pair]:
        if (
            begin := self._tokenizer.begin_ids
        ):  # in place of the end token that stands for no context
            context = begin + context * (context != [self.eot_token_id])
        context = context or [self.eot_token_id]
        ids = context + continuation
        for start in range(len(context), len(ids), self._window):
            stop = min(start + self._window, len(ids))
            yield ids[max(0, stop - self._window - 1) : start], ids[start:stop]

    @torch.no_grad()
    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        model, device = self._model, self._model.head.device
        ids = pad_sequence([torch.tensor(a + b) for a, b in pairs], batch_first=True).to(device)
        hidden = model.norm(model.residual(ids[:, :-1], torch.float32))
        results = []
        for row, (context, continuation) in enumerate(pairs):
            first, stop = len(context), len(context) + len(continuation)
            logits, targets = (
                F.linear(hidden[row, first - 1 : stop - 1], model.head),
                ids[row, first:stop],
            )
            score = -F.cross_entropy(logits, targets, reduction="sum").item()
            results.append((score, bool((logits.argmax(-1) == targets).all())))
        return results


def run_tasks(
    trained: Trained, tasks: str | None, include_path: str | None, limit: int | None
) -> dict[str, dict[str, float]]:
    """`tasks` lists names, or folders of definitions. With none, all of `include_path` runs."""
    wanted = [tasks] if tasks and Path(tasks).is_dir() else (tasks or include_path or "").split(",")
    folders = [item for item in wanted if Path(item).is_dir()]
    if include_path and not Path(include_path).is_dir():
        raise InputError(f"--include-path {include_path} is not a folder. Check the path.")
    names = [item.strip() for item in wanted if item not in folders]
    manager = import_extra("lm_eval.tasks", "eval").TaskManager(
        include_path=[*folders, *filter(None, [include_path])], include_defaults=bool(names)
    )
    for name in names:
        if name not in manager.all_tasks:
            advice = suggest(name, manager.all_tasks, otherwise="Try blimp.")
            raise InputError(f"lm-eval has no task {name}. {advice}")
    names += [name for folder in folders for name in _defined_in(Path(folder))]
    try:
        report = lm_eval.simple_evaluate(
            HarnessModel(trained),
            tasks=names,
            task_manager=manager,
            limit=limit,
            log_samples=False,
            bootstrap_iters=1000,
        )
    except Exception as error:
        raise IvmeError(
            f"lm-eval failed: {error!r}\nBuilt-in tasks download their data from Hugging Face, so "
            "check the network, or give --tasks a folder of local definitions."
        ) from error
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in metrics.items()
            if "," in name and isinstance(value, int | float) and math.isfinite(value)
        }
        for task, metrics in report["results"].items()
    }


def _defined_in(folder: Path) -> list[str]:
    try:
        # BaseLoader leaves the harness's own tags, such as !function, as plain text.
        files = [
            yaml.load(path.read_bytes(), yaml.BaseLoader) for path in sorted(folder.rglob("*.yaml"))
        ]
    except yaml.YAMLError as error:
        raise InputError(f"A task definition in {folder} is not valid YAML: {error}") from error
    names = [
        file["task"]
        for file in files
        if isinstance(file, dict) and isinstance(file.get("task"), str)
    ]
    if not names:
        raise InputError(f"{folder} defines no task. It needs .yaml files with a 'task' key.")
    return names
