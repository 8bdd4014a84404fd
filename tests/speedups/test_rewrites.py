"""The patterns that a compile rewrites: each is found, computes what it replaces, and leaves other code alone."""

import copy
from collections import Counter
from functools import partial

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


class Joint(nn.Module):
    """Linear layers and a LayerNorm, which `wiring` connects."""

    def __init__(self, wiring, width=24, bias=True, **options):
        super().__init__()
        self.wiring = wiring
        self.before = nn.Linear(width, width, bias)
        self.norm = nn.LayerNorm(options.pop("shape", width), bias=bias, **options)
        self.after = nn.ModuleList(nn.Linear(width, width, bias) for _ in range(4))
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.wiring(self, x)


def pre_norm(layers, x, users=1, between=lambda branch: branch):
    total = x + between(layers.before(x))
    normalized = layers.norm(total)
    return total + sum(layer(normalized).sin() for layer in layers.after[:users])


def post_norm(layers, x):
    normalized = layers.norm(x + layers.before(x))
    return normalized + layers.after[0](normalized)


def changes_the_sum_first(layers, x):
    total = x + layers.before(x)
    total.mul_(x.detach())
    return layers.after[0](layers.norm(total))


def uses_the_branch_twice(layers, x):
    branch = layers.before(x)
    return layers.after[0](layers.norm(x + branch)) + branch


def doubles_the_branch(layers, x):
    branch = layers.before(x)
    return layers.after[0](layers.norm(branch + branch))


def norm_as_weight(layers, x):
    normalized = layers.norm(x[0] + layers.before(x[0]))
    return functional.linear(normalized, normalized)


def normalizes_another(layers, x):
    total = x + layers.before(x)
    return layers.after[0](layers.norm(x)) + total


def feeding(add):
    return lambda layers, x: layers.after[0](layers.norm(add(x, layers.before(x))))


JOINTS = {
    "plain": (pre_norm, True),
    "two users": (partial(pre_norm, users=2), True),
    "three users": (partial(pre_norm, users=3), True),
    "dropout of 0": (partial(pre_norm, between=partial(functional.dropout, p=0.0)), True),
    "dropout that is off": (partial(pre_norm, between=partial(functional.dropout, training=False)), True),
    "branch first, sum unused": (feeding(lambda x, branch: branch + x), True),
    "frozen residual": (feeding(lambda x, branch: x.detach() + branch), True),
    "strided residual": (feeding(lambda x, branch: x.mT.contiguous().mT + branch), True),
    "four users": (partial(pre_norm, users=4), False),
    "dropout": (partial(pre_norm, between=partial(functional.dropout, p=1.0)), False),
    "post-norm": (post_norm, False),
    "sum changed first": (changes_the_sum_first, False),
    "branch used twice": (uses_the_branch_twice, False),
    "branch doubled": (doubles_the_branch, False),
    "norm as a weight": (norm_as_weight, False),
    "norm of another tensor": (normalizes_another, False),
    "broadcast residual": (feeding(lambda x, branch: x[:1] + branch), False),
    "weighted branch": (feeding(lambda x, branch: torch.add(x, branch, alpha=2)), False),
    "a number added": (feeding(lambda x, branch: branch + 1), False),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", JOINTS)
def test_layer_norm_is_fused_only_where_the_result_stays(name, device):
    wiring, is_fused = JOINTS[name]
    check(Joint(wiring), torch.randn(3, 51, 24, device=device), {"add_norm": 1} if is_fused else {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("width", "options", "is_fused"),
    [
        (8, {"eps": 0.5}, True),
        (768, {"bias": False}, True),
        (2048, {}, True),
        (2056, {}, False),
        (12, {}, False),
        (8, {"elementwise_affine": False}, False),
        (8, {"shape": (3, 8)}, False),
    ],
)
def test_layer_norms_options_hold(width, options, is_fused, device):
    x = torch.randn(2, 3, width, device=device) + 30
    check(Joint(partial(pre_norm, users=3), width, **options), x, {"add_norm": 1} if is_fused else {})


@pytest.mark.parametrize("device", DEVICES)
def test_a_norm_that_feeds_a_layer_in_32_bits_is_not_rounded(device):
    def wiring(layers, x):
        normalized = layers.norm(x + layers.before(x))
        with torch.autocast(device, enabled=False):
            return layers.after[0](normalized)

    model = Joint(wiring).to(device)
    call, found = rewritten(model)
    assert train_once(call, model, torch.randn(4, 24, device=device), torch.bfloat16)["output"].dtype == torch.float32
    assert not found


def small_vit(width=16):
    model = torchvision.models.VisionTransformer(32, 8, num_layers=2, num_heads=2, hidden_dim=width, mlp_dim=4 * width)
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "head.weight")):  # They start at zero, which would hide mistakes.
            nn.init.normal_(parameter, std=0.1)
    return model


IN_SMALL_VIT = {"embed_patches": 1, "self_attention": 2, "add_norm": 3, "linear_gelu": 2}


@pytest.mark.parametrize("device", DEVICES)
def test_a_vit_gets_all_its_rewrites_together(device):
    check(small_vit(), torch.randn(3, 3, 32, 32, device=device), IN_SMALL_VIT)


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
@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: nn.Sequential(Layers(two_residual_blocks), nn.MaxPool2d(3, 2, 1)), (8, 6, 6)), (small_vit, (3, 32, 32))],
)
def test_inductor_compiles_the_rewritten_graph_for_any_batch_size(build, shape, device="cuda"):
    model = build().to(device, memory_format=torch.channels_last)
    call = torch.compile(model, backend=Rewriting(tuple(REWRITES)), dynamic=True)
    for size in (3, 2):
        x = torch.randn(size, *shape, device=device).to(memory_format=torch.channels_last)
        model.zero_grad()
        reference = in_float64(model, x)
        assert max(errors(train_once(call, model, x), reference).values()) < 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("build", "side", "expected"),
    [
        (
            partial(torchvision.models.resnet18, num_classes=10),
            96,
            {"measure": 20, "norm_relu": 9, "norm_add_relu": 8, "max_pool": 1},
        ),
        (partial(small_vit, width=192), 32, IN_SMALL_VIT),
    ],
)
def test_a_model_is_as_close_to_float64_as_in_eager_mode(build, side, expected, precision):
    model = build().to("cuda", memory_format=torch.channels_last)
    eager = copy.deepcopy(model)
    x = torch.randn(32, 3, side, side, device="cuda").to(memory_format=torch.channels_last)
    reference = in_float64(model, x)
    call, found = rewritten(model)
    ours = errors(train_once(call, model, x, precision), reference)
    theirs = errors(train_once(eager, eager, x, precision), reference)
    assert found == expected
    assert sum(ours.values()) < 1.05 * sum(theirs.values())
