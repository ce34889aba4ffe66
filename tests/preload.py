"""Pays once for what every command repeats. The tests and their fork server both import it."""

import copy
import os
import pickle

import torch._dynamo  # noqa: F401
from hydra._internal.config_repository import ConfigRepository
from hydra.core.override_parser.overrides_parser import OverridesParser

import ivme_train.api.sweeps
import ivme_train.api.training
import ivme_train.reporting.closing  # noqa: F401
from ivme_train.config.composer import Composer
from ivme_train.config.loader import Loader
from ivme_train.model.size import forward_pass

real_parse_rule, parsed = OverridesParser.parse_rule, {}


def parse_rule(self, text, rule):
    key = text, rule, self.functions.functions["range"]  # a sweep has its own range()
    if key not in parsed:
        parsed[key] = real_parse_rule(self, text, rule)
    return copy.deepcopy(parsed[key])


def remembered(method):
    """Cache a step of composing, unless the user's files, which tests rewrite, take part."""
    results = {}

    def call(self, *arguments, **named):
        if any(source.scheme() == "file" for source in self.get_sources()):
            return method(self, *arguments, **named)
        key = repr([arguments, {name: value for name, value in named.items() if name != "repo"}])
        if key not in results:
            results[key] = pickle.dumps(method(self, *arguments, **named))
        return pickle.loads(results[key])

    return call


os.fsync = lambda descriptor: None  # A killed process keeps its writes. Only a power cut needs it.
OverridesParser.parse_rule = parse_rule
ConfigRepository.load_config = remembered(ConfigRepository.load_config)
Loader.list_groups = remembered(Loader.list_groups)
Loader._compose_config_from_defaults_list = remembered(Loader._compose_config_from_defaults_list)
forward_pass(Composer().config(["model.layers=1"]).model)  # which imports torch's meta kernels
