"""Whole models on the GPU's kernels."""

import pytest
import torch
import transformers as hf
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from qiattn import Config
from qiattn.diagnostics.kernel_checks import Case
from qiattn.torch import enable, qi_softmax, scaled_dot_product_attention
from qiattn.torch.huggingface.interface import cache_argument
from qiattn.torch.huggingface.language_model import step
from qiattn.torch.kernels import devices, operators
from qiattn.torch.kernels.heads import Heads
from tiny_models import DECODERS, build, padded

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
IDS = torch.randint(2, 50, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_is_all_fused_and_equals_float64s(kind, cache, device, monkeypatch):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    model = build(kind, num_hidden_layers=1).double()
    enable(model, Config.paper())
    expected = model.generate(**padded(IDS, "left"), **options).logits
    monkeypatch.delattr("qiattn.torch.attention.seam.in_blocks")
    batch = padded(IDS.to(device), "left")
    found = model.to(device, torch.float32).generate(**batch, **options, cache_implementation=cache)
    assert_close(found.logits, expected, check_device=False, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_step_with_a_static_cache_is_one_graph_with_the_kernel_in_it(kind, device):
    graphs = []

    def backend(graph, _inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    model, ids = build(kind).to(device), IDS.to(device)
    enable(model, Config.paper())
    expected = model(ids).logits
    cache = hf.StaticCache(model.config, max_cache_len=16)
    step(model, ids[:, :9], cache)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for at in range(9, 12):
        found = compiled(ids[:, at : at + 1], **{cache_argument(type(model)): cache}).logits
        assert_close(found, expected[:, at : at + 1], atol=1e-4, rtol=0)
    assert sum("qiattn.attention" in target for target in graphs[0]) == 2
    assert kind != "llama" or len(graphs) == 1  # transformers' sliding cache counts on the host


def test_generate_works_on_a_forward_that_the_user_has_compiled(device, monkeypatch):
    model, batch = build().to(device), padded(IDS.to(device), "left")
    enable(model, Config.paper())
    options = {"max_new_tokens": 3, "cache_implementation": "static"}
    expected = model.generate(**batch, **options)
    torch.compiler.reset()
    monkeypatch.delattr("qiattn.torch.attention.seam.in_blocks")
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(model.generate(**batch, **options), expected)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_prefill_compiles_whole(kind, device, monkeypatch):
    model, batch = build(kind).to(device), padded(IDS.to(device), "left")
    enable(model, Config.paper())
    if kind == "llama":  # the compiler hides what a window's mask is made of
        monkeypatch.delattr("qiattn.torch.attention.seam.in_blocks")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(**batch).logits, model(**batch).logits, atol=1e-4, rtol=0)


def test_the_functions_compile_whole(device):
    config = Config.paper()

    def both(query, key, value):
        output = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return qi_softmax(output, config)

    qkv = Case(queries=20, keys=20).call(device)[:3]
    assert_close(torch.compile(both, fullgraph=True, backend="aot_eager")(*qkv), both(*qkv))


def test_the_operators_registration_holds(device):
    case = Case(queries=20, keys=30, strided=True, padded=True, packed=True)
    (query, key, value, mask, *_), table = case.call(device), Heads(case.configs).table(device)
    arguments = query, key, value, table, mask.spans, mask.padding, 10, 25, 0.1, 0.0
    assert set(torch.library.opcheck(operators.attention, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("cache", [hf.DynamicCache, hf.StaticCache])
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_step_reads_nothing_back_and_uploads_nothing(cache, tokens):
    """The meta device has no values, so reading one fails. Uploads are looked for."""

    class NoUploads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert not any(isinstance(t, torch.Tensor) and t.is_cpu and t.ndim for t in args)
            return function(*args, **kwargs or {})

    model, ids = build(), IDS.to("meta")
    enable(model.to("meta"))
    held = cache(config=model.config, **{"max_cache_len": 16} if cache is hf.StaticCache else {})
    step(model, ids[:, :9], held)
    options = {cache_argument(type(model)): held, "attention_mask": torch.ones_like(ids)}
    with NoUploads():
        assert model(ids[:, -tokens:], **options).logits.shape == (2, tokens, 50)


@pytest.mark.parametrize(
    ("fault", "capability", "expected"),
    [(None, (8, 6), True), (None, (7, 5), False), ("Triton is not installed", (9, 0), False)],
)
def test_without_triton_or_a_recent_gpu_there_are_no_kernels(
    fault, capability, expected, monkeypatch
):
    monkeypatch.setattr(devices, "_NO_TRITON", fault)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with FakeTensorMode(allow_non_fake_inputs=True):
        logits = torch.empty(1, 2, 8, 8, device="cuda")
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert devices.has_kernels(logits) == expected


def test_a_step_replays_from_a_cuda_graph(device):
    """Without a GPU there is no graph, and the step is simply run again on the changed inputs."""
    query, key, value = Case(queries=1, keys=300).call(device)[:3]
    live = torch.arange(300, device=device)[None] < 100
    output = scaled_dot_product_attention(query, key, value, live)

    def replay():
        output.copy_(scaled_dot_product_attention(query, key, value, live))

    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replay()
        replay = graph.replay
    live[:, :200] = True
    replay()
    assert_close(output, scaled_dot_product_attention(query, key[:, :, :200], value[:, :, :200]))
