"""Record a pure torch function, with the gradients it takes, as a tape of ATen operations.

The function runs once, on real tensors. ``recorder`` writes down each operation, and refuses
whatever would make the tape hold only for the example inputs. ``memory`` turns views and in-place
writes into plain values.
"""

from bayesnets.compiler.tracing.recorder import trace
from bayesnets.compiler.tracing.tape import Tape

__all__ = ["Tape", "trace"]
