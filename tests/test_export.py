import json
import os
import re
import shlex
import shutil
import subprocess
import unicodedata
from pathlib import Path

import gguf
import pytest
import torch
from helpers import (
    EVERY_LEVER,
    ROOT,
    die_at_sync,
    exit_code,
    prose,
    read_json,
    snapshot,
    spawn,
    summary,
    written,
)

import ivme_train
from ivme_train.events import Listener
from ivme_train.hf import export_hf
from ivme_train.hf.pretrained import open_pretrained
from ivme_train.model import transformer
from ivme_train.model.build import model_from_weights

TEXTS = [
    "The cat didn't sit on the mat, and then 42 dogs ran.",
    "İstanbul'da ığdır çiçeği ŞÖYLE büyür.",
    "def f(x):\n    if x  >= 10:\n\t\treturn {'a': x**2}  # café 🙂",
]
LOUD = ["model.init_std=0.3", "model.heads=4", "adamw_lr=0.01"]
OPTIONS = [
    [],
    ["model.tie_embeddings=false", "model.kv_heads=2"],
    ["model.qk_norm=true", "model.kv_heads=1"],
    ["model.qk_norm=true", "model.pattern=ca", "model.tie_embeddings=false"],
]
MACHINE = ["device=cpu", "precision=fp32", "compile=false", "threads=1"]
IDS = torch.arange(1, 33)[None]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def needs_llama_cpp(test):
    is_installed = pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp")
    return pytest.mark.integration(is_installed(test))


def assert_is_a_valid_parent(export, model):
    parent = open_pretrained(export, Listener())
    torch.testing.assert_close(parent.weights(), model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(model_from_weights(parent.model, parent.weights())(IDS), model(IDS))


@pytest.mark.parametrize("options", OPTIONS)
def test_transformers_loads_the_same_model(cli, small, options, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    plan = cli(*small, *LOUD, *options, "out=run").out
    cli("export", "run", "--format", "hf", "--out", "hf")
    ours, tokenizer = ivme_train.load("run")
    theirs = AutoModelForCausalLM.from_pretrained("hf")
    stock = "Lfm2" if "c" in ours.config.pattern else "Qwen3" if ours.config.qk_norm else "Llama"
    assert type(theirs).__name__ == f"{stock}ForCausalLM" and f"stock {stock}), and gguf" in plan
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)
    for text in [*TEXTS, "a <|endoftext|> b"]:
        assert AutoTokenizer.from_pretrained("hf")(text).input_ids == tokenizer.encode(text).ids
    card = Path("hf/README.md").read_text(encoding="utf-8")
    assert (
        f"{summary('run')['val_bpb']:.4f}" in card and "decay_frac" in card and "/tmp" not in card
    )
    assert_is_a_valid_parent("hf", ours)

    real = transformer.rotate  # The other RoPE layout must be far outside the tolerance.
    monkeypatch.setattr(
        transformer,
        "rotate",
        lambda x, rope: real(torch.cat([x[..., ::2], x[..., 1::2]], -1), rope),
    )
    assert (ours(IDS) - theirs(IDS).logits).abs().max() > 0.01


def llama_cpp(program, *arguments):
    command = [program, "-m", "model.gguf", *arguments]
    one_thread = os.environ | {"OMP_THREAD_LIMIT": "1"}
    return subprocess.check_output(command, env=one_thread, encoding="utf-8", timeout=120)


def llama_cpp_ids(text):
    Path("prompt").write_text(text, encoding="utf-8")
    return json.loads(llama_cpp("llama-tokenize", "-f", "prompt", "--no-escape", "--ids"))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("options", "dtype"), [*((o, "f16") for o in OPTIONS[1:]), (["model.ffn=70"], "q8_0")]
)
def test_llama_cpp_gives_the_same_tokens_and_continuation(cli, small, options, dtype):
    # A model that knows its text by heart has wide margins, which rounding cannot upset.
    counting = " ".join(
        f"{a} {b} {c}" for a in ("cat", "dog", "İz") for b in ("sat", "ran") for c in ("on", "up")
    )
    Path("a.jsonl").write_text("\n".join(map(json.dumps, [counting, *TEXTS] * 30)))
    cli(*small, *LOUD, *options, "data.path=a.jsonl", "steps=160", "log_every=80", "out=run")
    cli("export", "run", "--format", "gguf", "--dtype", dtype, "--out", "model.gguf")
    tokenizer = ivme_train.load("run")[1]
    for text in TEXTS:
        assert llama_cpp_ids(text) == tokenizer.encode(text).ids
    whole = cli("sample", "run", counting[:21], "--length", 20, "--temperature", 0).out
    expected = whole[21:]
    assert len(expected) > 30
    # Not llama-completion, which drops the end of its output when the machine is busy.
    printed = llama_cpp("llama-simple", "-n", "20", counting[:21])
    assert printed.strip() == counting[:21] + expected.rstrip()


