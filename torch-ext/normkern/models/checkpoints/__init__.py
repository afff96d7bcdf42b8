"""Loads and saves quantised models. transformers and diffusers do all that is not about codes.

loading            `from_pretrained`: the order of its steps
with_transformers  has that library build a model and load all but its large matrices
with_diffusers     likewise
withholding        keeps those matrices from a library, and checks what it has loaded
sources            which of a checkpoint's tensors make each of them
filling            reads them a few at a time, and makes the quantised layers
files              reads safetensors files
schemes            what a `quantization_config` says
stored             a quantised matrix in each tool's layout
saving             `save_pretrained` in compressed-tensors' layout
saved_tensors      its tensors
saved_config       its `quantization_config`
saved_names        its names
misreadings        what transformers would load wrongly, and so must refuse
marks              the mark in a config that makes the libraries refuse any other folder
late_saving        takes part in the libraries' own `save_pretrained`, if a model lacks ours
"""

from . import late_saving  # noqa: F401  It registers itself with the quantised layers.
