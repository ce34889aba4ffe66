"""Runs lm-evaluation-harness on the model as it is, so that every option can be benchmarked."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ivme_train.errors import InputError, IvmeError, import_extra, suggest
from ivme_train.inference.models import require_finite
from ivme_train.inference.sampling import Sampling, encode, stream_text
from ivme_train.runs.trained import LanguageModel
from ivme_train.training.scoring import Row, score_rows

lm_eval = import_extra("lm_eval", "eval")
TemplateLM: Any = import_extra("lm_eval.api.model", "eval").TemplateLM


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """One of our models, with the methods that the harness calls."""

    def __init__(self, opened: LanguageModel) -> None:
        super().__init__()
        self._model = opened.model
        self._tokenizer = opened.tokenizer
        self._window = opened.window

    @property
    def eot_token_id(self) -> int:
        """The token that ends a document."""
        return self._tokenizer.end_id

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        """Return the text's ids, with no special token added."""
        return encode(self._tokenizer, string)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Return the ids of both. A token that spans the join counts for the continuation."""
        whole, alone = self.tok_encode(context + continuation), self.tok_encode(context.rstrip())
        differences = (i for i, (a, b) in enumerate(zip(whole, alone, strict=False)) if a != b)
        shared = min(next(differences, len(alone)), len(whole) - 1 if continuation else len(whole))
        return whole[:shared], whole[shared:]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Return each continuation's log-likelihood, and whether greedy decoding would give it.

        A request ends in the ids of its context and those of its continuation.
        """
        rows = ((i, row) for i, request in enumerate(requests) for row in self._rows(*request[-2:]))
        results = [(0.0, True)] * len(requests)
        for i, score in score_rows(self._model, rows, check_greedy=True):
            likelihood, is_greedy = results[i]
            nats = require_finite(float(score.losses.sum()))
            results[i] = (likelihood - nats, is_greedy and score.is_greedy)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Return the log-likelihood of each whole text."""
        pairs = [([self.eot_token_id], self.tok_encode(request.args[0])) for request in requests]
        return [score for score, _ in self._loglikelihood_tokens(pairs)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Return each prompt's continuation, up to the first of its stop strings."""
        return [self._generate(*request.args) for request in requests]

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        until = options.get("until") or []
        stops = [until] if isinstance(until, str) else until
        lengths = (options.get(key) for key in ("max_gen_toks", "max_new_tokens", "max_tokens"))
        is_sampled = options.get("do_sample", bool(options.get("temperature")))
        sampling = Sampling(
            length=next(filter(None, lengths), 256),
            temperature=options.get("temperature", 1) if is_sampled else 0,
            top_k=max(0, options.get("top_k") or 0),
            top_p=options.get("top_p") or 1,
            seed=random.getrandbits(31),  # Tasks.run has seeded this generator.
        )
        text = ""
        for part in stream_text(self._model, self._tokenizer, prompt, sampling):
            text += part
            found = [text.index(stop) for stop in stops if stop and stop in text]
            if found:
                return text[: min(found)]
        return text

    def _rows(self, context: list[int], continuation: list[int]) -> Iterator[Row]:
        """Yield a row for each window of the continuation, with as much context as fits."""
        if context == [self.eot_token_id]:  # The harness's way to say that there is no context.
            context = []
        context = self._tokenizer.begin_ids + context or [self.eot_token_id]
        ids = context + continuation
        for start in range(len(context), len(ids), self._window):
            stop = min(start + self._window, len(ids))
            earlier = ids[max(0, stop - self._window - 1) : start]
            yield Row.of(earlier, False) + Row.of(ids[start:stop], True)


class Tasks:
    """Tasks whose names have been checked. A folder stands for all its tasks and groups."""

    def __init__(self, wanted: Sequence[str], include_path: str | None = None) -> None:
        if include_path and not Path(include_path).is_dir():
            raise InputError(f"--include-path {include_path} is not a folder. Check the path.")
        folders = [item for item in wanted if Path(item).is_dir()]
        names = [item.strip() for item in wanted if item not in folders]
        defined = [_defined_in(folder) for folder in folders]
        self._manager = import_extra("lm_eval.tasks", "eval").TaskManager(
            include_path=[*folders, *filter(None, [include_path])],
            include_defaults=bool(names) or any(needs_others for _, needs_others in defined),
        )
        for name in names:
            if name not in self._manager.all_tasks:
                advice = suggest(name, self._manager.all_tasks, otherwise="Try blimp.")
                raise InputError(f"lm-eval has no task {name}. {advice}")
        self._names = names + [name for in_folder, _ in defined for name in in_folder]

    @functools.cached_property
    def _loaded(self) -> Any:
        """The tasks with their data, which is read once however often they are scored."""
        loaded: dict[str, Any] = {"tasks": {}, "groups": {}, "group_map": {}}
        # One by one, because the harness refuses a list in which two groups share a task.
        for name in self._names:
            if name not in loaded["tasks"] and name not in loaded["groups"]:
                for kind, found in self._manager.load([name]).items():
                    loaded[kind] = found | loaded[kind]
        return loaded

    def run(
        self, opened: LanguageModel, limit: int | None, with_errors: bool = True
    ) -> dict[str, dict[str, float]]:
        """Return each task's and group's metrics. `with_errors` adds slow standard errors."""
        # The seeds and defaults are simple_evaluate's, which also spends seconds listing packages.
        random.seed(0)
        np.random.seed(1234)
        try:
            for task in self._loaded["tasks"].values():
                task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
                task.set_fewshot_seed(1234)
            report = lm_eval.evaluate(
                HarnessModel(opened),
                self._loaded,
                limit=limit,
                log_samples=False,
                bootstrap_iters=1000 if with_errors else 0,
            )
        except IvmeError:
            raise
        except Exception as error:
            raise IvmeError(
                f"lm-eval failed: {error!r}\nBuilt-in tasks download their data from Hugging Face, "
                "so check the network, or name a folder of local task definitions."
            ) from error
        return {
            task: {
                name.removesuffix(",none"): float(value)
                for name, value in metrics.items()
                if "," in name and isinstance(value, int | float) and math.isfinite(value)
            }
            for task, metrics in report["results"].items()
        }


def _defined_in(folder: str) -> tuple[list[str], bool]:
    """Return the groups and then the tasks of a folder, and whether a group names other tasks."""
    for path in sorted(Path(folder).rglob("*.yaml")):
        try:  # The harness would pass over such a file, and its task would be missing.
            yaml.load(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise InputError(f"A task definition in {folder} is not valid YAML: {error}") from error
    own = import_extra("lm_eval.tasks", "eval").TaskManager(
        include_path=folder, include_defaults=False
    )
    names = [*own.all_groups, *own.all_subtasks]
    if not names:
        raise InputError(f"{folder} defines no task. It needs .yaml files with a 'task' key.")
    members = [member for name in own.all_groups for member in own.task_index[name].cfg["task"]]
    return names, any(member not in own.all_tasks for member in members)