@needs_llama_cpp
def test_llama_cpp_loads_a_tokenizer_without_merges(cli, small):
    cli(*(o for o in small if "vocab_size" not in o), "tokenizer.name=bytes", "out=run")
    cli("export", "run", "--format", "gguf", "--out", "model.gguf")
    assert llama_cpp_ids(TEXTS[1]) == ivme_train.load("run")[1].encode(TEXTS[1]).ids


@pytest.mark.parametrize("options", [["model.xsa=true", "model.kv_heads=2"], EVERY_LEVER])
def test_other_options_leave_with_their_own_code(cli, small, options):
    from transformers import AutoModelForCausalLM

    assert "No gguf" in cli(*small, *LOUD, *options, "out=run").out
    assert "XSA" in cli("export", "run", "--format", "gguf", "--out", "new", code=2).err
    cli("export", "run", "--format", "hf", "--out", "hf")
    assert "ivme_train" not in Path("hf/modeling_ivme.py").read_text() and not Path("new").exists()
    ours = ivme_train.load("run")[0]
    theirs = AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)

    assert_is_a_valid_parent("hf", ours)

    prompts = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 3]])  # the second is padded on the left
    settings = {"max_new_tokens": 9, "min_new_tokens": 9, "attention_mask": prompts > 0}
    made = theirs.generate(prompts, **settings, output_logits=True, return_dict_in_generate=True)
    assert made[-1].get_seq_length() == 12
    for row, padding in enumerate([0, 2]):
        expected = ours(made.sequences[row : row + 1, padding:-1])[0, -9:]
        torch.testing.assert_close(torch.stack(made.logits)[:, row], expected, atol=1e-4, rtol=0)
    beams = [theirs.generate(prompts, **settings, num_beams=3, use_cache=c) for c in (True, False)]
    assert torch.equal(*beams)


@pytest.mark.parametrize(
    ("file", "change", "says"),
    [
        ("config.json", {"rope_theta": 2.0}, "logits"),
        ("tokenizer.json", {"normalizer": {"type": "NFKD"}}, "other tokens"),
    ],
)
def test_an_export_that_would_be_another_model_is_not_written(
    cli, small, monkeypatch, file, change, says
):
    def write_wrongly(trained, folder, card):
        export_hf.write_hf(trained, folder, card)
        (folder / file).write_text(json.dumps(read_json(folder / file) | change))

    cli(*small, *LOUD, "steps=4", "out=run")
    monkeypatch.setattr("ivme_train.hf.export.write_hf", write_wrongly)
    assert says in cli("export", "run", "--format", "hf", "--out", "hf", code=1).err
    assert [path.name for path in Path().iterdir()] == ["run"]


@needs_llama_cpp
def test_a_gguf_that_llama_cpp_splits_otherwise_is_not_written(cli, trained, monkeypatch):
    command = ["export", trained, "--format", "gguf", "--out"]
    assert "Checked: llama.cpp" in cli(*command, "good.gguf").out
    add_merges = gguf.GGUFWriter.add_token_merges
    monkeypatch.setattr(gguf.GGUFWriter, "add_token_merges", lambda w, all: add_merges(w, all[:5]))
    assert "other tokens" in cli(*command, "bad.gguf", code=1).err
    assert not Path("bad.gguf").exists()


# A Bengali letter that NFC takes apart, and accents that it puts together.
AS_TYPED = "\u09ac\u09bf\u09b7\u09df vie\u0323\u0302t cafe\u0301"


@pytest.mark.parametrize("stored", [False, True])
def test_text_as_it_is_typed_gets_the_same_ids_everywhere(cli, small, stored):
    from transformers import AutoTokenizer

    if stored:  # Its release trained on NFC alone.
        shutil.copytree(ROOT / "tests/fixtures/52eb3b9/parent", "run")
    else:
        cli(*small, f"data.path={written('a.txt', f'{AS_TYPED} ' * 300)}", "steps=4", "out=run")
    cli("export", "run", "--format", "hf", "--out", "hf")
    tokenizer = ivme_train.load("run")[1]
    ids = tokenizer.encode(AS_TYPED).ids
    assert AutoTokenizer.from_pretrained("hf").encode(AS_TYPED) == ids
    assert open_pretrained("run", Listener()).tokenizer.plain_ids(AS_TYPED) == ids
    assert json.loads(cli("score", "run", written("b.txt", AS_TYPED)).out)["tokens"] == len(ids)
    assert tokenizer.decode(ids) == (unicodedata.normalize("NFC", AS_TYPED) if stored else AS_TYPED)
    assert stored or len(ids) == 3
    shown = cli("export", "run", "--format", "gguf", "--out", "model.gguf").out
    assert ("NFC" in shown) == ("NFC" in Path("README.md").read_text("utf-8")) == stored


