import itertools
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from checkpoint_helpers import tiny, with_tokenizer
from helpers import assert_same_parts
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import narrowcast as nc
from narrowcast.calibration import corpus
from narrowcast.calibration.samples import batches_of
from narrowcast.calibration.tokenizing import token_rows

TEMPLATE = (
    "{% if tools %}w4 {% endif %}{% for m in messages %}{{ {'user': 'w1', 'assistant': 'w2'}[m.role] + ' ' }}"
    "{{ m.content }} w3 {% endfor %}"
)
USER, ASSISTANT = {"role": "user", "content": "w10 w11"}, {"role": "assistant", "content": "w12"}
CHAT = [1, 10, 11, 3, 2, 12, 3]
RECORDS = [
    ({"id": 7, "messages": [USER, ASSISTANT]}, CHAT),
    ({"messages": [USER, ASSISTANT], "tools": [{"type": "function"}]}, [4, *CHAT]),
    ({"conversations": [{"from": "human", "value": "w10 w11"}, {"from": "gpt", "value": "w12"}]}, CHAT),
    ({"prompt": [USER], "completion": [ASSISTANT]}, CHAT),
    ({"instruction": "w10", "input": "w11", "output": "w12"}, CHAT),
    ({"Text": "w5 w6", "url": "w9"}, [5, 6]),
    ({"prompt": "w5", "completion": " w6"}, [5, 6]),
    ({"sentence": "w5 w6"}, [5, 6]),
    ({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, [5, 6]),
]


class Dataset:
    """What calibration uses of a `datasets` object; this one never ends."""

    column_names = ("text",)

    def __iter__(self):
        return ({"text": " ".join(f"w{(at * step) % 48}" for step in range(at % 200))} for at in itertools.count())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = with_tokenizer("base_bf16", tmp_path_factory.mktemp("data"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def rows(samples, tokenizer, length=16):
    return [row.tolist() for row in token_rows(samples, tokenizer, length)]


@pytest.mark.parametrize(("record", "ids"), RECORDS)
def test_a_record_gives_the_same_tokens_however_it_is_stored(record, ids, tokenizer, tmp_path):
    line = json.dumps(record)
    (tmp_path / "a.JSONL").write_text(f"{line}\n\n{line}", "utf-8-sig", newline="\r\n")
    (tmp_path / "lines.json").write_text(f"{line}\n{line}\n", "utf-8-sig")
    (tmp_path / "indented.json").write_text(json.dumps([record] * 2, indent=2), "utf-8-sig")
    (tmp_path / "tight.json").write_text(f"[{line}\n,{line}]")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record] * 2), tmp_path / "a.parquet")
    columns = {name: [value] * 2 for name, value in record.items()}
    for samples in (*tmp_path.iterdir(), [record] * 2, columns):
        assert rows(samples, tokenizer) == [ids, ids]


