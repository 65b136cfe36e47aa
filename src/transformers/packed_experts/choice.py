"""The way in from upstream's `AutoHfQuantizer`."""

from ..quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from ..quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from ..quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from ..utils import is_bitsandbytes_available
from .mxfp4_quantizer import Mxfp4ExpertsQuantizer


def with_packed_experts(quantizer_class: type) -> type:
    """The subclass that also packs experts, for the quantizers that have one."""
    if quantizer_class is Mxfp4HfQuantizer:
        return Mxfp4ExpertsQuantizer
    # Without the library, upstream's class says what to install.
    if quantizer_class in (Bnb4BitHfQuantizer, Bnb8BitHfQuantizer) and is_bitsandbytes_available():
        from .bnb_quantizers import Bnb4BitExpertsQuantizer, Bnb8BitExpertsQuantizer

        return Bnb4BitExpertsQuantizer if quantizer_class is Bnb4BitHfQuantizer else Bnb8BitExpertsQuantizer
    return quantizer_class
