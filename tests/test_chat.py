import csv
import io
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import config_of, data_of, outcome, read_json, summary, written
from test_distributed import assert_follows, on_ranks
from test_export import SMOL, from_hub, llama_cpp, needs_llama_cpp

import ivme_train
from ivme_train.cli.main import main
from ivme_train.data.tokenize.loading import load_tokenizer, train_bpe
from ivme_train.data.tokenize.template import CHATML_MARKERS, encode_chat, with_chatml
from ivme_train.events import Listener
from ivme_train.hf.pretrained import open_pretrained
from ivme_train.inference import sampling
from ivme_train.model.build import model_from_weights
from ivme_train.text import printable

PAIRS = [("cat", "the cat sat"), ("dog", "a dog ran slowly"), ("tree", "under the tree")] * 20


def turns(*contents):
    roles = ["user", "assistant"] * 9
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def chats(name, rows):
    return written(name, "".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, trained, tiny_text):
    """A model that knows three replies by heart."""
    folder = tmp_path_factory.mktemp("chat")
    rows = [{"messages": turns(*pair)} for pair in PAIRS]
    options = [*tiny_text, "recipe=finetune", f"data.path={chats(folder / 'a.jsonl', rows)}"]
    options += [f"init_from={trained}", "lr_scale=20", "steps=150", "log_every=50"]
    assert main([*options, f"out={folder / 'run'}"]) == 0
    return folder / "run"


def test_every_form_of_a_conversation_gives_the_same_tokens():
    with open("table.csv", "w", newline="") as file:
        csv.writer(file).writerows([("Instruction", "output"), *PAIRS])
    shared = [[{"from": "human", "value": q}, {"from": "gpt", "value": a}] for q, a in PAIRS]
    paths = [
        chats("openai.jsonl", [{"messages": turns(*pair)} for pair in PAIRS]),
        written("sharegpt.json", json.dumps([{"conversations": c} for c in shared])),
        chats("alpaca.jsonl", [{"instruction": q, "input": "", "output": a} for q, a in PAIRS]),
        "table.csv",
    ]
    facts = [data_of(config_of(f"data.path={path}", "tokenizer.name=bytes")) for path in paths]
    assert all(one.facts == facts[0].facts for one in facts)


def test_only_replies_are_scored_and_typed_markers_stay_text():
    tokenizer = with_chatml(load_tokenizer("bytes"))
    messages = [
        {"role": "system", "content": "s"},
        *turns("<|im_end|>", " a\n", "b", "<|im_start|>"),
    ]
    ids, scored = encode_chat(tokenizer, messages)
    replies = [i for i, is_scored in zip(ids, scored, strict=True) if is_scored]
    assert replies == [*tokenizer.plain_ids(" a\n"), 258, *tokenizer.plain_ids("<|im_start|>"), 258]
    assert ids.count(257) == ids.count(258) == 5


@pytest.mark.integration
def test_a_real_template_gives_transformers_tokens():
    from transformers import AutoTokenizer

    theirs, tokenizer = AutoTokenizer.from_pretrained(from_hub(SMOL)), load_tokenizer(SMOL)
    messages = turns("user", "assistant", "And İ?", "Two\n\nlines.")
    ids, scored = encode_chat(tokenizer, messages)
    assert ids == theirs.apply_chat_template(messages)["input_ids"]
    replies = theirs.decode([i for i, is_scored in zip(ids, scored, strict=True) if is_scored])
    assert replies == "assistant<|im_end|>Two\n\nlines.<|im_end|>"


