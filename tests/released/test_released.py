"""What commit fb21ae2 stored must load for good. Do not regenerate these files.

They hold one `nn.ModuleDict` with a converted linear for each scheme and recipe field.
`expected.safetensors` has an input, and what that commit computed from it with each layer.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fp8_fx
from tests.helpers import assert_matches, compiled

HERE = Path(__file__).parent
EXPECTED = load_file(HERE / "expected.safetensors")
X = EXPECTED.pop("x")


def blank():
    return nn.ModuleDict(
        {name: nn.Linear(144, y.shape[1], "static" not in name) for name, y in EXPECTED.items()}
    )


def from_state_dict():
    recipe = torch.load(HERE / "module.pt", weights_only=False)._fp8_fx_recipe[0]
    model = fp8_fx.quantize_(blank(), recipe)
    model.load_state_dict(torch.load(HERE / "state_dict.pt"))
    return model


LOADERS = {
    "module": lambda: torch.load(HERE / "module.pt", weights_only=False),
    "state_dict": from_state_dict,
    "checkpoint": lambda: fp8_fx.load(blank(), HERE / "checkpoint.safetensors"),
}


@pytest.mark.parametrize("kind", LOADERS)
@torch.no_grad()
def test_every_scheme_gives_the_outputs_that_it_gave(kind):
    model = LOADERS[kind]()
    outputs = compiled(lambda x: {name: layer(x) for name, layer in model.items()})(X)
    for name, expected in EXPECTED.items():
        assert_matches(model[name](X), expected)
        assert_matches(outputs[name], expected)
