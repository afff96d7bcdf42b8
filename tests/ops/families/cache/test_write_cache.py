import pytest
import torch

from normkern.ops.cache import write_cache
from ops.support.probes import capture, count_launches

BATCH, HEADS, CAPACITY = 3, 2, 5
LAYOUTS = {
    "dense": lambda make, b, h, n, width: make(b, h, n, width),
    "heads after tokens": lambda make, b, h, n, width: make(b, n, h, width).transpose(1, 2),
    "cut from a wider tensor": lambda make, b, h, n, width: make(b, 3 * h, n, width)[:, h : 2 * h],
    "misaligned": lambda make, b, h, n, width: make(b, h, n, width + 8)[..., 1 : width + 1],
    "strided columns": lambda make, b, h, n, width: make(b, h, n, 2 * width)[..., ::2],
}


def arguments(device, dtype=torch.bfloat16, widths=(64, 64), cache="dense", token="dense"):
    def make(*shape):
        return torch.randn(shape, device=device).to(dtype)

    caches = [LAYOUTS[cache](make, BATCH, HEADS, CAPACITY, width) for width in widths]
    tokens = [LAYOUTS[token](make, BATCH, HEADS, 1, width) for width in widths]
    names = ("keys", "values", "key", "value", "position", "first")
    return dict(zip(names, (*caches, *tokens, torch.tensor([9], device=device), 6)))


def whole(tensor):
    """All of its memory, so that a write beside it shows."""
    return tensor if tensor._base is None else tensor._base


def check(given, slot, call=None):
    before = [whole(given[name]).clone() for name in ("keys", "values")]
    write_cache(*given.values()) if call is None else call()
    for name, expected in zip(("key", "value"), before):
        cache = given[f"{name}s"]
        view = expected.as_strided(cache.shape, cache.stride(), cache.storage_offset())
        view[:, :, slot] = given[name][:, :, 0]
        assert torch.equal(whole(cache), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("widths", [(128, 128), (192, 64), (1, 13), (512, 0)])
def test_only_the_slot_changes(dtype, widths, device):
    check(arguments(device, dtype, widths), slot=3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("role", ["cache", "token"])
def test_layouts(role, layout, device):
    check(arguments(device, **{role: layout}), slot=3)


@pytest.mark.parametrize(("position", "slot"), [(6, 0), (10, 4), (11, 0), (5, 4), (2**40, 0)])
def test_no_position_writes_outside_the_cache(position, slot, device):
    given = arguments(device)
    given["position"].fill_(position)
    check(given, slot)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("key", lambda x: x.expand(-1, -1, 2, -1)),
        ("value", lambda x: x[:2]),
        ("value", lambda x: x.double()),
        ("keys", lambda x: x.float()),
        ("keys", lambda x: x[:, :, :0]),
        ("values", lambda x: x[0]),
        ("values", lambda x: x[:1].expand_as(x)),
        ("position", lambda x: x.int()),
        ("position", lambda x: x.repeat(2)),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(name, change, device):
    given = arguments(device)
    before = [given[each].clone() for each in ("keys", "values")]
    with pytest.raises(ValueError, match=f"^{name} "):
        write_cache(*(given | {name: change(given[name])}).values())
    assert all(map(torch.equal, before, (given["keys"], given["values"])))


def test_a_graph_reads_the_position_anew_in_one_launch(cuda):
    given = arguments(cuda)
    assert count_launches(lambda: write_cache(*given.values())) == 1
    graph, _ = capture(lambda: write_cache(*given.values()))
    given["position"].fill_(7)
    check(given, 1, graph.replay)


def test_offsets_beyond_32_bits(cuda):
    """The last head starts 4 GiB into the cache, of which only the slots are ever touched."""
    keys = torch.empty(2**31 + 256, dtype=torch.bfloat16, device=cuda)
    keys = keys.as_strided((1, 2, 4, 64), (0, 2**31, 64, 1)).zero_()
    values, key = torch.zeros_like(keys), torch.randn(1, 2, 1, 64, device=cuda).bfloat16()
    write_cache(keys, values, key, key, torch.tensor([3], device=cuda), 0)
    assert torch.equal(keys[:, :, 3:], key)
    assert not keys[:, :, :3].any()
