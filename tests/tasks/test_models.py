import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from ddp_byz.errors import InputError
from ddp_byz.tasks import make_model

MNIST, CIFAR = (1, 28, 28), (3, 32, 32)


class Own(nn.Linear):
    def __init__(self, shape, classes, bias: bool = True):
        super().__init__(shape[0], classes, bias)


@pytest.mark.parametrize(
    ("spec", "shape", "weights"),
    [
        ("logistic", MNIST, 7_850),
        ("mlp", MNIST, 25_450),
        ("mlp:hidden=4", (7,), 82),
        ("cnn", MNIST, 1_199_882),
        ("cnn:hidden=2", (3, 7, 9), 896 + 18_496 + 258 + 30),
        ("ResNet18", CIFAR, 11_173_962),
        ("resnet18", MNIST, 11_172_810),
        ("resnet18", (1, 65, 65), 11_175_370),
        ("squeezenet1_1", MNIST, 727_626),
        (f"{__name__}.Own:bias=false", (7,), 70),
        ("torch.nn.Linear:in_features=7,out_features=10", (7,), 80),
    ],
)
def test_size_and_output(spec, shape, weights):
    model = make_model(spec, shape, 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == weights
    assert model(torch.zeros(2, *shape)).shape == (2, 10)


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_side_outputs_are_left_out(name):
    with torch.device("meta"):
        assert make_model(name, CIFAR, 7)(torch.zeros(2, *CIFAR)).shape == (2, 7)


@pytest.mark.parametrize("second_relu", [True, False])
def test_cnn_equals_the_papers_order_of_layers(second_relu):
    torch.manual_seed(0)
    model = make_model(f"cnn:second_relu={second_relu},dense_dropout=0.5", MNIST, 10).eval()
    assert [layer.p for layer in model if isinstance(layer, nn.Dropout)] == [0.25, 0.5]
    conv1, conv2, dense1, dense2 = (layer for layer in model if hasattr(layer, "weight"))
    images = torch.randn(3, *MNIST)
    maps = conv2(conv1(images).relu())
    maps = functional.max_pool2d(maps.relu() if second_relu else maps, 2)
    assert torch.equal(model(images), dense2(dense1(maps.flatten(1)).relu()))


@pytest.mark.parametrize("spec", ["logistic", "mlp", "cnn:dropout=0"])
def test_batched_gradients_equal_a_loop(spec):
    torch.manual_seed(0)
    model = make_model(spec, (2, 8, 8), 3)
    weights = dict(model.named_parameters())
    inputs, labels = torch.randn(2, 5, 2, 8, 8), torch.randint(3, (2, 5))

    @grad
    def gradient(weights, x, y):
        return functional.cross_entropy(functional_call(model, weights, x), y)

    batched = vmap(gradient, (None, 0, 0))(weights, inputs, labels)
    second = {name: rows[1] for name, rows in batched.items()}
    torch.testing.assert_close(second, gradient(weights, inputs[1], labels[1]))


@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        ("cnn", (784,), r"needs images.*\(784,\)"),
        ("cnn", (1, 5, 28), "at least 6 x 6"),
        ("resnet18", (784,), "needs images"),
        ("resnet18", (32, 32, 3), "channels first"),
        ("squeezenet1_1", (2, 8, 8), "1 or 3 channels"),
        ("resnet5O", MNIST, "Did you mean 'resnet50'"),
        ("collections.Counter", MNIST, "must be an nn.Module, not a Counter"),
    ],
)
def test_refusals(spec, shape, message):
    with pytest.raises(InputError, match=message):
        make_model(spec, shape, 10)
