"""The patterns that a compile rewrites: each is found, computes what it replaces, and leaves other code alone."""

import copy
from collections import Counter

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

from trainer.speedups.rewrites.backend import REWRITES, Rewriting, rewrite

DEVICES = [pytest.param("cpu", marks=pytest.mark.interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
pytest.importorskip("triton")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def rewritten(model):
    """The model with its graphs rewritten but not compiled, and a count of the calls that were put in."""
    found = Counter()

    def backend(module, _):
        found.update(function.__name__ for function in rewrite(module, REWRITES))
        return module.forward

    return torch.compile(model, backend=backend), found


def train_once(call, model, x, precision=None):
    """The output, all gradients and all buffers, by name."""
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, precision, enabled=precision is not None):
        output = call(x)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output))
    gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return {"output": output.detach(), "input": x.grad, **gradients, **dict(model.named_buffers())}


def errors(results, reference):
    assert results.keys() == reference.keys()
    return {
        name: ((results[name].double() - truth).norm() / truth.double().norm().clamp_min(1e-6)).item()
        for name, truth in reference.items()
    }


def in_float64(model, x):
    model = copy.deepcopy(model).double()
    return train_once(model, model, x.double())


class Layers(nn.Module):
    """Two convolutions, each with a BatchNorm, that `wiring` connects."""

    def __init__(self, wiring, channels=8, **options):
        super().__init__()
        self.wiring = wiring
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels, **options) for _ in range(2))
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.wiring(x, lambda x: self.norms[0](self.convs[0](x)), lambda x: self.norms[1](self.convs[1](x)))


def two_residual_blocks(x, first, second):
    for layer in (first, second):
        out = layer(x)
        out += x
        x = functional.relu(out, inplace=True)
    return x


def changes_the_shortcut_later(x, first, second):
    shortcut = x * 1
    out = first(x) + shortcut
    shortcut.mul_(3)
    return out.relu() + shortcut


def adds_into_the_shortcut(x, first, second):
    shortcut = x * 1
    alias = shortcut[:]
    shortcut += first(x)
    return shortcut.relu() + alias


def uses_the_norm_twice(x, first, second):
    out = first(x)
    return out.relu() + out


def changes_the_output_in_place(x, first, second):
    out = (first(x) + x).relu()
    return out.mul(2) + out.mul(3).add_(1)


WIRINGS = {
    "plain": (lambda x, first, second: first(x).relu(), {"norm_relu": 1}),
    "one layer twice": (lambda x, first, second: first(first(x).relu()).relu(), {"norm_relu": 2}),
    "residual": (two_residual_blocks, {"norm_add_relu": 2}),
    "shortcut first": (lambda x, first, second: torch.relu(x + first(x)), {"norm_add_relu": 1}),
    "projection": (lambda x, first, second: (first(x) + second(x)).relu(), {"norm_add_relu": 1}),
    "shortcut changed later": (changes_the_shortcut_later, {"norm_add_relu": 1}),
    "output used twice": (changes_the_output_in_place, {"norm_add_relu": 1}),
    "added into the shortcut": (adds_into_the_shortcut, {}),
    "norm used twice": (uses_the_norm_twice, {}),
    "broadcast shortcut": (lambda x, first, second: (first(x) + x[:1]).relu(), {}),
    "weighted shortcut": (lambda x, first, second: torch.add(first(x), x, alpha=2).relu(), {}),
    "no relu": (lambda x, first, second: first(x).tanh(), {}),
}


def check(model, x, expected):
    layout = torch.channels_last if x.ndim == 4 else torch.preserve_format
    model.to(x.device, memory_format=layout)
    x = x.to(memory_format=layout)
    reference = in_float64(model, x)
    call, found = rewritten(model)
    results = train_once(call, model, x)
    del found["measure"]
    assert found == expected
    assert max(errors(results, reference).values()) < 2e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WIRINGS)
def test_batch_norm_is_fused_only_where_the_result_stays(name, device):
    wiring, expected = WIRINGS[name]
    check(Layers(wiring), torch.randn(3, 8, 5, 7, device=device), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("channels", "options", "fused"),
    [
        (72, {"momentum": 0.3, "eps": 0.1}, 2),
        (8, {"track_running_stats": False}, 2),
        (8, {"affine": False}, 0),
        (12, {}, 0),
    ],
)
def test_batch_norms_options_hold(channels, options, fused, device):
    x = torch.randn(5, channels, 9, 7, device=device)
    check(Layers(two_residual_blocks, channels, **options), x, {"norm_add_relu": fused} if fused else {})


@pytest.mark.parametrize("device", DEVICES)
def test_a_frozen_batch_norm_is_left_alone(device):
    check(Layers(two_residual_blocks).eval(), torch.randn(2, 8, 4, 4, device=device), {})


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_mean_does_not_cancel_the_variance(device):
    model = Layers(WIRINGS["plain"][0], momentum=1.0).to(device, memory_format=torch.channels_last)
    x = (torch.randn(4, 8, 6, 6, device=device) + 3000).to(memory_format=torch.channels_last)
    reference = in_float64(model, x)
    assert errors(train_once(rewritten(model)[0], model, x), reference)["norms.0.running_var"] < 1e-3


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_reaches_the_output(device):
    model = Layers(two_residual_blocks).to(device, memory_format=torch.channels_last)
    x = torch.randn(2, 8, 4, 4, device=device).to(memory_format=torch.channels_last)
    x[1, 2, 3, 0] = torch.nan
    assert rewritten(model)[0](x)[0].isnan().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(2, 8, 8, 6), (3, 24, 7, 9), (2, 8, 1, 2)])
