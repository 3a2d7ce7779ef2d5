"""A quantum vision transformer for jets, simulated in the unary subspace."""

from qiattn.errors import needing

with needing("qvit", __name__):
    from qiattn.qvit.attention import OrthogonalAttention
    from qiattn.qvit.circuits import RBS, Pyramid, UnaryLoader
    from qiattn.qvit.model import Architecture, JetClassifier

__all__ = ["RBS", "Architecture", "JetClassifier", "OrthogonalAttention", "Pyramid", "UnaryLoader"]
