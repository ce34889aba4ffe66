"""Pays once for what every command repeats. The tests and their fork server both import it."""

import copy
import pickle

import torch._dynamo  # noqa: F401
from hydra._internal.core_plugins import importlib_resources_config_source as packaged
from hydra.core.override_parser.overrides_parser import OverridesParser

import ivme_train.api.sweeps
import ivme_train.api.training
import ivme_train.reporting.closing  # noqa: F401
from ivme_train.config.composer import Composer
from ivme_train.model.size import forward_pass

source, parsed = packaged.ImportlibResourcesConfigSource, {}
real_load_config, real_parse_rule = source.load_config, OverridesParser.parse_rule


def load_config(self, config_path):
    if (key := (self.provider, self.path, config_path)) not in parsed:
        parsed[key] = pickle.dumps(real_load_config(self, config_path))
    return pickle.loads(parsed[key])


def parse_rule(self, text, rule):
    key = text, rule, self.functions.functions["range"]  # a sweep has its own range()
    if key not in parsed:
        parsed[key] = real_parse_rule(self, text, rule)
    return copy.deepcopy(parsed[key])


source.load_config, OverridesParser.parse_rule = load_config, parse_rule
forward_pass(Composer().config(["model.layers=1"]).model)  # which imports torch's meta kernels
