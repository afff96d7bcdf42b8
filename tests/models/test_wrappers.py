"""Other libraries' adapters, hooks and sharding, put on before the patch or after it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import normkern as nk

from . import zoo
from .compare import Launches, assert_same_gradients, normal, randomised, relative_error
from .specimens import WIDTH, PreNorm, block

both_orders = pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])


def wrapped_twins(model, wrap, patch_first):
    stock, patched = randomised(model), copy.deepcopy(model)
    if patch_first:
        nk.patch(patched)
    twins = []
    for twin in (stock, patched):
        torch.manual_seed(0)
        twins.append(wrap(twin) or twin)
    if not patch_first:
        nk.patch(twins[1])
    assert list(twins[0].state_dict()) == list(twins[1].state_dict())
    return twins


def check(stock, patched, run, launches):
    with Launches() as seen:
        actual = run(patched)
    assert relative_error(actual, run(stock)) < 1e-5
    assert seen.total == launches


@both_orders
def test_peft(patch_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["gate_proj", "up_proj"],
        modules_to_save=["input_layernorm"],
        init_lora_weights=False,
    )
    stock, patched = wrapped_twins(
        zoo.llama(), lambda model: peft.get_peft_model(model, copy.deepcopy(config)), patch_first
    )
    for model in (stock, patched):
        zoo.run_text(model).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=100.0).step()
    check(stock, patched, zoo.run_text, launches=11)
    with stock.disable_adapter(), patched.disable_adapter():
        check(stock, patched, zoo.run_text, launches=11)


@both_orders
@torch.no_grad()
def test_accelerate_offloading(patch_first, device):
    accelerate = pytest.importorskip("accelerate")
    stock, patched = wrapped_twins(
        block(), lambda model: accelerate.cpu_offload(model, device), patch_first
    )
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    check(stock, patched, lambda model: model(x), launches=4)
    assert patched[0].g.is_meta
    nk.unpatch(patched)
    check(stock, patched, lambda model: model(x), launches=0)


def test_unpatch_reaches_under_a_diffusers_hook():
    hooks = pytest.importorskip("diffusers.hooks")

    class Negate(hooks.ModelHook):
        def post_forward(self, module, output):
            return -output

    def wrap(model):
        for module in model:
            hooks.HookRegistry.check_if_exists_or_initialize(module).register_hook(Negate(), "sign")

    stock, patched = wrapped_twins(block(), wrap, patch_first=True)
    x = normal(9, WIDTH, dtype=torch.float32)
    for action, launches in ((nk.patch, 4), (nk.unpatch, 0), (nk.patch, 4)):
        action(patched)
        check(stock, patched, lambda model: model(x), launches)


@both_orders
def test_a_parametrized_weight(patch_first):
    def wrap(model):
        nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Softplus())

    stock, patched = wrapped_twins(block(), wrap, patch_first)
    x = normal(9, WIDTH, dtype=torch.float32)
    check(stock, patched, lambda model: model(x), launches=3)


class Partitioned:
    """Leaves each parameter empty outside its own module's call, as DeepSpeed's ZeRO-3 does."""

    def __init__(self, model, with_shapes):
        self.whole = {parameter: parameter.data for parameter in model.parameters()}
        for parameter in self.whole if with_shapes else ():
            parameter.ds_shape = parameter.shape
        for module in model.modules():
            self.release(module)

    def add_hooks(self, model):
        for module in model.modules():
            module.register_forward_pre_hook(self.gather)
            module.register_forward_hook(self.release)

    def gather(self, module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data = self.whole[parameter]

    def release(self, module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.new_empty(0)


@pytest.mark.parametrize("with_shapes", [True, False])
def test_patching_while_the_weights_are_partitioned(with_shapes, device):
    stock = randomised(nn.Sequential(PreNorm(), block())).to(device)
    patched = copy.deepcopy(stock)
    partitioned = Partitioned(patched, with_shapes)
    assert nk.patch(patched) == nk.patch(copy.deepcopy(stock))
    partitioned.add_hooks(patched)
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    with torch.no_grad():
        # The norms. An activation that has hooks runs as written.
        check(stock, patched, lambda model: model(x), launches=5)

    # DeepSpeed gathers each parameter again for its backward pass.
    def gather_all(*_):
        for module in patched.modules():
            partitioned.gather(module)

    patched.register_forward_hook(gather_all)
    assert_same_gradients(patched, stock, x)


@pytest.fixture
def mesh(monkeypatch):
    """One rank, which is enough for parameters and activations to be DTensors."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cpu")
    dist.destroy_process_group()


@both_orders
def test_tensor_parallelism(patch_first, mesh):
    from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "1.a": parallel.ColwiseParallel(use_local_output=False),
        "1.b": parallel.ColwiseParallel(use_local_output=False),
        "1.out": parallel.RowwiseParallel(),
        "2": parallel.SequenceParallel(),
    }
    stock, patched = wrapped_twins(
        block()[:3], lambda model: parallel.parallelize_module(model, mesh, plan), patch_first
    )
    x = normal(2, 8, WIDTH, dtype=torch.float32)
    actual, expected = patched(x), stock(x)
    assert isinstance(actual, DTensor) and actual.placements == expected.placements
    assert torch.equal(actual.to_local(), expected.to_local())


@both_orders
def test_fsdp2(patch_first, mesh):
    from torch.distributed.fsdp import fully_shard

    def wrap(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)

    stock, patched = wrapped_twins(block(), wrap, patch_first)
    x = normal(9, WIDTH, dtype=torch.float32)
    with torch.no_grad():
        check(stock, patched, lambda model: model(x), launches=4)
    for model in (stock, patched):
        model(x).sin().sum().backward()
    for ours, theirs in zip(patched.parameters(), stock.parameters()):
        assert ours.grad.placements == theirs.grad.placements
        assert relative_error(ours.grad.to_local(), theirs.grad.to_local()) < 1e-5