def test_max_pooling_gives_ties_to_the_first_as_torch_does(shape, device):
    check(nn.MaxPool2d(3, 2, 1), torch.randint(-2, 2, shape, device=device).float(), {"max_pool": 1})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pool", [nn.MaxPool2d(3, 2), nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True)])
def test_other_pooling_is_left_alone(pool, device):
    check(pool, torch.randn(2, 8, 6, 6, device=device), {})


@pytest.mark.parametrize(
    ("conv", "expected"),
    [(nn.Conv2d(3, 8, 4, 4), {"embed_patches": 1}), (nn.Conv2d(3, 8, 4, 2), {}), (nn.Conv2d(3, 8, 4, 4, 1), {})],
)
def test_only_windows_that_do_not_overlap_become_a_matrix_product(conv, expected):
    check(conv, torch.randn(2, 3, 13, 8), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("width", "kind", "expected"), [(136, "none", {"linear_gelu": 1}), (12, "none", {}), (8, "tanh", {})]
)
def test_gelu_is_fused_with_its_bias(width, kind, expected, device):
    check(nn.Sequential(nn.Linear(5, width), nn.GELU(kind)), 4 * torch.randn(3, 50, 5, device=device), expected)


class Attends(nn.Module):
    def __init__(self, to_other=False, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 4, batch_first=True)
        self.to_other = to_other
        self.options = {"need_weights": False} | options

    def forward(self, x):
        other = x.flip(0) if self.to_other else x
        return self.attention(x, other, other, **self.options)[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"self_attention": 1}),
        ({"to_other": True}, {}),
        ({"need_weights": True}, {}),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.bool).triu(1)}, {}),
    ],
)
def test_only_plain_self_attention_is_replaced(options, expected):
    check(Attends(**options), torch.randn(3, 5, 16), expected)


class Head(nn.Linear):
    def __init__(self, after):
        super().__init__(8, 4099)
        self.after = after

    def forward(self, x):
        return self.after(functional.linear(x, self.weight, self.bias), torch.tensor([0, 4098, -100, 7, 7, 1]))


def loss_of(logits, targets, **options):
    return functional.cross_entropy(logits.float().view(-1, 4099), targets, reduction="none", **options)


@pytest.mark.parametrize(
    ("after", "ending"),
    [
        (lambda logits, targets: logits.view(-1), "without_padding"),
        (loss_of, "masked_rows"),
        (lambda logits, targets: loss_of(logits, targets, label_smoothing=0.1), "without_padding"),
        (lambda logits, targets: loss_of(logits, targets, weight=torch.ones(4099)), "without_padding"),
        (lambda logits, targets: loss_of(logits, torch.full((6, 4099), 1 / 4099)), "without_padding"),
        (lambda logits, targets: loss_of(logits, targets) + logits.amax(), "without_padding"),
    ],
)
def test_an_odd_vocabulary_is_padded_unseen(after, ending):
    model = Head(after)
    eager = copy.deepcopy(model)
    x = torch.randn(2, 3, 8)
    call, found = rewritten(model)
    results = train_once(call, model, x, torch.bfloat16)
    assert found == {"padded_linear": 1, ending: 1}
    found_errors = errors(results, train_once(eager, eager, x, torch.bfloat16))
    assert found_errors["output"] < 1e-4 and max(found_errors.values()) < 0.01


@pytest.mark.gpu
def test_inductor_compiles_the_rewritten_graph_for_any_batch_size(device="cuda"):
    model = nn.Sequential(Layers(two_residual_blocks), nn.MaxPool2d(3, 2, 1))
    model.to(device, memory_format=torch.channels_last)
    call = torch.compile(model, backend=Rewriting(tuple(REWRITES)), dynamic=True)
    for size in (3, 2):
        x = torch.randn(size, 8, 6, 6, device=device).to(memory_format=torch.channels_last)
        model.zero_grad()
        reference = in_float64(model, x)
        assert max(errors(train_once(call, model, x), reference).values()) < 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_a_resnet_is_as_close_to_float64_as_in_eager_mode(precision):
    model = torchvision.models.resnet18(num_classes=10).to("cuda", memory_format=torch.channels_last)
    eager = copy.deepcopy(model)
    x = torch.randn(32, 3, 96, 96, device="cuda").to(memory_format=torch.channels_last)
    reference = in_float64(model, x)
    call, found = rewritten(model)
    ours = errors(train_once(call, model, x, precision), reference)
    theirs = errors(train_once(eager, eager, x, precision), reference)
    assert found == {"measure": 20, "norm_relu": 9, "norm_add_relu": 8, "max_pool": 1}
    assert sum(ours.values()) < 1.05 * sum(theirs.values())
