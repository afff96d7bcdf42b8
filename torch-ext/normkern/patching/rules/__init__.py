"""The fusions, one to a file. Where two patterns of one size match, the earlier is tried first."""

from .activated_norm import ActivatedNorm, ActivatedView
from .add_norm import AddThenNorm
from .convolution_bias import BiasThenAdd, BiasThenNorm
from .gate import Gate
from .gated_products import GatedProducts
from .joined_streams import JoinThenRotation, NormsThenJoin, ProjectionsThenJoin
from .lone_norm import LoneNorm
from .modulated_norm import ModulatedNorm
from .modulation import Modulation
from .norm_rotation import NormThenRotation
from .rule import Rule
from .scaled_add import ScaledAdd

RULES: tuple[type[Rule], ...] = (
    Gate,
    GatedProducts,
    AddThenNorm,
    ModulatedNorm,
    ScaledAdd,
    Modulation,
    NormThenRotation,
    JoinThenRotation,
    NormsThenJoin,
    ProjectionsThenJoin,
    ActivatedNorm,
    ActivatedView,
    BiasThenNorm,
    BiasThenAdd,
    LoneNorm,
)
