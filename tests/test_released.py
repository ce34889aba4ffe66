"""What users stored with each release still opens, resumes and exports. See fixtures/README.md."""

import copy
import inspect
import re
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import yaml
from helpers import read_json, records, snapshot, summary
from safetensors.torch import load_file
from tokenizers import Tokenizer

import ivme_train
from ivme_train.cli.arguments import parse
from ivme_train.migrations import FORMAT_VERSION, migrate, versioned
from ivme_train.migrations import config as config_migration

FIXTURES = Path(__file__).parent / "fixtures"
PUBLIC = read_json(FIXTURES / "public-names.json")
EXPECTED = read_json(FIXTURES / "52eb3b9/expected.json")

# Today's code takes the same steps as the release did, up to rounding.
SAME_STEPS = ["format-1", "data-version-2/text"]
SAME_STEPS += [
    f"52eb3b9/{name}"
    for name in (
        *("default", "fast", "finetune", "chat", "minutes", "mixture"),
        *("on-prepared-text", "on-prepared-chats"),
        *("on-folder", "on-shards", "with-val-path"),
    )
]
# These use a sampled softmax, whose samples have changed.
OTHER_SAMPLES = [f"52eb3b9/{name}" for name in ("fastest", "mlp-layer", "portable", "quick")]
# Today's code scores a few other tokens of this one's conversations.
OTHER_MASK = "data-version-2/chat"
RUNS = [*SAME_STEPS, *OTHER_SAMPLES, OTHER_MASK]


def copied(name):
    """Copy a fixture's whole project, so that the run finds its text, and return the run."""
    project, _, run = name.partition("/")
    return Path(shutil.copytree(FIXTURES / project, "moved"), run)


def expected_of(name):
    project, _, run = name.partition("/")
    return EXPECTED[run] if project == "52eb3b9" else read_json(FIXTURES / name / "expected.json")


def resume(cli, run, *overrides):
    length = ["steps=20"] if run.name == "minutes" else []
    return cli("resume", run, *length, *overrides)


@pytest.mark.parametrize("name", PUBLIC["names"])
def test_exports_keep_their_arguments(name):
    assert name in ivme_train.__all__
    released = PUBLIC["names"][name]
    if released:
        now = [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(getattr(ivme_train, name)).parameters.values()
        ]
        assert now[: len(released)] == released
        assert all(default is not None for _, _, default in now[len(released) :])


@pytest.mark.parametrize("command", PUBLIC["flags"])
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        parse([*command.split(), "--help"])
    # A flag counts only where it is declared: at the start of a line, before its description.
    declarations = re.findall(r"^  (-\S+(?: \S+)*)", capsys.readouterr().out, re.MULTILINE)
    declared = set(re.findall(r"(?<!\S)--?[\w-]+", " ".join(declarations)))
    assert set(PUBLIC["flags"][command]) <= declared


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_resumes_with_its_state_and_its_held_out_text(cli, name):
    run, expected = copied(name), expected_of(name)
    before, last_record = summary(run), records(run)[-1]
    shown = resume(cli, run, "save_every=9", "keep_checkpoints=9").out
    assert "from step 8" in shown and "An earlier release" in shown

    after = summary(run)
    assert after["data"]["val_bytes"] == before["data"]["val_bytes"]
    assert after["data"]["fingerprint"] == before["data"]["fingerprint"]
    assert before["data"].get("val_digest") in (None, after["data"]["val_digest"])
    assert set(before) - {"signal", "table_params"} <= set(after)
    assert set(last_record) <= set(records(run)[-1])

    tolerance = 1e-4 if name in SAME_STEPS else 0.05
    assert after["val_bpb"] == pytest.approx(expected["val_bpb"], rel=tolerance)
    if name in SAME_STEPS:
        assert [r["loss"] for r in records(run)] == pytest.approx(expected["losses"], rel=1e-4)

    # One step can shrink a running mean of squares by its beta at most, unless it was lost.
    old = load_file(FIXTURES / name / "checkpoints/step-00000008/optimizer.safetensors")
    new = load_file(run / "checkpoints/step-00000009/optimizer.safetensors")
    squares = [key for key in old if key.endswith(("exp_avg_sq", "row_squares"))]
    squares = [key for key in squares if not key.startswith("ngrams.")]  # Those are renamed.
    assert squares and all((new[key] >= 0.89 * old[key]).all() for key in squares)


@pytest.mark.parametrize("name", [*OTHER_SAMPLES, "52eb3b9/chat", "52eb3b9/mixture"])
def test_a_released_run_scores_what_its_log_says(cli, name):
    run = copied(name)
    before = snapshot(run)
    logged = records(run, "val_bpb")[-1]
    scores = read_json(cli("eval", run, "--step", logged["step"], "--json").out)
    assert scores["val_bpb"] == pytest.approx(logged["val_bpb"], rel=1e-4)
    assert snapshot(run) == before


@pytest.mark.parametrize("name", [*SAME_STEPS[:4], OTHER_MASK, "52eb3b9/chat", *OTHER_SAMPLES])
def test_a_released_run_exports_to_the_same_logits(cli, name):
    from transformers import AutoModelForCausalLM

    run, ids = copied(name), torch.arange(1, 25)[None]
    cli("export", run, "--format", "hf", "--out", "hf")
    with pytest.warns(UserWarning, match="step"):
        ours, _ = ivme_train.load(run)
    theirs = AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["format-1", "52eb3b9/quick"])
