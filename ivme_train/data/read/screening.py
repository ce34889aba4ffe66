"""Recognises what a model should not learn: secrets, and data that is only encoded as text."""

from __future__ import annotations

import re
from pathlib import PurePath

_SECRET_NAME = re.compile(
    r"""
    (
        id_(rsa|dsa|ecdsa|ed25519)([-_][\w-]+)? | [\w-]+_(rsa|ecdsa|ed25519)
      | .*\.(env|pem|key|ppk|p8|p12|pfx|jks|keystore|kdbx|ovpn|tfvars|tfstate|secrets?)
      | (.*\.)?env\.(local|dev|development|test|staging|prod|production)
      | (secrets?|credentials?|passwords?|api[-_]?keys?)(\.txt)?
      | (.*[-_.])?(secrets?|credentials?)(\.\w+)?\.(json|ya?ml|toml|ini|cfg|conf|properties|xml)
      | (client_secret|service[-_]?account).*\.json | tokens?\.json | .*\.tfvars\.json
      | (.*_)?(accesskeys|credentials)\.csv
      | kubeconfig(\.ya?ml)? | htpasswd | _?netrc | pgpass(\.conf)? | wp-config\.php
    )
    (\.(bak|backup|old|orig))?
    """,
    re.VERBOSE,
)
# Each pattern begins with plain letters, which makes the search fast, and has a bounded length.
_KEYS = [
    re.compile(pattern)
    for pattern in (
        r"PRIVATE KEY(?: BLOCK)?-----(?s:.{1,200}?)[A-Za-z0-9+/]{20}",  # SSH, TLS and PGP
        r"AKIA(?![A-Z2-7]{9}EXAMPLE)[A-Z0-9]{16}\b",  # AWS
        r"AIza[\w-]{35}(?![\w-])",  # Google
        r"gh[pousr]_[A-Za-z0-9]{36}\b",  # GitHub
        r"github_pat_\w{60}",
        r"hf_(?![xX]{8})[A-Za-z]{34}\b",  # Hugging Face
        # OpenAI, Anthropic and Stripe
        r"sk(?<!\wsk)(?:-proj-|-ant-|_live_|-(?=[A-Za-z0-9]{32}))(?=[\w-]{0,40}\d)[\w-]{24}",
        r"xox[abprs]-\d{6}[\w-]{10}",  # Slack
    )
]
# A long value of letters and digits that is assigned to one of these names, in lower-case text.
_ASSIGNED = (
    r"""(?:_\w{0,30})?(?:["']? *[=:] *["']|=|: )"""
    r"(?=[\w+/-]{0,40}\d)(?=[\w+/-]{0,40}[a-z])[\w+/-]{20,200}={0,2}"
)
_ASSIGNMENTS = [
    re.compile(rf"""{name}{_ASSIGNED}(?:["']|$)""", re.MULTILINE | re.ASCII)
    for name in ("secret", "password", "api_?key", "token")
]
_LONG_WORD = re.compile(r"[A-Za-z0-9+/=_-]{60,}")
_DIGIT = re.compile(r"[0-9]")
_LETTER = re.compile(r"[A-Za-z]")
FEWEST_ENCODED_CHARS = 256


def has_secret_name(path: str) -> bool:
    """Return whether a file is named as private keys, passwords and their like are."""
    return bool(_SECRET_NAME.fullmatch(PurePath(path).name.lower()))


def holds_secret(text: str) -> bool:
    """Return whether a text has a private key, a service's token, or a long password in it."""
    if any(pattern.search(text) for pattern in _KEYS):
        return True
    lower_case = text.lower()
    return any(pattern.search(lower_case) for pattern in _ASSIGNMENTS)


def is_mostly_encoded(text: str) -> bool:
    """Return whether most of a text is base64 or hexadecimal.

    Those mix letters and digits, which DNA, proteins and long numbers do not.
    """
    if len(text) < FEWEST_ENCODED_CHARS or text.count(" ") > len(text) / 8:  # as in any prose
        return False
    words = _LONG_WORD.findall(text)
    encoded = sum(len(word) for word in words if _DIGIT.search(word) and _LETTER.search(word))
    return encoded > len(text) / 2
