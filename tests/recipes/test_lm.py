import bz2
import copy
import gzip
import json
import lzma
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from tests.running import assert_same_weights, command, train
from trainer import UserError, messages
from trainer.config import compose
from trainer.recipes import lm_files, lm_loss, lm_models, lm_text
from trainer.shards.files import File
from trainer.shards.listing import split_by_name

DOCUMENTS = ["Zoë's first\ntext", "the second \u2028 one"]
TINY = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "vocab_size": 8, "max_position_embeddings": 32}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def passages(path):
    return [passage for file in lm_files.find(path) for passage in lm_text.passages(file, "text")]


def recipe(arguments):
    config, recipe_class = compose.load(["recipe=lm", *arguments.split()])
    return recipe_class.from_config(config)


def test_each_format_gives_the_same_documents():
    lines = "\r\n\r\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in [*DOCUMENTS, None, ""])
    Path("a.jsonl").write_bytes(lines.encode("utf-8-sig"))
    Path("b.json.gz").write_bytes(gzip.compress(lines.encode("utf-16")))
    pd.DataFrame({"text": [*DOCUMENTS, None]}).to_parquet("c.parquet", row_group_size=1)
    for number, text in enumerate(DOCUMENTS):
        Path(f"{number}.txt").write_bytes(text.replace("\n", "\r\n").encode())
    for path in ("a.jsonl", "b.json.gz", "c.parquet", "*.txt"):
        assert passages(path) == [(text, True) for text in DOCUMENTS]