def test_an_export_overwrites_only_when_told_and_never_half(cli, trained, monkeypatch):
    command = ["export", trained, "--format", "hf", "--out"]
    cli(*command, "hf")
    assert "--force" in cli(*command, "hf", code=2).err
    cli(*command, "hf", "--force")
    assert "other files" in cli(*command, trained, "--force", code=2).err
    monkeypatch.setattr(export_hf, "write_text", lambda *_: Path("no/such/file").read_text())
    cli(*command, "hf", "--force", code=1)
    cli(*command, "new", code=1)
    assert [path.name for path in Path().iterdir()] == ["hf"] and Path("hf/README.md").exists()


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors"])
@pytest.mark.parametrize("exported", [False, True])
def test_force_never_replaces_a_users_file(cli, trained, name, exported):
    command = ["export", trained, "--force", "--format", "hf", "--out", "hf"]
    cli(*command) if exported else Path("hf").mkdir()
    with Path("hf", name).open("a") as file:
        file.write("mine")
    before = snapshot(".")
    assert name in cli(*command, code=2).err
    assert (
        "not a GGUF as ivme-train wrote it"
        in cli(*command[:4], "gguf", "--out", f"hf/{name}", code=2).err
    )
    assert snapshot(".") == before


def test_a_gguf_replaces_only_itself_and_its_untouched_companions(cli, trained):
    def export(name, *flags, code=0):
        return cli("export", trained, "--format", "gguf", "--out", name, *flags, code=code)

    export("a.gguf")
    export("b.gguf")
    assert "./a.gguf" in Path("Modelfile").read_text()
    assert "./b.gguf" in Path("b.Modelfile").read_text()
    Path("README.md").write_text("mine")
    card = Path("b.README.md").read_bytes()
    export("a.gguf", "--force")
    export("b.gguf", "--force", "--step", 16)
    assert Path("README.md").read_text() == "mine" and Path("a.README.md").exists()
    assert Path("b.README.md").read_bytes() != card and len(list(Path().iterdir())) == 7

    theirs = gguf.GGUFWriter("c.gguf", "llama")
    theirs.add_type("model")
    theirs.write_header_to_file()
    theirs.write_kv_data_to_file()
    theirs.close()
    assert "not a GGUF as ivme-train wrote it" in export("c.gguf", "--force", code=2).err


@pytest.mark.parametrize(
    "options",
    [
        ["optim=muon_tuned", "data.path=[a/x.txt,b/x.txt]", "data.separator=\\n"],
        ["recipe=quick", "data.path=a/x.txt"],
        ["optim=adamw", "schedule=cosine", "tokenizer.name=bytes", "data.path=a/x.txt"],
        [
            "data.sources={one:{path:a/x.txt,weight:3},two:{path:'<b>|`.txt',weight:1}}",
            "+optim.groups.first={match:blocks.0.mlp.*,optimizer:frozen}",
        ],
    ],
)
def test_the_card_is_valid_and_its_command_repeats_the_run(cli, small, options, tmp_path):
    from huggingface_hub import ModelCard
    from markdown_it import MarkdownIt

    for seed, name in enumerate(["a/x.txt", "b/x.txt", "<b>|`.txt"]):
        written(name, prose(600, seed))
    cli(*(o for o in small[:-1] if "vocab_size" not in o), "steps=5", *options, "out=run")
    cli("export", "run", "--format", "hf", "--out", "hf")
    card = ModelCard.load("hf/README.md")
    assert card.data.pipeline_tag == "text-generation" and str(tmp_path) not in card.content
    assert card.data.eval_results[0].metric_value == round(summary("run")["val_bpb"], 4)
    markdown = MarkdownIt().enable("table")
    page = markdown.render(card.text)
    assert "<b>" not in page
    if "sources" in options[0]:
        assert "<td><code>&lt;b&gt;|`.txt</code></td>\n<td>1</td>\n<td>160</td>" in page

    (command,) = (part.content for part in markdown.parse(card.text) if part.info == "bash")
    written("x.txt", Path("a/x.txt").read_bytes())
    cli(*shlex.split(command)[1:], *MACHINE, "out=again")
    assert summary("again")["weights_sha256"] == summary("run")["weights_sha256"]


