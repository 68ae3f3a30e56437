"""`torch.compile(backend="texelc")`, and `texelc.compile` of PyTorch's programs."""

import copy
import gc
import weakref

import numpy as np
import pytest

import texelc

pytestmark = pytest.mark.pytorch
torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Weak references to the models that the backend has compiled."""
    made = []

    def noted(*arguments, **options):
        made.append(weakref.ref(model := texelc.compile(*arguments, **options)))
        return model

    monkeypatch.setattr("texelc.interfaces.pytorch.dynamo.compile", noted)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield made


def compiled(function, **keywords):
    return torch.compile(function, backend="texelc", **keywords)


def agree(ours, theirs, *arguments):
    torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=1e-4, atol=1e-5)


def network():
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net[1].running_mean.normal_()
    return net.eval()


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1)])
def test_new_shapes_need_no_new_graph(models, dynamic, graphs):
    ours = compiled(net := network(), dynamic=dynamic)
    for shape in (2, 3, 9, 11), (4, 3, 12, 10), (5, 3, 17, 8), (7, 3, 6, 6):
        agree(ours, net, torch.randn(shape))
    assert len(models) == graphs


def test_an_op_that_the_exporter_spells_out_for_one_size():
    ours = compiled(pool := nn.AdaptiveAvgPool2d(3), dynamic=True)
    for side in 6, 12, 7, 9, 8:
        agree(ours, pool, torch.randn(2, 4, side, side))


def test_attention_under_inference_mode():
    with torch.inference_mode():
        layer = nn.TransformerDecoderLayer(32, 4, 64, batch_first=True).eval()
        ours = compiled(layer, dynamic=True)
        for length in 5, 9:
            agree(ours, layer, torch.randn(2, length, 32), torch.randn(2, 7, 32))
        layer.linear1.weight.mul_(2)
        agree(ours, layer, torch.randn(2, 5, 32), torch.randn(2, 7, 32))


def test_a_tensor_that_the_code_spells_out():
    def function(x):
        return torch.cat([torch.tensor([]), x * torch.tensor([1.0, 2.0, 3.0])])

    agree(compiled(function), function, torch.randn(3))


def test_graph_breaks_and_numbers(models):
    def function(x, count, gain):
        y = torch.relu(x) * gain
        if y.sum() > 3:
            y = y[:count] + 1
        return y.cumsum(0), x.shape[0] * 2, None

    ours = compiled(function)
    for x, count, gain in (
        (torch.ones(6), 2, 1.5),
        (-torch.ones(7), 3, 2.5),
        (torch.ones(8), 4, 3.5),
        (torch.ones(9), 5, 4.5),
    ):
        agree(ours, function, x, count, gain)
    assert len(models) > 2


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight * 2),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 2)),
    "state dict": lambda layer: layer.load_state_dict(nn.Linear(4, 4).state_dict()),
    "through numpy": lambda layer: layer.weight.detach().numpy().fill(3),
    "swapped rows": lambda layer: layer.weight.data.copy_(layer.weight.flip(0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_never_stale(models, change):
    ours, x = compiled(layer := nn.Linear(4, 4)), torch.randn(2, 4)
    for count in 1, 2:
        agree(ours, layer, x)
        agree(ours, layer, x)
        assert len(models) == count
        before = layer(x)
        CHANGES[change](layer)
        assert not torch.equal(layer(x), before) or (change, count) == ("through numpy", 2)
    agree(ours, layer, x)


def test_an_array_that_shared_a_weight_before_the_first_call():
    ours, x = compiled(layer := nn.Linear(4, 4)), torch.randn(2, 4)
    array = layer.weight.detach().numpy()
    agree(ours, layer, x)
    array *= 2
    agree(ours, layer, x)


def test_two_graphs_both_see_a_change_to_their_weight():
    ours = compiled(layer := nn.Linear(4, 4), dynamic=False)
    for _ in range(2):
        for rows in 2, 3:
            agree(ours, layer, torch.randn(rows, 4))
        layer.weight.data.add_(1)


def test_instances_of_a_class_keep_their_own_weights_as_long_as_they_live(models):
    nets = [network(), network()]
    for net in nets * 2:
        agree(compiled(net), net, torch.randn(1, 3, 8, 8))
    assert len(models) == 2
    del net, nets[1]
    gc.collect()
    assert [each() is not None for each in models] == [True, False]


def test_a_buffer_that_keeps_changing_becomes_an_input(models):
    ours = compiled(net := network())
    for _ in range(4):
        agree(ours, net, torch.randn(1, 3, 8, 8))
        net[1].running_mean.add_(0.1)
    assert len(models) == 2


def test_inputs_and_buffers_that_the_graph_changes(models):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(4))

        def forward(self, x):
            self.total.add_(x.relu_()[0])
            return x[1], self.total * 2

    theirs, ours = Counter(), compiled(Counter())
    for _ in range(3):
        a, b = (x := torch.randn(2, 4)).clone(), x.clone()
        torch.testing.assert_close(((results := ours(a)), a, ours.total), (theirs(b), b, theirs.total))
        assert results[0].data_ptr() == a[1].data_ptr()
    assert len(models) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_lie_in_memory_as_pytorchs_do(dynamic):
    def function(x):
        return x.sin(), x.permute(0, 2, 3, 1) + 1

    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    agree(ours := compiled(function, dynamic=dynamic), function, x)
    assert [each.stride() for each in ours(x)] == [each.stride() for each in function(x)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32", "bool"])
def test_element_types(dtype):
    def function(x):
        return torch.where(x.flip(0) == x, x, x.roll(1))

    agree(compiled(function), function, (torch.arange(8) % 3).to(getattr(torch, dtype)))


def test_a_call_that_needs_gradients_is_refused():
    ours, x = compiled(layer := nn.Linear(4, 4)), torch.randn(2, 4)
    agree(ours, layer, x)
    with torch.enable_grad():
        with pytest.raises(texelc.UnsupportedError, match=r"needs gradients.*torch\.no_grad"):
            ours(x)
        layer.requires_grad_(False)
        agree(ours, layer, x)
        with pytest.raises(texelc.UnsupportedError, match="needs gradients"):
            ours(x.requires_grad_())


def test_options(models):
    compiled(net := network(), options={"precision": "fp16"})(x := torch.randn(1, 3, 8, 8))
    assert models[0]().stats()["precision"] == "fp16"
    for keywords, message in ({"options": {"state": "auto"}}, '"state"'), ({"mode": "max-autotune"}, "no mode"):
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
            compiled(net, **keywords)(x)


def test_what_cannot_be_compiled_is_named_and_can_be_left_to_pytorch():
    x = torch.randn(3, 3)
    with pytest.raises(texelc.UnsupportedError, match=r"linalg_svd.*torch\.compiler\.disable"):
        compiled(lambda x: torch.linalg.svdvals(x + 1))(x)
    with pytest.raises(texelc.UnsupportedError, match="has no strides"):
        compiled(lambda x: (x + 1).t().as_strided((2, 2), (1, 1)) * 2)(x)
    eager = torch.compiler.disable(lambda x: torch.linalg.svdvals(x))
    agree(compiled(lambda x: eager(x + 1) * 2), lambda x: eager(x + 1) * 2, x)


@pytest.mark.parametrize("kind", ["exported", "onnx"])
def test_compile_takes_a_program(kind):
    net, example = network(), (torch.randn(2, 3, 8, 8),)
    program = torch.export.export(net, example, dynamic_shapes=[{0: torch.export.Dim("batch")}])
    model = texelc.compile(program if kind == "exported" else torch.onnx.export(program, verbose=False))
    (y,) = model.run({"input": (x := torch.randn(5, 3, 8, 8)).numpy()}).values()
    np.testing.assert_allclose(y, net(x), atol=1e-5)


def test_compile_refuses_a_module_and_a_program_that_changes_its_buffers():
    with pytest.raises(texelc.ModelError, match=r"torch\.export\.export"):
        texelc.compile(net := network())
    with pytest.raises(texelc.UnsupportedError, match=r'changes "1\.\w+" in place'):
        texelc.compile(torch.export.export(copy.deepcopy(net).train(), (torch.randn(2, 3, 8, 8),)))
