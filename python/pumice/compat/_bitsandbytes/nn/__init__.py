from pumice.compat._bitsandbytes.nn.modules import Embedding, StableEmbedding

__all__ = ["Embedding", "StableEmbedding"]
