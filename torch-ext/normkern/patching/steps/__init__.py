"""The kinds of step from which a rule's pattern is made.

A kind is one subclass of `Site`, with a line in `KINDS`. The class says how the step is spelled,
what a call has to check, and what a rule's variable holds for it.
"""

from .activation import ActivationCall
from .arithmetic import Add, Mul, PlusOne
from .cast import Cast
from .convolution import ConvolutionCall
from .join import JoinCall
from .linear import LinearCall
from .norm_calls import ChannelNormCall, NormCall
from .quantized import ProductCall, QuantizedCall
from .rotation import RotationCall
from .site import Site
from .views import Split, Transpose

# The first that recognises a callee or an expression gets it.
KINDS: tuple[type[Site], ...] = (
    PlusOne,
    Add,
    Mul,
    LinearCall,
    QuantizedCall,
    ProductCall,
    NormCall,
    ChannelNormCall,
    ConvolutionCall,
    RotationCall,
    JoinCall,
    ActivationCall,
    Split,
    Transpose,
    Cast,
)
