"""Hydra's flags that print something and stop. Completion waits for this, so it imports little."""

from __future__ import annotations

from argparse import Namespace

from ivme_train.config.composer import Composer
from ivme_train.errors import InputError


def inspect_command(arguments: Namespace) -> int:
    if arguments.package and not arguments.cfg:
        raise InputError(f"-p chooses what --cfg prints. Use --cfg job -p {arguments.package}.")
    composer = Composer(arguments.config_dir, arguments.config_name)
    if arguments.shell_completion:
        composer.complete(arguments.overrides, arguments.parser)
    elif arguments.cfg == "job" and not arguments.package:
        from ivme_train.runs.folder import config_yaml

        config = composer.compose(arguments.overrides, arguments.multirun).config()
        print(config_yaml(config), end="")
    else:
        composer.show(arguments, arguments.parser)
    return 0
