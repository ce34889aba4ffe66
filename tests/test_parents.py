"""Models from transformers: as parents, and as models to score and sample."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from helpers import outcome, prose, read_json, summary, written
from safetensors.torch import load_file, save_file

import ivme_train
from ivme_train.data.tokenize.loading import load_tokenizer, train_bpe
from ivme_train.events import Listener
from ivme_train.hf.export_hf import write_model
from ivme_train.hf.pretrained import open_pretrained
from ivme_train.inference.models import open_model
from ivme_train.inference.sampling import Sampling, generate
from ivme_train.model.build import model_from_weights
from ivme_train.runs.folder import RunFolder

IDS = torch.arange(1, 41)[None]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 257}
SIZES |= {"max_position_embeddings": 48, "initializer_range": 0.2, "intermediate_size": 48}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 24}
LINEAR = {"rope_type": "linear", "factor": 8.0}
KINDS = {
    "gpt2": {},
    "gpt_neox": {},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED | {"sliding_window": 9},
    "gemma": GROUPED,
    "gemma2": GROUPED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    "gemma3_text": GROUPED | {"sliding_window": 9},
    "llama": {"attention_bias": True, "rope_parameters": YARN},
    "qwen3": GROUPED | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
}


def saved_parent(kind, folder="parent", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings))
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) * 0.2
    model.save_pretrained(folder)
    written(f"{folder}/tokenizer.json", load_tokenizer("bytes").json)
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    written(f"{folder}/tokenizer_config.json", json.dumps(names))
    return model.eval()


def loaded(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def imported():
    parent = open_pretrained("parent", Listener())
    return model_from_weights(parent.model, parent.weights())


def change_config(**changes):
    path = Path("parent/config.json")
    settings = {k: v for k, v in (read_json(path) | changes).items() if v is not ...}
    path.write_text(json.dumps(settings))


def change_tensors(**changes):
    tensors = load_file("parent/model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, "parent/model.safetensors", {"format": "pt"})


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_parent_has_transformers_logits_and_keeps_packed_sequences_apart(kind):
    theirs = saved_parent(kind, **KINDS[kind])
    ours = imported().train()
    assert_same_logits(ours, theirs)
    positions = torch.cat([torch.arange(15), torch.arange(25)])[None]
    packed = ours.logits(ours.hidden_states(IDS, positions))
    torch.testing.assert_close(packed[:, 15:], theirs(IDS[:, 15:]).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "gemma2"])
def test_a_parent_trains_with_muon_resumes_and_exports(cli, tiny_text, kind):
    from transformers import AutoTokenizer

    before = saved_parent(kind, **KINDS[kind]).state_dict()
    options = [*tiny_text, "recipe=finetune", "init_from=parent", "seq_len=16", "warmup=1"]
    if kind == "qwen2":  # Conversations add two tokens to the vocabulary.
        rows = ({"instruction": str(i), "output": "the cat"} for i in range(40))
        written("chats.jsonl", "\n".join(map(json.dumps, rows)))
        options += ["data.path=chats.jsonl", "seq_len=48"]
    cli(*options, "steps=10", "out=run")
    cli(*options, "steps=6", "out=extended")
    cli("resume", "extended", "steps=10")
    assert outcome("extended") == outcome("run")

    cli("export", "run", "--format", "hf", "--out", "hf")
    (ours, tokenizer), theirs = ivme_train.load("run"), loaded("hf")
    assert theirs.config.model_type == kind and "parent" not in Path("hf/config.json").read_text()
    assert_same_logits(ours, theirs)
    text = "İz 1234  café's\n"
    assert AutoTokenizer.from_pretrained("hf").encode(text) == tokenizer.encode(text).ids
    assert not any(torch.equal(before[name], w) for name, w in theirs.state_dict().items())
    assert kind in cli("export", "run", "--format", "gguf", "--out", "a.gguf", code=2).err

    state = load_file(max(Path("run/checkpoints").iterdir()) / "optimizer.safetensors")
    for name, weight in ours.named_parameters():
        in_muon = any(name in key and "momentum" in key for key in state)
        assert in_muon == (weight.ndim == 2 and any(map(str.isdecimal, name.split(".")))), name
        if name.endswith("c_fc.weight"):
            assert weight.shape == (128, 32)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_stored_head_that_differs_is_not_tied(kind):
    saved_parent(kind, tie_word_embeddings=True, num_key_value_heads=2)
    embedding = load_file("parent/model.safetensors")["model.embed_tokens.weight"]
    for head, is_tied in ((embedding.flip(0), False), (embedding, True)):
        change_tensors(**{"lm_head.weight": head})
        assert imported().config.tie_embeddings == is_tied
        assert_same_logits(imported(), loaded("parent"))


def test_keys_that_a_config_leaves_out_or_names_the_old_way():
    saved_parent("qwen3", num_key_value_heads=2)
    change_config(head_dim=..., rope_parameters=..., rope_theta=50.0)
    assert not imported().config._target_
    assert_same_logits(imported(), loaded("parent"))
    change_config(rope_scaling={"type": "linear", "factor": 3.0}, hidden_act="gelu")
    assert_same_logits(imported(), loaded("parent"))


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_tensors_that_the_config_has_no_place_for_are_refused_by_name(cli, tiny_text, kind):
    saved_parent(kind, num_key_value_heads=2)
    change_tensors(**{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_same_logits(imported(), loaded("parent"))
    change_config(num_hidden_layers=1, layer_types=...)
    for command in ([*tiny_text, "init_from=parent", "out=run"], ["sample", "parent"]):
        assert "model.layers.1.input_layernorm.weight" in cli(*command, code=2).err
    assert not RunFolder(Path("run")).exists()


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_weights_are_read_under_the_names_and_ties_that_people_save(kind):
    theirs = saved_parent(kind, tie_word_embeddings=True, num_key_value_heads=2)
    stored = load_file("parent/model.safetensors")
    embedding = "model.embed_tokens.weight"
    change_tensors(**{"lm_head.weight": stored[embedding], embedding: None})
    assert_same_logits(imported(), theirs)
    base_model_alone = {name.removeprefix("model."): weight for name, weight in stored.items()}
    save_file(base_model_alone, "parent/model.safetensors", {"format": "pt"})
    assert_same_logits(imported(), theirs)


def test_an_lfm2_becomes_our_own_model():
    layers = {"num_hidden_layers": 3, "full_attn_idxs": [1], "num_key_value_heads": 1}
    theirs = saved_parent("lfm2", **layers, block_multiple_of=24, norm_eps=0.01)
    assert not imported().config._target_ and imported().config.layer_kinds == "cac"
    assert_same_logits(imported(), theirs)


def added_token(number, content):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": content, "special": True} | flags


def change_json(file, **changes):
    path = Path("parent", file)
    path.write_text(json.dumps(read_json(path) | changes))


def test_tokens_and_stop_tokens_count_in_whichever_file_they_stand():
    saved_parent("llama", vocab_size=260)
    listed = {str(257 + i): added_token(257 + i, t) for i, t in enumerate(["<a>", "<b>", "<c>"])}
    for token in listed.values():
        del token["id"]
    change_json("tokenizer_config.json", added_tokens_decoder=listed, eos_token="<b>")
    change_config(eos_token_id=[259, 70])  # The second is an ordinary letter.
    for tokenizer in (open_pretrained("parent", Listener()).tokenizer, load_tokenizer("parent")):
        assert tokenizer.new_backend(True).encode("<a><c>").ids == [257, 259]
        assert tokenizer.end_id == 258 and set(tokenizer.stop_ids) == {0, 258, 259}


def test_a_spare_token_beyond_the_embedding_changes_nothing(cli):
    theirs = saved_parent("gemma3_text", **KINDS["gemma3_text"])
    tokens = read_json(Path("parent/tokenizer.json"))["added_tokens"]
    change_json("tokenizer.json", added_tokens=[*tokens, added_token(257, "<image>")])
    assert_same_logits(imported(), theirs)
    assert cli("sample", "parent", "a <image>", "--length", 2).out.startswith("a <image>")
    change_json("tokenizer_config.json", eos_token="<image>")
    assert "<image> has the id 257" in cli("sample", "parent", code=2).err


def test_a_lora_adapter_is_named_as_one(cli, tiny_text):
    written("lora/adapter_config.json", json.dumps({"base_model_name_or_path": "some/base"}))
    for command in ([*tiny_text, "init_from=lora"], ["sample", "lora"]):
        assert "LoRA adapter for some/base" in cli(*command, code=2).err


@pytest.mark.parametrize(
    ("kind", "rope", "earlier"),
    [
        ("mistral", {"rope_theta": 5e5}, {"rope_theta": 5e5}),
        ("llama", LINEAR | {"rope_theta": 70.0}, {"rope_theta": 70.0, "rope_scaling": LINEAR}),
        (
            "gpt_neox",
            {"rope_theta": 70.0, "partial_rotary_factor": 0.5},
            {"rotary_emb_base": 70.0, "rotary_pct": 0.5},
        ),
        (
            "gemma3_text",
            {
                "full_attention": LINEAR | {"rope_theta": 70.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            },
            {"rope_theta": 70.0, "rope_local_base_freq": 30.0},
        ),
    ],
)
def test_an_export_keeps_its_rope_under_the_keys_of_transformers_4(kind, rope, earlier):
    layers = {"layer_types": ["sliding_attention", "full_attention"]} if "gemma" in kind else {}
    theirs = saved_parent(kind, **KINDS[kind] | layers | {"rope_parameters": dict(rope)})
    model = imported()
    shutil.rmtree("parent")
    Path("parent").mkdir()
    write_model(model, Path("parent"), {})
    assert earlier.items() <= read_json(Path("parent/config.json")).items()
    assert_same_logits(model, loaded("parent"))
    change_config(rope_parameters=...)  # transformers 4 does not know this key.
    torch.testing.assert_close(loaded("parent")(IDS).logits, theirs(IDS).logits)


def test_a_qwen2_keeps_a_tokenizer_of_its_own_everywhere(cli, tiny_text):
    from transformers import AutoTokenizer

    own, text = train_bpe(["1984 2024 " * 50], 265), "1984 cafe\u0301 2024"
    saved_parent("qwen2", num_key_value_heads=2, vocab_size=265)
    written("parent/tokenizer.json", own.json)
    cli(*tiny_text, "init_from=parent", "steps=4", "out=run")
    cli("export", "run", "--format", "hf", "--out", "hf")
    for trust in (None, False, True):
        exported = AutoTokenizer.from_pretrained("hf", trust_remote_code=trust)
        assert exported.encode(text) == own.plain_ids(text)
    for name in ("parent", "run", "hf"):
        assert open_model(name, Listener(), "cpu").tokenizer.plain_ids(text) == own.plain_ids(text)


@pytest.mark.parametrize(
    ("config", "tensors", "says"),
    [
        ({"model_type": "mamba"}, {}, "mamba cannot be trained"),
        ({"is_causal": False}, {}, "is_causal"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "factor"),
        ({"attention_bias": True}, {}, "proj.bias"),
        ({"hidden_size": 4096}, {}, "far larger"),
        ({}, {"lm_head.weight": None}, "lm_head.weight"),
        ({}, {"model.norm.weight": torch.ones(32, dtype=torch.int8)}, "I8"),
    ],
)
def test_a_parent_that_would_be_another_model_is_refused(cli, tiny_text, config, tensors, says):
    saved_parent("llama")
    change_config(**config)
    change_tensors(**tensors)
    assert says in cli(*tiny_text, "init_from=parent", "out=run", code=2).err
    assert not RunFolder(Path("run")).exists()


def test_a_stored_run_gives_transformers_only_the_architectures_keys():
    from ivme_train.hf.adapter import plain_config

    code = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "attn_implementation": "own"}
    config = plain_config({"model_type": "gpt2", "_attn_implementation_internal": "own"} | code)
    assert not hasattr(config, "auto_map") and config._attn_implementation is None


# Cohere scales its logits, and Mamba has no keys and values to cache.
@pytest.mark.parametrize("kind", ["gpt2", "cohere", "mamba"])
def test_any_causal_model_is_scored_and_sampled(cli, kind):
    theirs, tokenizer = saved_parent(kind), load_tokenizer("bytes")
    text = prose(10)[:39].strip()
    ids = torch.tensor([[0, *tokenizer.plain_ids(text), 0]])
    scores = read_json(cli("eval", "parent", "--data", written("a.txt", text), "--json").out)
    assert scores["val_loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), rel=1e-5)

    made = ids[:, 1:9]
    for _ in range(8):
        made = torch.cat([made, 1 + theirs(made).logits[:, -1:, 1:].argmax(-1)], 1)
    opened = open_model("parent", Listener(), "cpu")
    allowed = torch.arange(257) > 0
    ours = generate(opened.model, ids[0, 1:9].tolist(), Sampling(8, 0), allowed)
    assert list(ours) == made[0, 8:].tolist()
    assert cli("sample", "parent", "the", "--length", 2).out.startswith("the")


def test_a_model_that_reads_ahead_is_refused(cli):
    saved_parent("bert")
    assert "not a causal" in cli("sample", "parent", code=2).err


def test_several_models_are_compared_on_the_same_bytes(cli, trained):
    saved_parent("gpt2")
    cli("export", trained, "--format", "hf", "--out", "hf")
    shown = cli("eval", "parent", trained, "hf", "--json")
    parent, run, export = read_json(shown.out)
    assert parent["bytes"] == run["bytes"] == export["bytes"]
    assert run["val_bpb"] == pytest.approx(summary(trained)["val_bpb"], rel=1e-5)
    assert run["val_bpb_stderr"] == pytest.approx(summary(trained)["val_bpb_stderr"], rel=1e-3)
    assert export["val_bpb"] == pytest.approx(run["val_bpb"], rel=1e-5)
    assert parent["val_bpb"] > math.log2(200) and "warning" not in shown.err
    assert f"{parent['val_bpb']:.4f}" in cli("eval", "parent", "hf", trained).out
    assert "--data" in cli("eval", "parent", code=2).err
    assert "48 or less" in cli("eval", "parent", "--window", 49, code=2).err


def test_a_models_own_code_runs_only_when_it_is_trusted(cli, small):
    cli(*small, "model.xsa=true", "steps=4", "out=run")
    cli("export", "run", "--format", "hf", "--out", "hf")
    with open("hf/modeling_ivme.py", "a") as code:
        code.write("\nopen('ran', 'w').close()\n")
    assert "--trust" in cli("sample", "hf", code=2).err and not Path("ran").exists()
    greedy = ["the cat", "--temperature", 0, "--length", 5]
    assert cli("sample", "hf", *greedy, "--trust").out == cli("sample", "run", *greedy).out
    assert Path("ran").exists()