LINES = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()
FORMS = {
    "a.ndjson.gz": gzip.compress(LINES, mtime=0),
    "a.jsonl.zst": pa.compress(LINES[:9], "zstd", asbytes=True) + pa.compress(LINES[9:], "zstd", asbytes=True),
    "a.jsonl.xz": lzma.compress(LINES),
    "a.jsonl.bz2": bz2.compress(LINES),
    "joined.jl": LINES.replace(b"{", "\N{BYTE ORDER MARK}{".encode()) + b'{"text": NaN}',
    "array.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=2).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_json_gives_the_same_documents_unless_it_is_cut_short(name):
    Path(name).write_bytes(FORMS[name])
    assert passages(name) == passages(f"*{Path(name).suffix}") == [(text, True) for text in DOCUMENTS]
    Path(name).write_bytes(FORMS[name][:-9])
    with pytest.raises(UserError, match=f"{name} (is damaged|isn't JSON)"):
        passages(name)


def test_a_signed_url_keeps_its_format():
    Path("a.jsonl?signature=1").write_bytes(LINES)
    file = File(f"local://{Path.cwd()}/a.jsonl?signature=1", len(LINES))
    assert [text for text, _ in lm_text.passages(file, "text")] == DOCUMENTS


@pytest.mark.parametrize("name", ["a.csv", "a.tar.gz", "a.arrow"])
def test_a_table_or_an_archive_isnt_taken_for_text(name):
    Path(name).write_text("id,text")
    with pytest.raises(UserError, match="convert it"):
        passages(name)


def test_a_folder_that_is_mostly_left_out_gets_a_note():
    messages.notices.clear()
    Path("data").mkdir()
    Path("data/LICENSE.txt").write_text("MIT")
    Path("data/book.md").write_text("the data")
    assert passages("data") == [("MIT", True)] and "such as data/book.md" in messages.notices[0]
    assert passages("data/*.md") == [("the data", True)]


def test_files_to_validate_on_arent_trained_on():
    for name in ("a.txt", "held.txt"):
        Path(name).touch()
    training = lm_files.without(lm_files.find("*.txt"), lm_files.find(Path("held.txt").absolute()))
    assert [file.name for file in training] == ["a.txt"]


def test_a_long_text_is_one_document_that_is_cut_between_words(monkeypatch):
    monkeypatch.setattr(lm_text, "PASSAGE_CHARACTERS", 20)
    text = "one two  three,\nfour five " * 9
    Path("a.txt").write_text(text)
    texts, ends = zip(*passages("a.txt"), strict=True)
    assert "".join(texts) == text and ends == (*[False] * (len(ends) - 1), True)
    assert len(texts) > 5 and all(text.startswith((" two", " five", " one")) for text in texts[1:])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n{"text": "b', "Line 2 of a.jsonl isn't JSON"),
        (b'{"Text": "a"}', "Did you mean Text?"),
        (b'{"text": [1, 2]}', "has a list in 'text'"),
        (b'{"text": "\xe9"}', "a.jsonl isn't UTF-8"),
        (gzip.compress(b'{"text": "a"}', mtime=0)[:-9], "a.jsonl is damaged"),
    ],
)
def test_a_bad_line_is_named(content, message):
    Path("a.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        passages("a.jsonl")


@pytest.mark.parametrize(
    ("names", "training", "validation"),
    [
        ("input.txt train.bin val.bin", "train.bin", "val.bin"),
        ("test-0.parquet train-0.parquet validation-0.parquet", "train-0.parquet", "validation-0.parquet"),
        ("test/a.txt train/a.txt", "train/a.txt", "test/a.txt"),
        ("eval.jsonl train.jsonl", "train.jsonl", "eval.jsonl"),
        ("myTrainData.txt testing.txt valset.txt", "myTrainData.txt", "valset.txt"),
        ("dev-notes.txt evaluation.txt", "dev-notes.txt evaluation.txt", ""),
    ],
)
def test_files_are_split_by_their_names(names, training, validation):
    for name in names.split():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()
    splits = split_by_name(lm_files.find("data"))
    assert [" ".join(file.name[5:] for file in files) for files in splits] == [training, validation]


@pytest.mark.slow
def test_packing_has_each_token_as_a_target_once_and_follows_the_files(transformers):
    for texts in (["abc", "défg", "hijkl"], ["other", "words", "now"]):
        Path("a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
        lm = recipe("data.path=a.jsonl recipe.arch=tiny recipe.length=6 recipe.val_share=0")
        targets = [token for sequence in lm.dataset("train") for token in sequence[1:].tolist()]
        assert lm.text_tokenizer.decode(targets) == "<|endoftext|>".join([*texts, ""])[1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"model_type": "bert"}, "", "isn't a causal language model"),
        ({"model_type": "bart", "is_decoder": True}, "", "isn't a causal language model"),
        (TINY, "", "Set recipe.tokenizer"),
        (TINY, "recipe.length=33", "from 2 to 32"),
        (TINY, "recipe.tokenizer=bytes", "too few tokens"),
    ],
)
def test_what_cant_be_trained_is_refused(transformers, config, arguments, message):
    Path("config.json").write_text(json.dumps(config))
    Path("a.txt").write_text("short")
    with pytest.raises(UserError, match=message):
        recipe(f"data.path=a.txt recipe.arch=config.json {arguments}").dataset("train")