def test_each_record_starts_a_row_and_a_long_one_goes_on_in_the_next(tokenizer):
    samples = ["w5 w6 w7 w8 w9 w5", "", " \n", [USER, ASSISTANT], [9, 8, 7, 6, 5]]
    assert rows(samples, tokenizer, 4) == [[5, 6, 7, 8], [9, 5], CHAT[:4], CHAT[4:], [9, 8, 7, 6, 5]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "w1', "line 3 is not JSON"),
        (b'{"text": "\xff"}', "line 3 is not UTF-8"),
        (b'{"text": "\\ud800"}', "line 3: it is not valid text"),
        (b'{"title": "w1", "body": "w2"}', "line 3: it needs .* but has title, body"),
        (b'{"text": null}', "line 3: it needs"),
        (b'{"text": 5}', "line 3: token ids must be"),
        (b"null", "line 3: None is no text"),
        (b'{"role": "user", "content": "w1"}', "line 3: it is one message"),
        (b'{"messages": [{"role": "user"}]}', "line 3: a message needs a role and a content"),
        (b'{"messages": [{"role": "judge", "content": "w1"}]}', "line 3: the chat template refuses it"),
        (b'{"prompt": "w1", "completion": [{"role": "user", "content": "w1"}]}', "line 3: its prompt and answer"),
    ],
)
def test_a_record_that_cannot_be_read_is_named_by_its_line(line, message, tokenizer, tmp_path):
    (tmp_path / "data.jsonl").write_bytes(b'{"text": "w1 w2"}\n\n' + line + b"\n")
    with pytest.raises(nc.NarrowcastError, match=f"data.jsonl, {message}"):
        rows(tmp_path / "data.jsonl", tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n"w1 w2",\n"w3]', "line 3 is not JSON"),
        ("a.json", '["w1 w2", {}]', "record 2: it needs"),
        ("a.jsonl", "", "too little text"),
        ("a.parquet", "w1 w2", "cannot be read as Parquet"),
        ("a.csv", "text\nw1 w2", "is a .csv file"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, content, message, tokenizer, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(nc.NarrowcastError, match=f"{name}.*{message}"):
        rows(tmp_path / name, tokenizer)


@pytest.mark.parametrize("name", ["big.txt", "big.jsonl", "big.json", "big.parquet"])
def test_a_large_file_is_not_read_whole(name, tokenizer, tmp_path):
    path, texts = tmp_path / name, [f"w1 w2 {at} " * 20 for at in range(2**16)]  # 16 MB
    if name == "big.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, compression=None)
    else:
        path.write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    next(reader := token_rows(path, tokenizer, 16))
    peak = tracemalloc.get_traced_memory()[1] + pyarrow.total_allocated_bytes() - before
    tracemalloc.stop()
    reader.close()
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize("style", ["ByteLevel", "Metaspace"])
def test_a_text_read_in_pieces_gives_the_tokens_of_the_whole(style, tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

    content = "".join(f"Zoë wrote line {at},  and\n\nthen wrote more. " for at in range(40))
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = getattr(pre_tokenizers, style)()
    inner.train_from_iterator([content], trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False))
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", chat_template="<s>{{messages[0].role}}"
    )
    (tmp_path / "text").write_text(content, "utf-8-sig", newline="\r\n")
    monkeypatch.setattr(corpus, "_PIECE", 50)
    found = rows(tmp_path / "text", tokenizer)
    assert {(row[0], len(row)) for row in found[:-1]} == {(0, 16)}
    assert list(itertools.chain(*(row[1:] for row in found))) == tokenizer(content)["input_ids"][1:]
    assert rows([[USER]], tokenizer) == [tokenizer("user")["input_ids"]]  # one start token, not two


def test_rows_of_many_lengths_are_batched_with_a_mask():
    lengths = [3, 40, 21, 40, 4]
    batches = batches_of(tiny("llama"), [torch.full((length,), 5) for length in lengths])
    assert [batch["attention_mask"].sum(1).tolist() for batch in batches] == [[40, 40, 21], [4, 3]]


def test_a_dataset_is_read_only_as_far_as_needed(tokenizer):
    wanted, count = [], 0
    for row in token_rows(Dataset(), tokenizer, 32):
        wanted.append(row.tolist())
        if (count := count + len(row)) >= 32 * 32:
            break
    ours = nc.calibrate(tiny("llama", max_position_embeddings=32), "nvfp4", Dataset(), tokenizer=tokenizer)
    theirs = nc.calibrate(tiny("llama"), "nvfp4", wanted)
    assert_same_parts(*(each.model.layers[0].mlp.down_proj.weight for each in (ours, theirs)))
    with pytest.raises(ValueError, match="the splits train, test; give one"):
        nc.calibrate(tiny("llama"), "nvfp4", {"train": Dataset(), "test": Dataset()}, tokenizer=tokenizer)


@pytest.mark.filterwarnings("ignore:too few samples")
def test_the_commands_take_conversations_through_the_chat_template(cli, folder, tokenizer, tmp_path):
    chats = [[USER, ASSISTANT | {"content": f"w{at} " * (at % 5)}] for at in range(40)]
    ids = [tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats]
    (data := tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    result = cli("convert", folder, tmp_path / "out", "--format", "nvfp4", "--calibrate", data, "--device", "cpu")
    assert result.code == 0, result.err
    model, dense = nc.load(tmp_path / "out", "cpu"), nc.load(folder, "cpu")
    expected = nc.calibrate(nc.load(folder, "cpu"), "nvfp4", ids)
    assert_same_parts(*(each.model.layers[1].mlp.down_proj.weight for each in (model, expected)))
    score = nc.evaluate(model, ids, dense)
    assert nc.evaluate(model, chats, dense, tokenizer=tokenizer) == score
    options = ("--reference", folder, "--no-speed", "--worst", 0, "--device", "cpu", "--json", tmp_path / "report.json")
    assert cli("eval", tmp_path / "out", "--text", data, *options).code == 0
    assert json.loads((tmp_path / "report.json").read_text())["models"][1]["kl_p99"] == score.kl_p99


def test_a_data_frame_gives_its_records_and_not_its_columns_names(tokenizer):
    class Frame(list):
        itertuples = None

        def to_dict(self, orient):
            return {"records": [{"messages": np.array([USER, ASSISTANT])}]}[orient]

    assert rows(Frame(["w5 w6"]), tokenizer) == [CHAT]
