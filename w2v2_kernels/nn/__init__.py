"""One-for-one replacements for Wav2Vec2's modules, with the reference shapes and state-dict keys.

Each file has the layer as a function of a module and the packed layout, and a module around it. The functions only read
attributes, so they serve our modules and those of transformers alike.
"""

from .attention import Attention, key_layout
from .config import Config
from .feature_encoder import FeatureEncoder
from .positional_conv import PositionalConv

__all__ = ["Attention", "Config", "FeatureEncoder", "PositionalConv", "key_layout"]