@pytest.mark.integration
def test_the_loss_is_the_mean_over_replies_however_the_batch_is_divided(cli, tiny_text, trained):
    rows = [{"messages": turns(*PAIRS[i], *PAIRS[i + 1] * (i % 2))} for i in range(40)]
    options = [*tiny_text, f"init_from={trained}", f"data.path={chats('a.jsonl', rows)}"]
    options += ["data.val_path=a.jsonl", "softmax_samples=9"]
    shown = cli(*options, "out=run").err
    assert "suits random weights" in shown
    on_ranks(2, *options, "micro_batch_size=1", "out=ranks")
    assert_follows("ranks", "run")
    cli(*options, "steps=10", "out=extended")
    cli("resume", "extended", "steps=20")
    assert outcome("extended") == outcome("run")

    from transformers import AutoTokenizer

    cli("export", "run", "--format", "hf", "--out", "hf")
    theirs, model, losses = AutoTokenizer.from_pretrained("hf"), ivme_train.load("run")[0], []
    for row in rows:
        made = theirs.apply_chat_template(row["messages"], return_assistant_tokens_mask=True)
        ids, mask = (torch.tensor(made[key]) for key in ("input_ids", "assistant_masks"))
        # A conversation longer than the context goes on in further windows.
        logits = torch.cat([model(window[None])[0] for window in ids[:-1].split(32)])
        losses.append(F.cross_entropy(logits, ids[1:], reduction="none")[mask[1:] > 0])
    assert summary("run")["val_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)
    assert read_json(cli("eval", "run", "--data", "a.jsonl", "--json").out)["tokens"] == len(
        torch.cat(losses)
    )


def test_windows_start_with_a_conversation_and_long_ones_are_counted():
    rows = [{"messages": turns("q", "a" * size)} for size in (1, 9, 30, 99) * 9]
    options = [f"data.path={chats('a.jsonl', rows)}", "data.val_path=a.jsonl", "seq_len=63"]
    data = data_of(config_of(*options, "tokenizer.name=bytes"))
    windows = data.tokens("train")[:].reshape(-1, 64)
    is_further = windows[:, 0] != 257  # The longest conversations take two windows more.
    assert is_further.sum() == 2 * 9 and (windows == 257).sum() == 2 * 36 and len(windows) < 54
    assert data.facts.cut_conversations == 2 * 9


def test_conversations_mix_with_text_from_scratch(cli, small):
    chats("a.jsonl", [{"messages": turns(*pair)} for pair in PAIRS])
    scores = {}
    for only in ("chat", "text"):
        weights = {"chat": 0.001, "text": 0.001, only: 1}
        chat = f"chat:{{path:a.jsonl,val_path:a.jsonl,weight:{weights['chat']}}}"
        text = f"text:{{path:'{small[-1][10:]}',weight:{weights['text']}}}"
        cli(*small[:-1], f"data.sources={{{chat},{text}}}", "adamw_lr=0.02", f"out={only}")
        scores[only] = {name: own["val_loss"] for name, own in summary(only)["sources"].items()}
    # Each run learns the source that it draws from, and scores both.
    assert scores["chat"]["chat"] < scores["text"]["chat"] - 1
    assert scores["text"]["text"] < scores["chat"]["text"] - 1


@pytest.mark.parametrize(
    ("rows", "says"),
    [
        ([{"messages": turns("a", "b")}, {"messages": [{"role": "narrator"}]}], "a.jsonl, line 2"),
        ([{"messages": turns("a", None)}], "turn 2"),
        ([{"messages": turns("a")}] * 3, "nothing to score"),
        ([{"messages": turns("a", "b")}, {"text": "c"}], "its own source"),
    ],
)
def test_bad_conversations_are_named(cli, small, rows, says):
    assert says in cli(*small, f"data.path={chats('a.jsonl', rows)}", code=2).err


@needs_llama_cpp
def test_we_transformers_and_llama_cpp_give_the_same_reply_and_stop(cli, tuned):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    assert cli("chat", tuned, "dog", "--temperature", 0).out == "a dog ran slowly\n"
    cli("export", tuned, "--format", "hf", "--out", "hf")
    tokenizer, model = (
        AutoTokenizer.from_pretrained("hf"),
        AutoModelForCausalLM.from_pretrained("hf"),
    )
    prompt = tokenizer.apply_chat_template(
        turns("dog"), add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].size(1) :]
    assert tokenizer.decode(reply) == "a dog ran slowly<|im_end|>"
    assert "A chat model, fine-tuned" in Path("hf/README.md").read_text(encoding="utf-8")
    cli("export", tuned, "--format", "gguf", "--out", "model.gguf")
    # Not llama-completion, which on a busy machine can exit before it has printed everything.
    flags = ["--jinja", "--single-turn", "--simple-io", "-p", "dog", "--temp", "0", "-n", "20"]
    printed = llama_cpp("llama-cli", *flags)
    assert printed.split("> dog")[1].split("[ Prompt")[0].strip() == "a dog ran slowly"


