"""Every norm class in the installed transformers and diffusers. `pytest -s` prints the tally."""

import copy
import importlib
from types import MethodType

import pytest
import torch
from torch.utils._pytree import tree_map

import normkern as nk

from . import census
from .compare import Launches, assert_same, normal, transposed, twins
from .tiny import language

# Of the input, then of the parameters.
DTYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
]
DISTINCT = [
    "llama.LlamaRMSNorm",
    "t5.T5LayerNorm",
    "gemma3.Gemma3RMSNorm",
    "gemma4.Gemma4RMSNorm",
    "olmo2.Olmo2RMSNorm",
    "olmo.OlmoLayerNorm",
    "cohere.CohereLayerNorm",
    "deberta.DebertaLayerNorm",
    "nemotron.NemotronLayerNorm1P",
    "granitemoehybrid.GraniteMoeHybridRMSNormGated",
    "qwen3_next.Qwen3NextRMSNormGated",
    "kimi_linear.KimiLinearRMSNormGated",
    "diffusers.RMSNorm",
    "diffusers.FP32LayerNorm",
    "diffusers.AdaLayerNormZero",
    "diffusers.AdaLayerNormContinuous",
]


def check_instance(module, device):
    """Compares every call that works. Returns whether the plainest one reached a kernel."""
    stock, patched, report = twins(module)
    if not report.patched:
        return False
    calls = list(census.calls(stock))
    reached = False
    parameters = {name: tensor.clone() for name, tensor in stock.state_dict().items()}
    for input_dtype, parameter_dtype in DTYPES:
        for twin in (stock, patched):
            twin.to(device, parameter_dtype).load_state_dict(parameters)
        for call in calls:
            args, kwargs = tree_map(lambda x: x.to(device, input_dtype), call)  # noqa: B023
            # The small rows show a wrong eps.
            for x in (args[0], transposed(args[0] * 2**-9)):
                try:
                    expected = stock(x, *args[1:], **kwargs)
                except RuntimeError:
                    continue  # It does not take this mix of dtypes, or this layout.
                with Launches() as seen:
                    assert_same(patched(x, *args[1:], **kwargs), expected)
                is_plainest = input_dtype == parameter_dtype == torch.bfloat16
                reached |= is_plainest and any("norm" in name for name in seen.counts)
    return reached


def check_hub_layer(module):
    """A layer has to suit every class that transformers tags with its name."""
    layer = getattr(nk.layers, getattr(module, "kernel_layer_name", ""), None)
    if layer is not None:
        ours = copy.deepcopy(module.bfloat16())
        ours.forward = MethodType(layer.forward, ours)
        inputs = [normal(36, census.WIDTH, seed=i) for i in range(1 + ("Gated" in layer.__name__))]
        assert_same(ours(*inputs), module(*inputs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DISTINCT)
@torch.no_grad()
def test_each_way_of_writing_a_norm(name, device):
    """What a GPU needs of the census, without the minute that its imports take."""
    model, _, cls = name.partition(".")
    if model == "diffusers":
        module = pytest.importorskip("diffusers.models.normalization")
    else:
        language.skip_if_it_cannot_import(cls)
        module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    reached = [check_instance(norm, device) for norm in census.instances(getattr(module, cls))]
    assert any(reached)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_no_norm_is_miscomputed_and_nearly_all_are_patched():
    pytest.importorskip("diffusers")
    classes = [*census.norm_classes("transformers"), *census.norm_classes("diffusers")]
    built, norms, missed, wrong = set(), set(), set(), []
    for cls in classes:
        for module in census.instances(cls):
            is_norm = cls not in built and census.is_last_dimension_norm(module)
            built.add(cls)
            try:
                reached = check_instance(module, "cpu")
                check_hub_layer(module)
            except AssertionError as error:
                wrong.append(f"{cls.__name__} {module.extra_repr()}: {error}")
                continue
            norms |= {cls} if is_norm else set()
            missed |= {cls} if is_norm and not reached else set()

    print(f"\nbuilt {len(built)} of {len(classes)}; {len(norms)} are norms over the last dimension")
    print(f"patched {len(norms - missed)}; not:", *sorted(cls.__name__ for cls in missed))
    assert not wrong
    assert len(norms) > 200
    assert len(missed) <= 0.05 * len(norms)
