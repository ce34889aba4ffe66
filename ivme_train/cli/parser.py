"""What every command's parser starts from."""

from __future__ import annotations

import argparse


def command(name: str, handler: str, description: str) -> argparse.ArgumentParser:
    """`handler` is "module:function" in this package. It is imported only when it runs."""
    parser = argparse.ArgumentParser(
        f"ivme-train {name}".strip(),
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(handler=handler)
    return parser
