import csv
import io
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

from qiattn import InputError
from qiattn.norms.architectures import projections
from qiattn.norms.checkpoint import Checkpoint
from qiattn.norms.measure import measure, norms
from qiattn.norms.prompts import Texts, read_texts
from qiattn.norms.runtime import Cost, PowerLaw
from qiattn.torch.attention.call import Attended
from qiattn.torch.huggingface.switch import replaced
from running import invoke

KINDS = {"llama": {"num_key_value_heads": 2}, "phi3": {"num_key_value_heads": 2}, "gpt2": {}}
KINDS |= {"gpt_neox": {}, "bert": {}, "roberta": {}, "distilbert": {}}
ROWS = [
    ["What is 1, plus\n1?", "1", "2", "", "four; or so", "B"],
    ["Why?", "a", "b", "c", "d", "D"],
]


@pytest.fixture
def saved(tmp_path, tiny_language_model):
    def save(kind, width=16, dtype=torch.float32, **options):
        torch.manual_seed(0)
        sizes = {"hidden_size": width, "num_attention_heads": 4, "num_hidden_layers": 2}
        sizes |= {"vocab_size": 256, "intermediate_size": 8, "max_position_embeddings": 64}
        sizes |= {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
        config = hf.AutoConfig.for_model(kind, **sizes | KINDS.get(kind, {}))
        model, folder = hf.AutoModel.from_config(config, dtype=dtype), tmp_path / f"{kind}{width}"
        model.save_pretrained(folder, **options)
        for file in Path(tiny_language_model).glob("tokenizer*"):
            shutil.copy(file, folder)
        return model.eval(), str(folder)

    return save


@pytest.mark.parametrize("kind", KINDS)
def test_the_matrices_make_the_models_own_queries_keys_and_values(kind, saved):
    model, folder = saved(kind, max_shard_size="8KB")
    seen, inputs = [], []

    def attend(name, call):
        seen.append((call.query, call.key, call.value))
        return Attended(call.query)

    def note(module, arguments, options):
        inputs.append(arguments[0] if arguments else options["hidden_states"])

    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.register_forward_pre_hook(note, with_kwargs=True)
    with replaced(model, attend), torch.no_grad():
        model(torch.tensor([[7]]))  # a rotary embedding leaves position 0 alone
    found = list(projections(Checkpoint(folder)))
    assert [each[:2] for each in found] == [(layer, name) for layer in (0, 1) for name in "qkv"]
    for layer, name, matrix in found:
        expected = seen[layer]["qkv".index(name)].flatten()
        np.testing.assert_allclose(matrix @ inputs[layer].flatten().numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["gpt2", "roberta", "llama"])
def test_the_input_matrix_is_what_the_model_embeds(kind, saved):
    model, folder = saved(kind, dtype=torch.bfloat16)
    questions, seen = ["one", "three", "a longer one"], []
    first = {"gpt2": "drop", "roberta": "embeddings.LayerNorm", "llama": "layers.0"}[kind]
    model.float().get_submodule(first).register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    if kind == "roberta":
        model.embeddings.token_type_embeddings.weight.data.zero_()
    with torch.no_grad():
        model(hf.AutoTokenizer.from_pretrained(folder)(questions[2], return_tensors="pt").input_ids)
    sample = list(measure(Checkpoint(folder), Texts(questions, "")))[2]
    expected = [torch.linalg.matrix_norm(seen[0], order).item() for order in (2, "fro")]
    assert [sample["spectral"], sample["frobenius"]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(1, 9), (50, 20), (300, 500), (400, 400)])
def test_the_norms_equal_numpys(shape):
    matrix = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    expected = {"spectral": np.linalg.norm(matrix, 2), "frobenius": np.linalg.norm(matrix)}
    assert norms(matrix) == pytest.approx(expected, rel=1e-5)
    assert norms(0 * matrix) == {"spectral": 0, "frobenius": 0}


@pytest.mark.parametrize(
    ("name", "spectral", "frobenius"), [("distilbert/distilgpt2", 14.89, 109.5)]
)
def test_a_pretrained_models_means(name, spectral, frobenius):
    found = [list(norms(matrix).values()) for _, _, matrix in projections(Checkpoint(name))]
    assert np.mean(found, 0) == pytest.approx([spectral, frobenius], rel=5e-4)


@pytest.mark.parametrize(
    ("exponent", "noise", "verdict"),
    [(0.5, 0.1, "holds"), (0.7, 0.1, "fails"), (0.5, 5, "undecided")],
)
def test_a_known_power_law(exponent, noise, verdict):
    x = np.geomspace(8, 2048, 200)
    law = PowerLaw.fit(x, 3 * x**exponent * np.random.default_rng(1).lognormal(0, noise, 200))
    assert law.low < exponent < law.high
    assert law.verdict == verdict


def test_break_even_is_where_the_costs_cross_for_the_last_time():
    cost = Cost(100, PowerLaw(2, 0.5, 0, 0), weight_norm=25)
    # 50 sqrt(l) = l + 100
    assert cost.break_even(with_logs=False) == pytest.approx((25 + math.sqrt(525)) ** 2)
    length = cost.break_even(with_logs=True)
    assert 50 * math.sqrt(length) * math.log2(length) ** 2 == pytest.approx(length + 100)
    assert Cost(100, PowerLaw(2, 1, 0, 0), 25).break_even(with_logs=False) == math.inf


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        table(ROWS, lineterminator="\n"),
        "\ufeff" + table(ROWS, delimiter=";"),
        table([["Question", *"ABCD", "Answer"], *ROWS], delimiter="\t"),
        table([["Anatomy", "", ""], [], ROWS[0], [""] * 6, [*ROWS[1][:5], " d", ""]]),
    ],
)
def test_mmlu_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "a.CSV").write_bytes(content.encode())
    (tmp_path / "LICENSE").write_text("not a question")
    first = "What is 1, plus\n1?\nA. 1\nB. 2\nC. \nD. four; or so\nAnswer:"
    assert read_texts([tmp_path]) == ([first, "Why?\nA. a\nB. b\nC. c\nD. d\nAnswer:"], "")


@pytest.mark.parametrize(
    ("rows", "message"), [([ROWS[0], ROWS[1][:5]], "'Why\\?' has 5 columns"), ([], "MMLU's are")]
)
def test_a_missing_column_is_named(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text(table(rows))
    with pytest.raises(InputError, match=message):
        read_texts([tmp_path / "a.csv"])


def test_the_command_gives_verdicts_plots_and_a_report(saved, tmp_path):
    folders = [saved("llama", width)[1] for width in (16, 32, 64, 128)]
    found = invoke("norms", *folders, "-o", tmp_path / "run", "--json")
    inputs, weights, _ = found["sections"]
    assert "holds in 8" in inputs["text"]
    # Entries of one size make the Frobenius norm grow as the width.
    exponent = re.search(
        r"Frobenius norm's exponent in the width is (\S+) .*?: fails", weights["text"]
    )
    assert float(exponent[1]) == pytest.approx(1, abs=0.03)
    assert len(list((tmp_path / "run").glob("figure-*.png"))) == 3
    invoke("report", tmp_path / "run", "-o", tmp_path / "page.html")
    assert "The weights against the width" in (tmp_path / "page.html").read_text()


def test_a_bad_model_is_named(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "unknown architecture 'bloom'" in invoke("norms", saved("bloom")[1], code=1)
    folder = Path(saved("phi3")[1])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 1}))
    assert "qkv_proj.weight of" in invoke("norms", folder, code=1)
    (folder / "model.safetensors").unlink()
    assert "no model.safetensors" in invoke("norms", folder, code=1)