def test_a_run_on_prepared_data_is_compared_and_its_card_names_the_folder(cli, small, trained):
    cli("prepare", *small, "data.val_fraction=0.1", "out=tokens")
    cli(*small[:-1], "data.path=tokens", "steps=4", "out=run")
    cli("export", "run", "--format", "hf", "--out", "hf")
    ours, other = json.loads(cli("eval", "run", trained, "--json").out)
    assert ours["bytes"] == other["bytes"] == summary(trained)["val_bytes"]  # Neither saw these.
    (command,) = re.findall("^ivme-train .*", Path("hf/README.md").read_text("utf-8"), re.M)
    cli(*shlex.split(command)[1:], *MACHINE, "out=again")
    assert summary("again")["weights_sha256"] == summary("run")["weights_sha256"]


def card_of(cli, run, *flags):
    shown = cli("export", run, "--format", "hf", "--out", "hf", "--force", *flags).text
    return Path("hf/README.md").read_text("utf-8"), shown


def test_a_card_has_no_command_once_the_run_has_gained_text(cli, small):
    cli(*small, "steps=6", "out=run")
    cli("resume", "run", "steps=10")
    assert re.search("^ivme-train .*steps=10", card_of(cli, "run")[0], re.M)
    written("new.txt", prose(600, seed=5).upper())
    cli("resume", "run", "+data.sources.new={path:new.txt,weight:0,decay_weight:1}")
    card, _ = card_of(cli, "run", "--step", 10)
    assert "repeats" not in card and "\nivme-train " not in card and "`new.txt`" in card


def test_a_card_calls_only_unseen_text_held_out(cli, small, trained):
    assert "held out" in card_of(cli, trained)[0]
    cli(*small, small[-1].replace("data.path", "data.val_path"), "steps=4", "out=run")
    card, _ = card_of(cli, "run")
    assert "held out" not in card and "also in the training text" in card


def test_a_fine_tune_that_is_worse_than_its_parent_says_so(cli, tiny_text, trained):
    unlike = [f"data.path={written('a.txt', prose(600, 1).upper())}", "adamw_lr=0.03"]
    usual = f"data.val_path={written('b.txt', prose(100, 2))}"
    cli(*tiny_text, *unlike, usual, f"init_from={trained}", "steps=8", "out=worse")
    for text in card_of(cli, "worse"):
        assert "worse than its parent" in " ".join(text.split())
        assert f"{summary('worse')['parent_val_bpb']:.4f}" in text
    cli(*tiny_text, f"init_from={trained}", "steps=8", "out=better")
    assert "worse than" not in "".join(card_of(cli, "better"))


def die_while_exporting():
    from ivme_train.hf import model_card

    model_card.repeating_command = lambda spec: None  # A new process would compose every preset.
    die_at_sync(1)


@pytest.mark.integration
@pytest.mark.parametrize(("kind", "file"), [("hf", "model.safetensors"), ("gguf", "")])
def test_a_link_is_followed_and_a_killed_export_is_cleared(cli, trained, kind, file):
    Path("link").symlink_to("real")
    command = ["export", trained, "--force", "--format", kind, "--out", "link"]
    for _ in ("new", "there"):
        assert exit_code(spawn(command, "log", die_while_exporting)) == -9
        assert list(Path().rglob("*.partial"))
        cli(*command)
        assert Path("link").is_symlink() and Path("real", file).is_file()
        assert not list(Path().rglob("*.partial"))


def test_the_working_folder_or_a_mount_point_is_filled_in_place(cli, trained):
    Path("lost+found").mkdir()
    inode = os.stat(".").st_ino
    for flags in ([], ["--force"]):
        cli("export", trained, "--format", "hf", "--out", ".", *flags)
        assert Path("config.json").exists() and os.stat(Path.cwd()).st_ino == inode


def from_hub(name):
    """Skips only where the hub cannot be reached."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download(name, "config.json")
    except LocalEntryNotFoundError:
        pytest.skip(f"cannot reach {name}")
    return name


@pytest.mark.integration
def test_a_real_llama_gives_transformers_logits():
    from transformers import AutoModelForCausalLM

    source = open_pretrained(from_hub(SMOL), Listener())
    ours = model_from_weights(source.model, source.weights())
    theirs = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = torch.tensor([source.tokenizer.plain_ids(" ".join(TEXTS))])
    with torch.no_grad():
        torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.integration
def test_a_hub_tokenizer_decides_the_vocabulary(cli, small):
    name = from_hub("openai-community/gpt2")
    cli(
        *(o for o in small if "vocab_size" not in o), f"tokenizer.name={name}", "steps=4", "out=run"
    )
    model, tokenizer = ivme_train.load("run")
    assert model.config.vocab_size == 50257 and tokenizer.encode("Hello world").ids == [15496, 995]
