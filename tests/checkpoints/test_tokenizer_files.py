import pytest
from checkpoint_helpers import with_tokenizer

import narrowcast as nc
from narrowcast.integrations.transformers.tokenizer import encode_prompt, load_tokenizer


def test_a_config_and_a_template_as_windows_saves_them(tmp_path):
    folder = with_tokenizer("ct_nvfp4", tmp_path)
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    (folder / "chat_template.jinja").write_text("w5\n{{ messages[0].content }}", "utf-8-sig", newline="\r\n")
    assert encode_prompt(load_tokenizer(folder), "w7").tolist() == [[5, 7]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_file_that_transformers_cannot_read_is_named(name, encoding, tmp_path):
    path = with_tokenizer("ct_nvfp4", tmp_path) / name
    path.write_text(path.read_text(), encoding)
    with pytest.raises(nc.CheckpointError, match=f"{name} is not UTF-8 JSON without a byte-order mark"):
        load_tokenizer(path.parent)
