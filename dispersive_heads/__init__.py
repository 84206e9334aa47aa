"""Find the attention heads with which a language model estimates a density in context.

Names load on first use, so importing the package loads neither torch nor TransformerLens.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