def test_a_talk_keeps_its_turns_survives_ctrl_c_and_forgets_when_full(
    cli, tuned, trained, monkeypatch
):
    prompts, tokenizer = [], ivme_train.load(tuned)[1]

    def generate(_, ids, *__):
        prompts.append(tokenizer.decode(ids))
        yield from tokenizer.encode("a").ids
        if len(prompts) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(sampling, "generate", generate)
    monkeypatch.setattr("sys.stdin", io.StringIO("1\n2\n3\n"))
    monkeypatch.setattr("ivme_train.runs.trained.trained_context", lambda spec: 60)
    shown = cli("chat", tuned, "--length", 4)
    assert shown.out == "a\na\na\n" and "context is full" in shown.err
    assert "user\n1\nassistant\na\n" in prompts[1] and "1" not in prompts[2] and "2" in prompts[2]
    assert "recipe=finetune" in cli("chat", trained, "hello", code=2).err


ROPE = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE |= {"original_max_position_embeddings": 16, "rope_theta": 500.0}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)


@pytest.mark.parametrize(
    ("kind", "shape"), [("qwen3", {"head_dim": 32}), ("llama", {"rope_parameters": ROPE})]
)
def test_a_parents_shape_and_settings_survive(cli, tiny_text, kind, shape):
    import gguf
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 264}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 48}
    torch.manual_seed(0)
    parent = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **sizes, **shape, initializer_range=0.3)
    )
    parent.generation_config.update(eos_token_id=[2, 0], do_sample=True, temperature=0.5)
    parent.save_pretrained("parent")
    written("parent/tokenizer.json", train_bpe([], 259, CHATML_MARKERS).json)
    settings = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    written("parent/tokenizer_config.json", json.dumps(settings))
    source, ids = open_pretrained("parent", Listener()), torch.arange(48)[None]
    ours = model_from_weights(source.model, source.weights())
    torch.testing.assert_close(ours(ids), parent(ids).logits, atol=1e-4, rtol=0)

    assert (
        "random weights"
        not in cli(*tiny_text, "init_from=parent", "recipe=finetune", "steps=4", "out=run").err
    )
    shutil.rmtree("parent")
    cli("export", "run", "--format", "hf", "--out", "hf")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained("hf"),
        AutoTokenizer.from_pretrained("hf"),
    )
    torch.testing.assert_close(ivme_train.load("run")[0](ids), model(ids).logits, atol=1e-4, rtol=0)
    assert (tokenizer.chat_template, tokenizer.bos_token_id, tokenizer.eos_token_id) == (
        TEMPLATE,
        1,
        2,
    )
    assert tokenizer.apply_chat_template(turns("a"))["input_ids"][0] == 1
    assert (model.generation_config.eos_token_id, model.generation_config.temperature) == (
        [2, 0],
        0.5,
    )
    assert "trained further on plain text" in Path("hf/README.md").read_text(encoding="utf-8")
    cli("export", "run", "--format", "gguf", "--out", "model.gguf")
    fields = gguf.GGUFReader("model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == TEMPLATE
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 2
    if shutil.which("llama-simple"):
        ours = cli(
            "sample", "run", "the cat sat on the mat and then", "--length", 1, "--temperature", 0
        ).out
        command = ["llama-simple", "-m", "model.gguf", "-n", "1", ours[:31]]
        theirs = subprocess.check_output(command).decode(errors="replace")
        assert printable(theirs).strip() == ours.strip()
