"""GGUF exports behind llama-server, asked through the openai client."""

import contextlib
import json
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
import tokenizers
import torch
from helpers import wait_for, written
from test_export import needs_llama_cpp
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ivme_train.data.tokenize.template import encode_chat
from ivme_train.events import Listener
from ivme_train.runs.trained import open_trained

REPLIES = {"cat": "the cat sat", "dddddddd": "a dog ran"}
TALK = [
    {"role": "user", "content": "cat"},
    {"role": "assistant", "content": "the cat sat"},
    {"role": "user", "content": "dog"},
]
TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
TURNS += "{% if add_generation_prompt %}[assistant]{% endif %}"


def sentencepiece_parent(spaces, template):
    """A random Llama whose tokenizer, like Llama 2's, adds a BOS and a space to plain text."""
    from transformers import LlamaConfig, LlamaForCausalLM

    specials = ["<unk>", "<s>", "</s>"]
    merges = [("▁", "a"), ("a", "t"), ("▁", "d")]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acdeghnorst"]
    vocab = {token: i for i, token in enumerate([*tokens, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.add_special_tokens(specials)
    if spaces == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spaces, split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": len(vocab), "max_position_embeddings": 128}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**sizes)).save_pretrained("parent")
    written("parent/tokenizer.json", backend.to_str())
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    written("parent/tokenizer_config.json", json.dumps(settings))


def tune_and_export(cli, tiny_text, *options):
    rows = [{"instruction": question, "output": reply} for question, reply in REPLIES.items()]
    written("chats.jsonl", "\n".join(map(json.dumps, rows * 30)))
    data = ["data.path=chats.jsonl", "seq_len=64", "log_every=100", "out=run"]
    cli(*tiny_text, "recipe=finetune", "init_from=parent", *data, *options)
    cli("export", "run", "--format", "gguf", "--out", "model.gguf")


@contextlib.contextmanager
def llama_server():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["llama-server", "-m", "model.gguf", "--jinja", "--port", str(port), "-t", "1"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **body):
        data = json.dumps(body).encode() if body else None
        with direct.open(f"http://127.0.0.1:{port}/{path}", data) as reply:
            return json.load(reply)

    def is_ready():
        assert server.poll() is None, Path("server.log").read_text()
        with contextlib.suppress(OSError):
            return ask("health")

    with open("server.log", "w") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            wait_for(is_ready)
            yield f"http://127.0.0.1:{port}/v1", ask
        finally:
            server.kill()


def assert_same_prompt_ids(ask):
    prompt = ask("apply-template", messages=TALK)["prompt"]
    ours = encode_chat(open_trained("run", Listener()).tokenizer, TALK, prompting=True)[0]
    assert ask("tokenize", content=prompt, add_special=True)["tokens"] == ours


@needs_llama_cpp
@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_gets_the_replies_of_chat_and_sample(cli, tiny_text, trained):
    from openai import DefaultHttpxClient, OpenAI

    def client(url):
        return OpenAI(base_url=url, api_key="none", http_client=DefaultHttpxClient(trust_env=False))

    sentencepiece_parent("first", None)
    tune_and_export(cli, tiny_text, "steps=120", "lr_scale=15")
    with llama_server() as (url, ask):
        assert_same_prompt_ids(ask)
        for question, reply in REPLIES.items():
            assert cli("chat", "run", question, "--temperature", 0).out == reply + "\n"
            messages = [{"role": "user", "content": question}]
            made = client(url).chat.completions.create(model="", messages=messages, temperature=0)
            assert (made.choices[0].message.content, made.choices[0].finish_reason) == (
                reply,
                "stop",
            )

    cli("export", trained, "--format", "gguf", "--out", "model.gguf", "--force")
    with llama_server() as (url, _):
        made = client(url).completions.create(model="", prompt="the", temperature=0, max_tokens=6)
    ours = cli("sample", trained, "the", "--temperature", 0, "--length", 6).out
    assert ours == f"the{made.choices[0].text}\n" and len(ours) > 9


@needs_llama_cpp
@pytest.mark.parametrize(
    ("spaces", "template"),
    [("first", TURNS), ("first", "{{ bos_token }}" + TURNS), ("legacy", None), ("always", TURNS)],
    ids=["text first", "bos first", "legacy", "always"],
)
def test_llama_cpp_gives_a_conversation_the_ids_of_training(cli, tiny_text, spaces, template):
    sentencepiece_parent(spaces, template)
    tune_and_export(cli, tiny_text, "steps=4")
    with llama_server() as (_, ask):
        assert_same_prompt_ids(ask)


def test_the_modelfile_has_the_template_and_the_stop_tokens(cli, tiny_text):
    sentencepiece_parent("first", '{{ bos_token }}"""{{ "{{" }}' + TURNS)
    tune_and_export(cli, tiny_text, "steps=4")
    text = Path("Modelfile").read_text()
    assert text.startswith("FROM ./model.gguf\n") and 'PARAMETER stop "</s>"\n' in text
    assert text.count('"""') == 2
    # Ollama adds the BOS by itself.
    assert r'{{ else }}{{ "\"\"\"{{[user] " }}' in text
    assert '{{ if $last }}{{ "</s>[assistant]" }}{{ else }}{{ "</s>[assistant] " }}' in text
