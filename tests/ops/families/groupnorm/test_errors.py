"""The mistakes that only the caller of a norm over channels can make."""

from ops.support.marks import each
from ops.support.refusals import GoodCall

from .cases import ImageCase

GROUPS, PIXELS = ImageCase((2, 8, 4, 4), 2), ImageCase((2, 8, 4, 4))


@each("case", {"groupnorm": GROUPS, "channel_rmsnorm": PIXELS})
def test_an_input_without_channels_and_a_weight_of_rank_2(case, device):
    good = GoodCall(case, case.shape, device)
    good.assert_refuses("input", input=good.arguments["input"].flatten())
    good.assert_refuses("weight", weight=good.arguments["weight"][None])


def test_a_bad_number_of_groups(device):
    counts = [0, -2, 3, 16, 2.0, None]
    GoodCall(GROUPS, GROUPS.shape, device).assert_refuses_options({"num_groups": counts})


def test_a_bad_place_for_eps_and_a_rounding_that_needs_the_other_place(device):
    options = {"eps_on": ["norm"], "rounding": ["narrow"]}
    GoodCall(PIXELS, PIXELS.shape, device).assert_refuses_options(options)
