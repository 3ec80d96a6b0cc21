import gguf
import pytest
import torch
from tiny import tiny_model

from pencil_hf.serving.conversion import main, write_gguf


def test_the_command_writes_the_markers_as_control_tokens_and_replaces_no_file(tmp_path, models):
    main("sat", path := tmp_path / "sat.gguf")
    fields = gguf.GGUFReader(path).fields
    types = dict(zip(*(fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type")), strict=True))
    assert len(types) == models("sat")[0].config.vocab_size
    assert (types["[RETURN]"], types["x1"]) == (gguf.TokenType.CONTROL, gguf.TokenType.NORMAL)
    with pytest.raises(SystemExit, match="already exists"):
        main("sat", path)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen2", {}, "qwen2"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "linear"),
    ],
)
def test_a_model_that_would_change_is_refused(family, settings, cause, tmp_path):
    with pytest.raises(NotImplementedError, match=cause):
        write_gguf(tiny_model(family, dtype=torch.float32, **settings), tmp_path / "model.gguf", "f32")