@pytest.mark.slow
def test_pre_training_then_exporting_and_fine_tuning(transformers):
    Path("config.json").write_text(json.dumps(TINY))
    Path("a.txt").write_text("the quick brown fox jumps over the lazy dog. " * 60)
    job = "recipe=lm data.path=a.txt recipe.length=16 train.batch_size=5 recipe.val_share=0.1 optim.lr=0.02"
    scratch = f"{job} recipe.arch=config.json recipe.tokenizer=bytes train.epochs=2"
    first = train(scratch)
    perplexity = first.summary["metrics"]["perplexity"]
    assert perplexity < 10 and "Sample at step 64" in first.output and "tokens/s" in first.output
    assert first.summary["tokens_per_second"] == pytest.approx(15 * first.summary["samples_per_second"])
    assert first.scalars("train/tokens_per_second")
    assert_same_weights(train(scratch, 2, "two").checkpoint()["model"], first.checkpoint()["model"], 2e-3)

    sharded = train(f"{scratch} strategy=fsdp", 2, "fsdp")
    assert sharded.summary["metrics"]["perplexity"] == pytest.approx(perplexity, rel=1e-2)
    assert "Sample at step 64" in sharded.output

    command(["export", "run", "--to", "exported"])
    model = transformers.AutoModelForCausalLM.from_pretrained("exported")
    held_out = torch.stack(list(recipe(f"{job} recipe.arch=exported").dataset("val")))
    loss = torch.nn.functional.cross_entropy(model(held_out[:, :-1]).logits.transpose(1, 2), held_out[:, 1:])
    assert perplexity == pytest.approx(math.exp(loss.item()), rel=1e-4)

    # Token files at a URL, with no learning, so that the weights stay the exported ones.
    for name in ("train.bin", "val.bin"):
        np.append(held_out[0, :1], held_out[:, 1:]).astype(np.uint16).tofile(name)
    tuned = train(f"{job} recipe.arch=exported optim.lr=0 data.path=file://{Path.cwd()}/*.bin", folder="tuned")
    assert tuned.summary["metrics"]["perplexity"] == pytest.approx(perplexity, rel=1e-4)
    assert "Scoring 18 samples" in command(["evaluate", "run", "data.path=train.bin"]).output


@pytest.mark.slow
def test_a_run_finds_its_model_and_tokenizer_from_another_folder(transformers, monkeypatch):
    Path("model.json").write_text(json.dumps(TINY))
    lm_models.load_tokenizer("bytes", "recipe.tokenizer").save_pretrained("words")
    Path("a.txt").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    job = "recipe=lm data.path=a.txt recipe.length=16 recipe.val_share=0.1 train.batch_size=5 train.max_steps=2"
    train(f"{job} recipe.arch=model.json recipe.tokenizer=words")
    scores = command(["evaluate", "run", "--json"]).output.splitlines()[-1]
    assert "perplexity" in scores

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("model.json").write_text(json.dumps(TINY | {"hidden_size": 8}))
    assert command(["evaluate", "../run", "--json"]).output.splitlines()[-1] == scores
    assert command(["evaluate", "../run", "recipe.arch=model.json"], check=False).code


SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": 32, "pad_token_id": None, "initializer_range": 0.5}


def plain_and_streamlined(transformers, kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **options)
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    streamlined = copy.deepcopy(plain)
    lm_loss.streamline(streamlined)
    return plain, streamlined


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in lm_loss.PLAIN_HEADS),
        ("mistral", {"sliding_window": 3}),
        ("gemma2", {"sliding_window": 3, "final_logit_softcapping": 2.0}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_the_streamlined_loss_is_the_models_own(transformers, kind, options):
    plain, streamlined = plain_and_streamlined(transformers, kind, **options)
    tokens = torch.randint(32, (2, 9))
    losses = [plain(input_ids=tokens, labels=tokens).loss, lm_loss.next_token_loss(streamlined, tokens)]
    gradients = [
        torch.autograd.grad(loss, list(model.parameters()))
        for loss, model in zip(losses, (plain, streamlined), strict=True)
    ]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    packed = {"input_ids": tokens, "position_ids": torch.arange(9)[None] % 4, "use_cache": False}
    torch.testing.assert_close(streamlined(**packed).logits, plain(**packed).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_compiled_loss_is_one_graph_with_no_mask_and_no_logits(transformers, request):
    request.addfinalizer(torch.compiler.reset)  # Other tests count FLOPs, which needs a process that has not compiled.
    graphs = []
    _, model = plain_and_streamlined(transformers, "gpt2")
    model.forward = torch.compile(model.forward, backend=lambda graph, _: graphs.append(graph) or graph)
    lm_loss.next_token_loss(model, torch.randint(32, (2, 9)))
    (nodes,) = [list(graph.graph.nodes) for graph in graphs]
    attentions = [node.kwargs for node in nodes if node.target is torch.nn.functional.scaled_dot_product_attention]
    assert [(given["attn_mask"], given["is_causal"]) for given in attentions] == [(None, True)] * 2
    assert len(nodes[-1].args[0]) == 1
