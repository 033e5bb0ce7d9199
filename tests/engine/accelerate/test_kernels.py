import importlib.util
import random

import pytest
import torch
import torch.nn.functional as F

from fl_lightning.engine.accelerate.kernels import conv_pool, loading, products
from fl_lightning.engine.accelerate.kernels.loading import compiled
from fl_lightning.engine.accelerate.tracing import rules
from fl_lightning.engine.data.samples import scaled

needs_products = pytest.mark.skipif(products.kernel() is None, reason="the kernel was not compiled, or needs AVX2")
needs_conv_pool = pytest.mark.skipif(conv_pool.kernel() is None, reason="the kernel was not compiled")
needs_group_norm = pytest.mark.skipif(compiled("group_norm") is None, reason="the kernel was not compiled")


@pytest.fixture
def always_by_kernel(monkeypatch):
    """Also where torch would be as fast."""
    monkeypatch.setattr(products, "fits", lambda *_: True)


def in_any_layout(rng, shape):
    """Channels first, channels last, or with the copies side by side as channels."""
    sides = range(3, len(shape))
    return torch.empty_permuted(shape, rng.choice([(0, 1, 2, *sides), (0, 1, *sides, 2), (1, *sides, 0, 2)])).normal_()


def assert_as_torch(rule, function, tensors, copies, kernel="_Convolution"):
    """The value and every gradient, against one call of torch in float64 for each copy."""
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected = torch.stack([function(*(tensor[copy % len(tensor)] for tensor in exact)) for copy in range(copies)])
    found, slopes = rule(*tensors), torch.randn_like(expected)
    node = found.grad_fn
    while kernel not in type(node).__name__:
        node = node.next_functions[0][0]
    ours = found, *torch.autograd.grad(found, tensors, slopes.float())
    for own, torchs in zip(ours, (expected, *torch.autograd.grad(expected, exact, slopes)), strict=True):
        assert (own - torchs).abs().max() < 1e-5 * torchs.abs().max()


@needs_products
@pytest.mark.parametrize("seed", range(30))
def test_a_convolution_equals_torchs_on_any_shape(seed, always_by_kernel):
    rng, axes = random.Random(seed), range(2 if seed % 3 else 3)
    copies, channels, outputs = rng.randint(1, 3), *(rng.randint(1, most) * products.LANES for most in (2, 5))
    size, stride, dilation, padding = ([rng.randint(least, 3) for _ in axes] for least in (1, 1, 1, 0))
    shape = rng.choice([1, copies]), rng.randint(1, 13 - 3 * len(axes)), channels, *(rng.randint(7, 10) for _ in axes)
    images = in_any_layout(rng, shape)
    weight = torch.randn(rng.choice([1, copies]), outputs, channels, *size)
    tensors = [tensor.requires_grad_() for tensor in (images, weight, torch.randn(rng.choice([1, copies]), outputs))]
    geometry = stride, padding, dilation
    calls = (rules.conv2d, F.conv2d) if len(axes) == 2 else (rules.conv3d, F.conv3d)
    rule, function = (lambda *own, call=call: call(*own, *geometry) for call in calls)
    assert_as_torch(rule, function, tensors, max(map(len, tensors)))


@needs_products
@pytest.mark.parametrize(("weights", "biases"), [(1, 1), (3, 3), (1, 3)])
def test_a_linear_layer_equals_torchs(weights, biases, always_by_kernel):
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((3, 7, 43, 32), (weights, 48, 32), (biases, 48))]
    assert_as_torch(rules.linear, F.linear, tensors, 3)


@needs_group_norm
@pytest.mark.parametrize("seed", range(30))
def test_group_normalization_equals_torchs_on_any_shape(seed):
    rng = random.Random(seed)
    copies, groups, sides = rng.randint(1, 3), rng.randint(1, 5), [rng.randint(2, 14) for _ in range(2 + seed % 2)]
    channels = groups * rng.choice([1, 2, 7, 40])
    images = in_any_layout(rng, (rng.choice([1, copies]), rng.randint(1, 3), channels, *sides))
    affine = [torch.randn(rng.choice([1, copies]), channels) for _ in range(seed % 3)]
    tensors = [tensor.requires_grad_() for tensor in (images, *affine)]
    rule, function = (lambda x, *own, call=call: call(x, groups, *own) for call in (rules.group_norm, F.group_norm))
    assert_as_torch(rule, function, tensors, max(map(len, tensors)), "_GroupNorm")


