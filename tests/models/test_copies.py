"""However a patched model is copied, the copy computes with its own weights."""

import copy
import pickle

import pytest
import torch
from torch import nn

import normkern as nk

from .compare import Launches, assert_same, normal, twins
from .specimens import WIDTH, PreNorm, Scaled


def cloudpickled(model):
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(model))


def rebuilt(module, copy_one):
    """A copy of each module that shares the tensors, but not the dictionaries that hold them."""
    duplicate = copy_one(module)
    duplicate._parameters = dict(module._parameters)
    duplicate._modules = {name: rebuilt(child, copy_one) for name, child in module._modules.items()}
    return duplicate


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "cloudpickle": cloudpickled,
    "shallow": lambda model: rebuilt(model, copy.copy),
    # What `nn.DataParallel` does for each GPU.
    "replica": lambda model: rebuilt(model, lambda m: m._replicate_for_data_parallel()),
}


def local_class():
    """cloudpickle saves its code, where it saves only the name of one that can be imported."""
    return type("Local", (PreNorm,), {})()


@pytest.mark.parametrize("how", COPIERS)
@torch.no_grad()
def test_a_copy_that_is_given_other_weights(how, device):
    stock, patched, _ = twins((local_class() if how == "cloudpickle" else PreNorm()).to(device))
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    before, duplicate = patched(x), COPIERS[how](patched)
    weights = {name: -2 * weight for name, weight in stock.state_dict().items()}
    for model in (stock, duplicate):
        model.load_state_dict(weights, assign=True)
    assert_same(duplicate(x), stock(x))
    with Launches() as seen:
        assert torch.equal(patched(x), before)
    assert seen.total == 3
    del patched
    assert_same(duplicate(x), stock(x))


@torch.no_grad()
def test_functional_call(device):
    stock, patched, _ = twins(PreNorm().to(device))
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    weights = {name: -2 * weight for name, weight in stock.state_dict().items()}
    with Launches() as seen:
        assert_same(*(torch.func.functional_call(m, weights, x) for m in (patched, stock)))
    assert seen.total == 3


def test_data_parallel(cuda):
    stock, patched, _ = twins(PreNorm().to(cuda))
    x = normal(8, WIDTH, device=cuda, dtype=torch.float32)
    assert_same(*(nn.DataParallel(model, [0, 0])(x) for model in (patched, stock)))


@torch.no_grad()
def test_a_copy_of_an_offloaded_norm(device):
    """accelerate keeps the patched forward under another name."""
    hooks = pytest.importorskip("accelerate.hooks")
    stock, patched, _ = twins(Scaled().to(device))
    duplicate = copy.deepcopy(hooks.add_hook_to_module(patched, hooks.ModelHook()))
    for model in (stock, duplicate):
        model.g.mul_(-2)
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    assert_same(duplicate(x), stock(x))


def filled(module):
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module))
    return duplicate


@pytest.mark.parametrize("keeps_the_original", [True, False])
@torch.no_grad()
def test_a_copy_that_is_made_by_filling_a_dict(keeps_the_original, device):
    stock, patched, _ = twins(PreNorm().to(device))
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    before, duplicate = patched(x), rebuilt(patched, filled)
    weights = {name: -2 * weight for name, weight in stock.state_dict().items()}
    for model in (stock, duplicate):
        model.load_state_dict(weights, assign=True)
    if keeps_the_original:
        assert torch.equal(patched(x), before)
    else:
        del patched
    with Launches() as seen:
        assert_same(duplicate(x), stock(x))
    assert seen.total == 3
    with pytest.raises((RuntimeError, ReferenceError), match=r"normkern\.patch"):
        duplicate.forward(x)
    nk.patch(duplicate)
    assert_same(duplicate.forward(x), stock(x))


def test_a_snapshot_of_the_attributes_is_no_copy():
    stock, patched, _ = twins(Scaled())
    snapshot, x = dict(vars(patched)), normal(9, WIDTH, dtype=torch.float32)
    assert_same(patched.forward(x), stock(x))
    assert snapshot == vars(patched)
