"""A model on the meta device starts as it would with real weights, or is refused."""

import pytest
import torch
from torch import nn

from piper.errors import InputError
from piper.training.storage import initial
from piper.training.storage.constructors import warn_of_defaults
from piper.training.storage.initial import initial_tensors


@pytest.mark.parametrize(
    "kind", ["gpt2", "gpt_bigcode", "llama", "mixtral", "mamba", "gemma2", "xlnet"]
)
def test_weights_have_the_librarys_distribution(kind):
    pytest.importorskip("transformers")
    from experiments.fresh_weights import differing, small_model

    assert [*differing(small_model(kind))] == []


class Scaled(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 64)), nn.Linear(64, 64))
        self.reset_parameters()

    def reset_parameters(self):
        for layer in (self[1][0], self[2]):
            nn.init.normal_(layer.weight, std=3.0)
            nn.init.zeros_(layer.bias)


@pytest.mark.parametrize("part_bytes", [0, 2**28])
def test_a_parent_initialises_its_children(monkeypatch, part_bytes):
    monkeypatch.setattr(initial, "_PART_BYTES", part_bytes)
    with torch.device("meta"):
        model = Scaled()
    made = dict(initial_tensors(model, 0))
    assert made["0.weight"].abs().max() <= 1 / 8 and not made["2.bias"].any()
    assert made["1.0.weight"].std() == pytest.approx(3, rel=0.05)
    assert not made["1.0.weight"].equal(made["2.weight"])
    assert dict(initial_tensors(model, 0, {"2.weight"}))["2.weight"].equal(made["2.weight"])
    assert all(weight.is_meta for weight in model.parameters())


def test_what_only_a_constructor_does_is_refused():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4))
        nn.init.zeros_(model[0].weight)
    with pytest.raises(InputError, match=r"0\.weight .* what a constructor did to it is lost"):
        dict(initial_tensors(model, 0))


class Truncated(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))
        nn.init.trunc_normal_(self[0].weight, std=0.02)


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(64, 64), nn.Linear(64, 64, bias=False))
        self[0].weight = self[1].weight


class TiedWithRule(Tied):
    def reset_parameters(self):
        nn.init.normal_(self[1].weight, std=3.0)


def test_what_leaves_no_trace_in_a_tensor_is_refused_or_warned_of():
    with torch.device("meta"):
        truncated, tied, with_rule = Truncated(), Tied(), TiedWithRule()
    with pytest.raises(InputError, match="what a constructor did to it is lost"):
        dict(initial_tensors(truncated, 0))
    with pytest.warns(UserWarning, match="Tied is on the meta device and has no reset_parameters"):
        warn_of_defaults(tied, {"0.weight"})
    assert dict(initial_tensors(with_rule, 0))["0.weight"].std() == pytest.approx(3, rel=0.05)


def test_a_rule_that_goes_round_the_models_children_is_refused():
    with torch.device("meta"):
        model = nn.Sequential(layer := nn.Linear(4, 4))
    model.reset_parameters = lambda: nn.init.zeros_(layer.weight)
    with pytest.raises(InputError, match="through a list or a closure"):
        dict(initial_tensors(model, 0))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "mixtral"])
def test_a_change_to_a_hugging_face_model_on_the_meta_device_is_warned_of(kind, recwarn):
    pytest.importorskip("transformers")
    from experiments.fresh_weights import small_model

    weights = dict((model := small_model(kind)).named_parameters())
    warn_of_defaults(model, weights)
    assert not [each for each in recwarn if "meta device" in str(each.message)]
    name = next(name for name in weights if name.endswith(("c_proj.weight", "o_proj.weight")))
    nn.init.zeros_(weights[name])
    with pytest.warns(UserWarning, match=f"{name} was changed on the meta device"):
        warn_of_defaults(model, weights)
