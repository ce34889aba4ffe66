"""Writes the Ollama Modelfile for a GGUF export.

Ollama's templates are written in Go's language, and a model's own in Jinja. We translate by
rendering a few conversations, and reading off the text that stands between the messages.
"""

from __future__ import annotations

import json
import re

from ivme_train.data.tokenize.template import render_chat
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.hf.gguf_tokenizer import prompt_style
from ivme_train.runs.trained import Trained
from ivme_train.text import printable

PLACEHOLDER = "\ue000"  # A private-use character, which no template has in its own text.


def modelfile(trained: Trained, gguf_name: str) -> str:
    """Return the Modelfile's text: the chat template, the stop tokens and the context."""
    tokenizer = trained.tokenizer
    lines = ["FROM ./" + printable(gguf_name).replace("\n", r"\n")]
    if not tokenizer.settings.chat_template:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    else:
        template = _go_template(tokenizer, bool(trained.checkpoint.inputs.has_chats))
        if template:
            lines.append(f'TEMPLATE """{template}"""')
        else:
            lines.append("# The chat template has no simple Go form. The GGUF holds it as Jinja.")
    for token in map(tokenizer.backend.id_to_token, tokenizer.stop_ids):
        if token and token.isprintable() and '"' not in token:  # A Modelfile has no escapes.
            lines.append(f'PARAMETER stop "{token}"')
    lines.append(f"PARAMETER num_ctx {trained.model.config.context}")
    lines.append("PARAMETER repeat_penalty 1")
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: Tokenizer, for_chat: bool) -> str | None:
    """Return the template in Go, or None if it depends on more than the messages' roles."""
    style = prompt_style(tokenizer, for_chat)

    def between(*roles: str) -> list[str]:
        """Return the pieces of text that the template puts around messages with these roles."""
        messages = [{"role": role, "content": PLACEHOLDER} for role in roles]
        text = render_chat(tokenizer, messages, prompting=True)
        if style.adds_bos:  # Ollama would otherwise give the model two.
            text = text.removeprefix(tokenizer.named_tokens["bos_token"])
        return (style.template_prefix + text).split(PLACEHOLDER)

    try:
        start, to_reply, to_user, *rest, end = between(*["user", "assistant"] * 2, "user")
        if rest != [to_reply, to_user] or between("user") != [start, end]:
            return None
    except (InputError, ValueError):
        return None
    try:
        before_system, after_system, _ = between("system", "user")
    except (InputError, ValueError):  # Without a system role, its text opens the first message.
        before_system, after_system = start, "\n\n"
    return (
        f"{{{{ if .System }}}}{_text(before_system)}{{{{ .System }}}}{_text(after_system)}"
        f"{{{{ else }}}}{_text(start)}{{{{ end }}}}\n"
        "{{- range $i, $_ := .Messages }}\n"
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}\n"
        '{{- if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if $last }}}}{_text(end)}{{{{ else }}}}{_text(to_reply)}{{{{ end }}}}\n"
        '{{- else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_text(to_user)}{{{{ end }}}}\n"
        "{{- end }}{{ end }}"
    )


def _text(text: str) -> str:
    """Return the text as a Go constant, in which braces, quotes and white space have no effect."""
    constant = json.dumps(text, ensure_ascii=False)
    escaped = re.sub(
        r"[^ -~]", lambda c: c[0] if c[0].isprintable() else f"\\U{ord(c[0]):08x}", constant
    )
    return f"{{{{ {escaped} }}}}"