@needs_group_norm
def test_a_large_mean_does_not_spoil_the_variance():
    scans = torch.randn(2, 1, 8, 64, 64) + 300
    expected = F.instance_norm(scans[:, 0].double())
    assert (rules.group_norm(scans, 8)[:, 0] - expected).abs().max() < 1e-3


def conv_pool_case(seed):
    """Pixels, a weight, a bias and the padding. Clients may share the weight, as records do under DP-SGD."""
    rng = random.Random(seed)
    clients, batch, outputs = (rng.randint(1, most) for most in (3, 3, 20))
    channels, padding = rng.choice([1, 3, rng.randint(2, 18)]), rng.choice([0, 2])
    dtype, sides = rng.choice([torch.float32, torch.float64]), [rng.randint(8 - 2 * padding, 22) for _ in range(2)]
    pixels = torch.randint(0, 256, (clients, batch, channels, *sides), dtype=torch.uint8)
    weight = torch.randn(rng.choice([1, clients]), outputs, channels, 5, 5, dtype=dtype).expand(clients, -1, -1, -1, -1)
    return pixels, weight.requires_grad_(), torch.randn(clients, outputs, dtype=dtype, requires_grad=True), padding


@needs_conv_pool
@pytest.mark.parametrize("seed", range(40))
def test_a_pooled_convolution_equals_torchs_on_any_shape(seed):
    pixels, weight, bias, padding = conv_pool_case(seed)
    images = in_any_layout(random.Random(seed), pixels.shape).to(weight.dtype).requires_grad_()
    expected = torch.stack(
        [F.max_pool2d(F.conv2d(*each, padding=padding), 2).relu() for each in zip(images, weight, bias, strict=True)]
    )
    found, slopes = conv_pool.conv_pool(images, weight, bias, padding), torch.randn_like(expected)
    results = [(each, *torch.autograd.grad(each, (images, weight, bias), slopes)) for each in (found, expected)]
    for ours, torchs in zip(*results, strict=True):
        assert (ours - torchs).abs().max() < (3e-4 if weight.dtype == torch.float32 else 1e-12)


@needs_conv_pool
@pytest.mark.parametrize("seed", range(20))
def test_pixels_give_the_bits_of_their_scaled_images(seed):
    pixels, weight, bias, padding = conv_pool_case(seed)
    assert torch.equal(conv_pool.scaled_pixels(pixels), scaled(pixels))
    outputs = [conv_pool.conv_pool(images, weight, bias, padding) for images in (pixels, scaled(pixels))]
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(each.square().sum(), weight)[0] for each in outputs))


@needs_conv_pool
@pytest.mark.parametrize("seed", range(20))
def test_a_record_that_is_not_finite_spoils_no_other(seed):
    pixels, weight, bias, padding = conv_pool_case(seed)
    others = torch.arange(len(pixels)) != len(pixels) // 2

    def results(poison):
        images = scaled(pixels).to(weight.dtype)
        images[~others] *= poison
        found = conv_pool.conv_pool(images.requires_grad_(), weight, bias, padding)
        return found, *torch.autograd.grad(found.square().sum(), (images, weight, bias))

    for clean, beside_poison in zip(results(1.0), results(torch.nan), strict=True):
        assert torch.equal(clean[others], beside_poison[others])


@needs_products
def test_images_with_other_channels_than_the_weights_are_refused(always_by_kernel):
    with pytest.raises(RuntimeError, match="do not fit together"):
        rules.conv2d(torch.ones(1, 2, 32, 5, 5), torch.ones(1, 16, 16, 3, 3))


@needs_products
def test_a_kernel_that_is_larger_than_its_images_is_refused(always_by_kernel):
    with pytest.raises(RuntimeError, match="larger than its input"):
        rules.conv2d(torch.ones(1, 2, 16, 2, 5), torch.ones(1, 16, 16, 3, 3))


@pytest.mark.parametrize("name", ["conv_pool", "products", "group_norm", "noise"])
def test_only_a_kernel_of_this_version_is_used(name, monkeypatch, caplog):
    if importlib.util.find_spec(f"{loading.__package__}._{name}_kernel") is None:
        pytest.skip("the kernel was not compiled")
    assert compiled.__wrapped__(name) is not None
    monkeypatch.setattr(loading, "VERSION", loading.VERSION + 1)
    assert compiled.__wrapped__(name) is None
    assert "Install again" in caplog.text