def test_a_released_run_exports_to_gguf(cli, name):
    run = copied(name)
    cli("export", run, "--step", 8, "--format", "gguf", "--out", "a.gguf")
    stored = load_file(run / "checkpoints/step-00000008/model.safetensors")["embed.weight"]
    exported = {tensor.name: tensor.data for tensor in gguf.GGUFReader("a.gguf").tensors}
    assert (exported["token_embd.weight"] == stored.half().numpy()).all()


def test_a_released_run_gives_decomposed_text_the_ids_that_it_was_trained_on(cli):
    from transformers import AutoTokenizer

    run = copied("52eb3b9/on-folder")
    trained_on = Tokenizer.from_file(str(run / "tokenizer.json")).encode("caf\u00e9").ids
    cli("export", run, "--format", "hf", "--out", "hf")
    assert AutoTokenizer.from_pretrained("hf")("cafe\u0301").input_ids == trained_on
    assert ivme_train.load(run, step=8)[1].encode("cafe\u0301").ids == trained_on


@pytest.mark.parametrize("name", ["format-1", "52eb3b9/chat", "52eb3b9/on-shards"])
def test_a_migrated_run_keeps_its_held_out_text_through_later_resumes(cli, monkeypatch, name):
    run = copied(name)
    resume(cli, run)
    first = summary(run)
    monkeypatch.setenv("IVME_CACHE", str(Path("another cache").resolve()))
    cli("resume", run, "steps=30")
    assert summary(run)["data"] == first["data"]
    (earlier,) = (run / "earlier").iterdir()
    scores = read_json(cli("eval", earlier, "--step", 20, "--json").out)
    assert scores["val_bpb"] == pytest.approx(first["val_bpb"], rel=1e-5)


@pytest.mark.parametrize("name", ["sweep", "search"])
def test_an_unfinished_sweep_or_search_ends_as_its_release_ended_it(cli, name):
    folder = copied(f"52eb3b9/{name}")
    cli("resume", folder)
    jobs, expected = read_json(folder / "sweep.json")["jobs"], list(EXPECTED[name].values())
    assert [job["values"] for job in jobs] == [job["values"] for job in expected]
    # A trial with a wild rate magnifies rounding.
    tolerance = 1e-4 if name == "sweep" else 0.05
    scores = [job["val_bpb"] for job in expected]
    assert [job["val_bpb"] for job in jobs] == pytest.approx(scores, rel=tolerance)
    cli("export", folder, "--format", "hf", "--out", "hf")


def test_rerunning_a_released_sweep_trains_nothing(cli, steps_taken):
    shutil.copytree(FIXTURES / "format-1-sweep", ".", dirs_exist_ok=True)
    before = read_json(Path("sweep/sweep.json"))["jobs"]
    common = [o for o in before[0]["overrides"] if not o.startswith(("lr=", "decay_", "out="))]
    cli("-m", "optim=muon_hybrid", *common, "lr=0.01,0.02", "decay_frac=0.2,0.5", "out=sweep")
    after = read_json(Path("sweep/sweep.json"))["jobs"]
    assert not steps_taken
    for key in ("dir", "values", "status", "val_bpb", "weights_sha256"):
        assert [job[key] for job in after] == [job[key] for job in before]


def test_a_job_added_to_a_released_sweep_is_scored_as_the_others_were(cli):
    shutil.copytree(FIXTURES / "format-1-sweep", ".", dirs_exist_ok=True)
    old = read_json(Path("sweep/sweep.json"))["jobs"][0]
    common = [o for o in old["overrides"] if not o.startswith(("lr=", "out="))]
    cli("-m", "optim=muon_hybrid", *common, "lr=0.04", "out=sweep")
    new = read_json(Path("sweep/sweep.json"))["jobs"][-1]
    assert new["values"]["lr"] == 0.04
    old_data, new_data = (summary(Path("sweep", job["dir"]))["data"] for job in (old, new))
    assert new_data["fingerprint"] == old_data["fingerprint"]


@pytest.mark.parametrize("name", ["text", "chats"])
def test_a_released_prepared_folder_trains_a_new_run(cli, small, name):
    folder = copied(f"52eb3b9/prepared-{name}")
    model = [option for option in small if not option.startswith(("model.vocab", "data.path"))]
    cli(*model, "model.context=64", "steps=4", f"data.path={folder}", "out=run")
    assert summary("run")["data"]["val_digest"] == EXPECTED[f"on-prepared-{name}"]["val_digest"]


@pytest.mark.parametrize("name", RUNS)
def test_a_migration_changes_nothing_but_its_result_and_is_needed_once(name):
    stored = yaml.safe_load((FIXTURES / name / "config.yaml").read_bytes())
    untouched = copy.deepcopy(stored)
    once = migrate("config", stored, name)
    assert stored == untouched
    assert migrate("config", versioned(once), name) == once


def test_keys_are_renamed_added_and_removed_by_the_tables(monkeypatch):
    monkeypatch.setattr(config_migration, "RENAMED", {"a.old": "b.c.new"})
    monkeypatch.setattr(config_migration, "ADDED", {"a.kept": 0, "d.added": 2})
    monkeypatch.setattr(config_migration, "REMOVED", ("a.gone", "absent.key"))
    stored = {"format_version": FORMAT_VERSION, "a": {"old": 1, "kept": 3, "gone": 4}}
    expected = {"a": {"kept": 3}, "b": {"c": {"new": 1}}, "d": {"added": 2}}
    assert migrate("config", stored, "config.yaml") == expected
