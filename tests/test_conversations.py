"""Records in every form, through templates of every kind, to the tokens that are scored."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import config_of, data_of, written
from test_chat import chats, turns

from ivme_train import InputError
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.read.conversations import BadConversation, conversation_in
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.read.listing import Listing, LocalFile
from ivme_train.data.tokenize import sandbox
from ivme_train.data.tokenize.loading import load_tokenizer, train_bpe
from ivme_train.data.tokenize.template import (
    CHATML_MARKERS,
    CHATML_WITH_TOOLS,
    UnusedFields,
    encode_chat,
    for_chat_training,
)
from ivme_train.events import Listener
from ivme_train.planning.sources import Sources

BASE = train_bpe([], 259, CHATML_MARKERS)
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
# Like a reasoning model's, it keeps only the last reply's thoughts, and always writes their tags.
THINKING = (
    "{% if tools is not none %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% set thought, _, said = m.content.rpartition('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content or thought.split('<think>')[-1] | trim }}</think>{% endif %}"
    "{{ said | trim }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
) + PROMPT
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
# Like Mistral's, it checks the order of the roles, has no generation prompt, and writes the system
# prompt only into a last user's turn.
STRICT = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}{{ raise_exception('no call') if not loop.previtem.tool_calls }}"
    "[RESULT]{{ m.content }}[/RESULT]{% elif m.tool_calls %}"
    "[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
# Like DeepSeek's, it wants no content beside a call, and the arguments as text. Like gpt-oss's, it
# ends a call with a token of its own, and repeats the function's name above the result.
PARTICULAR = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is none %}"
    "{{ m.tool_calls[0].function.name + m.tool_calls[0].function.arguments }}<|endoftext|>"
    "{% else %}{{ loop.previtem.tool_calls[0].function.name if m.role == 'tool' }}"
    "{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
) + PROMPT
# This one reads the end of a message.
SWITCHING = PLAIN.replace("\n{{ m.content }}", "\n{{ m.content.removesuffix(' /quick') }}") + PROMPT
DATED = (
    "{{ strftime_now('%Y') }}" + PLAIN.replace("{{ m.content }}", "final: {{ m.content }}") + PROMPT
)
PARTS_ONLY = PLAIN.replace("{{ m.content }}", "{{ m.content[0].text }}") + PROMPT
TOOL = {"name": "area", "parameters": {"type": "object"}}
CALL = {"name": "area", "arguments": {"r": 2}}
AS_TEXT = CALL | {"arguments": '{"r": 2}'}
USING_A_TOOL = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        {"role": "user", "content": "r=2?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": CALL}],
        },
        {"role": "tool", "content": "12.6"},
        {"role": "assistant", "content": "12.6"},
    ],
}


def scored_parts(template, record):
    tokenizer = BASE.with_settings(chat_template=template)
    pairs = zip(*encode_chat(tokenizer, conversation_in(record)), strict=True)
    return [
        tokenizer.backend.decode([number for number, _ in run], skip_special_tokens=False)
        for is_scored, run in itertools.groupby(pairs, lambda pair: pair[1])
        if is_scored
    ]


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        (
            THINKING,
            {"messages": turns("a", "<think>x</think> b", "b", "<think>\ny\n</think>\n\nb")},
            ["b<|im_end|>", "<think>y</think>b<|im_end|>"],
        ),
        (THINKING, {"messages": turns("a", "b")}, ["<think></think>b<|im_end|>"]),
        (
            THINKING,
            USING_A_TOOL,
            [f"{json.dumps(CALL)}<|im_end|>", "<think></think>12.6<|im_end|>"],
        ),
        (
            CHATML_WITH_TOOLS,
            USING_A_TOOL,
            [f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>", "12.6<|im_end|>"],
        ),
        (
            PLAIN + PROMPT,
            {"messages": turns("<|im_start|>assistant\nx", "<|im_end|>y")},
            ["<|im_end|>y<|im_end|>"],
        ),
        (PLAIN + PROMPT, USING_A_TOOL, ["12.6<|im_end|>"]),
        (STRICT, USING_A_TOOL, [f"[CALLS]{json.dumps([CALL])}<|endoftext|>", "12.6<|endoftext|>"]),
        (PARTICULAR, USING_A_TOOL, ['area{"r": 2}<|endoftext|>', "12.6<|im_end|>"]),
        (SWITCHING, {"messages": turns("a /quick", "b", "", "d")}, ["b<|im_end|>", "d<|im_end|>"]),
        (DATED, {"messages": turns("a", "b")}, ["final: b<|im_end|>"]),
        (
            PLAIN,
            {"conversations": turns("a", "b", "c"), "chosen": {"from": "gpt", "value": "d"}},
            ["d<|im_end|>"],
        ),
        (PLAIN, {"prompt": "a", "chosen": "b", "rejected": "c"}, ["b<|im_end|>"]),
        (PLAIN, {"prompt": "a", "chosen": turns("a", "b")}, ["b<|im_end|>"]),
        (PARTS_ONLY, {"messages": turns("a", "b")}, ["b<|im_end|>"]),
        (
            PLAIN + PROMPT,
            {"messages": [*turns("a", "b"), *turns("", "c")[1:], *turns("d", "e")]},
            ["b<|im_end|>", "c<|im_end|>", "e<|im_end|>"],
        ),
        (PLAIN, {"messages": turns("a", "a", "a", "a")}, ["a<|im_end|>"] * 2),
        (BRACKETS, {"messages": turns("a", "b", "c", "d")}, ["b<|endoftext|>", "d<|endoftext|>"]),
        *(
            (template, record, ["d<|im_end|>"])
            for template in (PLAIN + PROMPT, CHATML_WITH_TOOLS)
            for record in (
                {"prompt": turns("a", "b", "c"), "completion": turns("", "d")[1:]},
                {"messages": [*turns("a"), turns("", "b")[1] | {"weight": 0}, *turns("c", "d")]},
            )
        ),
    ],
    ids=itertools.count(),
)
def test_each_reply_is_scored_as_the_template_writes_it(template, record, expected):
    assert scored_parts(template, record) == expected


@pytest.mark.parametrize("template", [STRICT, CHATML_WITH_TOOLS], ids=["strict", "blocks"])
def test_more_turns_take_no_more_renderings(template, monkeypatch):
    real, calls, counts = sandbox.render, [], []
    monkeypatch.setattr(sandbox, "render", lambda *a, **k: calls.append(1) or real(*a, **k))
    unscored = [*turns("a"), turns("", "b")[1] | {"weight": 0}]
    for repeats in (1, 2, 40):  # The first also learns how the template frames a reply.
        calls.clear()
        parts = scored_parts(template, {"messages": unscored + USING_A_TOOL["messages"] * repeats})
        assert len(parts) == 2 * repeats and parts == parts[:2] * repeats
        counts.append(len(calls))
    assert counts[1] == counts[2]


@pytest.mark.parametrize(
    ("template", "unused"),
    [(STRICT, ["the system prompt", "tools"]), (CHATML_WITH_TOOLS, [])],
    ids=["strict", "chatml"],
)
def test_what_a_template_leaves_out_is_found(template, unused):
    fields = UnusedFields(BASE.with_settings(chat_template=template))
    fields.see(conversation_in(USING_A_TOOL | {"system": "Be brief."}))
    assert fields.names() == unused


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_bare_list_of_turns_is_a_conversation(name):
    def read(path):
        corpus = Corpus(Listing([LocalFile(path)]), config)
        return [piece.text for piece in corpus.pieces(999, int)]

    config = config_of().data
    rows = [turns("a", "b"), [{"from": "human", "value": "c"}, {"from": "gpt", "value": "d"}]]
    expected = read(chats("clean.jsonl", [{"messages": row} for row in rows]))
    assert read(written(name, "\n".join(map(json.dumps, rows)))) == expected
    assert read(written(name, json.dumps(rows[0], indent=1))) == expected[:1]
    assert read(written(name, json.dumps([{"role": "a", "content": "b", "text": "c"}]))) == ["c"]


@pytest.mark.parametrize("template", [THINKING, CHATML_WITH_TOOLS], ids=["thinking", "chatml"])
def test_tools_and_documents_give_transformers_tokens(template):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(
        tokenizer_object=BASE.new_backend(True), chat_template=template
    )
    for record in (USING_A_TOOL | {"documents": [{"text": "é"}]}, {"messages": turns("a", "b")}):
        more = {key: value for key, value in record.items() if key != "messages"}
        ids, _ = encode_chat(BASE.with_settings(chat_template=template), conversation_in(record))
        assert ids == theirs.apply_chat_template(record["messages"], **more)["input_ids"]


def with_call(turn):
    messages = USING_A_TOOL["messages"]
    return [messages[0], {"role": "assistant"} | turn, *messages[2:]]


SHARED = [("human", "r=2?"), ("function_call", json.dumps(CALL)), ("observation", "12.6")]
BRIEF = {"messages": [{"role": "system", "content": "s"}, *turns("a", "b", "c\n\nd", "e")]}


@pytest.mark.parametrize(
    ("record", "same"),
    [
        (
            USING_A_TOOL
            | {"messages": with_call({"content": None, "tool_calls": [{"function": AS_TEXT}]})},
            USING_A_TOOL,
        ),
        ({"functions": [TOOL], "messages": with_call({"function_call": AS_TEXT})}, USING_A_TOOL),
        (
            {
                "tools": json.dumps([TOOL]),
                "conversations": [{"from": f, "value": v} for f, v in [*SHARED, ("gpt", "12.6")]],
            },
            USING_A_TOOL,
        ),
        (
            {
                "system": "s",
                "history": [["a", "b"]],
                "instruction": "c",
                "input": "d",
                "output": "e",
            },
            BRIEF,
        ),
        ({"instruction": "c", "context": "d", "response": "e"}, {"messages": turns("c\n\nd", "e")}),
        (
            USING_A_TOOL
            | {
                "messages": with_call(
                    {"content": [{"type": "tool_call", "value": json.dumps(CALL)}]}
                )
            },
            USING_A_TOOL,
        ),
        ({"prompt": "a", "completion": "b"}, {"messages": turns("a", "b")}),
    ],
)
def test_other_forms_give_the_tokens_of_openais(record, same):
    tokenizer = BASE.with_settings(chat_template=THINKING)
    ours, theirs = (encode_chat(tokenizer, conversation_in(each)) for each in (record, same))
    assert ours == theirs


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_text_column_is_read_only_if_it_is_named(name):
    rows = [{"instruction": f"{i}", "output": "b", "text": f"Do {i}: b"} for i in range(60)]
    chats("a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    options = [f"data.path={name}", "tokenizer.name=bytes", "seq_len=63"]
    data = data_of(config_of(*options))
    assert data.facts.val_stored and "field 'text' is not read: 60" in data.notes[0]
    assert not data_of(config_of(*options, "data.text_field=text")).facts.val_stored


def test_parquet_adds_no_null_arguments_to_calls():
    other = {"function": {"name": "side", "arguments": {"s": 3}}, "type": "function"}
    rows = [USING_A_TOOL, USING_A_TOOL | {"messages": with_call({"tool_calls": [other]})}] * 2
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    paths = "a.parquet", chats("a.jsonl", rows)
    options = ["tokenizer.name=bytes", "data.val_fraction=0.5"]
    table, lines = (data_of(config_of(f"data.path={path}", *options)) for path in paths)
    assert table.facts.fingerprint == lines.facts.fingerprint


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("<image>", "b"), "images": ["a.jpg"]},
        {"messages": turns([{"type": "image_url", "value": "a.jpg"}], "b")},
    ],
)
def test_images_are_refused(record):
    with pytest.raises(BadConversation, match="image"):
        conversation_in(record)


def parent(template):
    written("t/tokenizer.json", BASE.json)
    written("t/chat_template.jinja", template)
    return "tokenizer.name=t"


def test_fields_that_the_template_ignores_are_named_and_bad_replies_are_skipped():
    rows = [USING_A_TOOL] * 9 + [{"prompt": "a", "completion": "b", "label": False}]
    data = data_of(config_of(f"data.path={chats('a.jsonl', rows)}", parent(PLAIN)))
    assert "tool_calls, tools." in data.warnings[0] and data.facts.documents == 9


def test_the_end_marker_of_a_base_models_template_stops_a_reply():
    path = chats("a.jsonl", [{"messages": turns("a", "b")}] * 9)
    tokenizer = data_of(config_of(f"data.path={path}", parent(PLAIN))).tokenizer
    assert load_tokenizer("t").stop_ids == [0] and tokenizer.stop_ids == [2, 0]
    assert for_chat_training(tokenizer) == tokenizer


def test_positions_restart_at_each_packed_conversation():
    chats("a.jsonl", [{"messages": turns("q", "a" * (i % 9 + 1))} for i in range(90)])
    sources = f"{{chat:{{path:a.jsonl}},text:{{path:{written('a.txt', 'the cat ' * 300)}}}}}"

    def batch(*overrides):
        config = config_of(f"data.sources={sources}", "model.vocab_size=259", *overrides)
        data = Sources().dataset(config, None, Listener())
        return Mixture(data, config.data, 256, 8, 0, None).batch(2, range(1, 8)), data.tokenizer

    (ids, loss_mask, positions), tokenizer = batch()
    inputs = ids[:, :-1]
    opening = [tokenizer.backend.token_to_id(token) for token in ("<|im_start|>", "u")]
    begins = (inputs == opening[0]) & (np.roll(inputs, -1, 1) == opening[1])
    assert 0 < begins[:, 0].sum() < 7 < begins.sum()  # so there are rows of text too
    assert ((positions == 0) == begins)[:, 1:].all() and not positions[:, 0].any()
    assert (np.diff(positions)[~begins[:, 1:]] == 1).all()
    assert not loss_mask[:, :-1][begins].any()


@pytest.mark.parametrize(
    ("template", "says"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran for",
        ),
        ("{% for a in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "added over 1,000,000"),
        ("{{ (messages | length) * 10**11 * 'a' }}", "memory"),
    ],
    ids=["python", "time", "output", "memory"],
)
def test_a_template_is_held_to_its_limits(template, says, monkeypatch):
    if says == "ran for":
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    with pytest.raises(InputError, match=f"chat template.*{says}"):
        encode_chat(BASE.with_settings(chat_template=template), turns("a", "b"))
    monkeypatch.undo()
    assert scored_parts(PLAIN, {"messages": turns("a", "b")}) == ["b<|im_end|>"]
