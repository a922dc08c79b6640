"""What has really run with each quantized weight, so that a report need not go by the plan."""

import weakref
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage


@dataclass(eq=False)
class Usage:
    # The description of each call that has been launched, with the name of its kernel.
    launches: dict[tuple[str, str], None] = field(default_factory=dict)
    dequantized: bool = False  # A product in a form that our op does not take has read it.
    # Changes to its static input scale. Layers with equal ones share a launch, so graphs care.
    rescalings: int = 0


_usages: weakref.WeakKeyDictionary[UntypedStorage, Usage] = weakref.WeakKeyDictionary()


def usage_of(codes: Tensor) -> Usage:
    """Shared by all views of the same codes."""
    storage = codes.untyped_storage()
    return _usages.get(storage) or _usages.setdefault(storage, Usage())


def share_usage(codes: Tensor, moved: Tensor) -> None:
    _usages[moved.untyped_storage()] = usage_of(codes)
