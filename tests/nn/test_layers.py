import numpy as np
import pytest
import torch
from support.reference import assert_same, floats, integers

from tgd import Tensor, nn

pytestmark = pytest.mark.usefixtures("cluster")

IMAGES = floats(3, 4, 5, 6)
LAYERS = [
    ("Linear", (6, 3), {}, IMAGES),
    ("Conv1d", (5, 2, 4), {"padding": "same", "bias": False}, IMAGES[0]),
    ("Conv2d", (4, 6, (3, 2)), {"stride": 2, "groups": 2}, IMAGES),
    ("ConvTranspose2d", (4, 2, 2), {"stride": 2}, IMAGES),
    ("Embedding", (9, 4), {}, integers(2, 5, low=0, high=9)),
    ("BatchNorm2d", (4,), {}, IMAGES),
    ("LayerNorm", ((5, 6),), {}, IMAGES),
    ("RMSNorm", (6,), {"eps": 1e-6}, IMAGES),
    ("GroupNorm", (2, 4), {}, IMAGES),
]


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(("name", "args", "options", "data"), LAYERS, ids=[layer[0] for layer in LAYERS])
def test_a_layer_is_pytorchs(name, args, options, data):
    ours, theirs = (getattr(library, name)(*args, **options) for library in (nn, torch.nn))
    for parameter in theirs.parameters():
        parameter.data = torch.tensor(floats(*parameter.shape))
    assert nn.state.get_state_dict(ours).keys() == theirs.state_dict().keys()
    nn.state.load_state_dict(ours, theirs.state_dict())
    ours.weight.requires_grad = True
    with Tensor.train():
        got, expected = ours(Tensor(data)), theirs(torch.tensor(data))
    for result in (got, expected):
        result.sin().sum().backward()
    assert_same(got.realize(ours.weight.grad), expected)
    assert_same(ours.weight.grad, theirs.weight.grad, atol=1e-4)
    assert_same(ours(Tensor(data)), theirs.eval()(torch.tensor(data)))
    for key, tensor in nn.state.get_state_dict(ours).items():
        assert_same(tensor, theirs.state_dict()[key])


class Model:
    def __init__(self):
        self.layers = [nn.Linear(2, 2), Tensor.relu, {"last": nn.Linear(2, 1, bias=False)}]
        self.tied = self.layers[0].weight
        self.itself = self


def test_a_state_dict_names_every_tensor_and_loads_whole_or_not_at_all():
    source, target = Model(), Model()
    state = nn.state.get_state_dict(source)
    assert list(state) == ["layers.0.weight", "layers.0.bias", "layers.2.last.weight", "tied"]
    assert len(nn.state.get_parameters(source)) == 3
    before = target.tied.numpy()
    with pytest.raises(KeyError, match=r"layers\.0\.bias"):
        nn.state.load_state_dict(target, {"tied": source.tied})
    with pytest.raises(ValueError, match=r"layers\.2\.last\.weight"):
        nn.state.load_state_dict(target, state | {"layers.2.last.weight": np.zeros(5)})
    assert_same(target.tied, before, atol=0)
    nn.state.load_state_dict(target, state)
    assert_same(target.layers[0].weight, source.tied, atol=0)
