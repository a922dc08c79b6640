"""Which setting each layer gets: the user's where they ask for one, and else the checkpoint's."""

from torch import Tensor

from fp8_fx.compat.sharding import local
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import ATTACHED, Catalog, Place, attach
from fp8_fx.model.recipe import Recipe
from fp8_fx.weights.tensor import FP8Weight

# On a loaded model: (the recipe that describes it, the user's recipe, `weight_only`).
# The next load must not mistake the first for the user's wish.
_REQUEST = "_fp8_fx_request"


class Policy:
    def __init__(self, catalog: Catalog, quantized: bool, weight_only: bool = False) -> None:
        self.catalog, self.quantized, self.weight_only = catalog, quantized, weight_only
        attributes = vars(catalog.modules[""])
        self.entries, self.prefix = attributes.get(ATTACHED, ({}, ""))
        described, *request = attributes.get(_REQUEST, (None,))
        if described is self.entries:
            self.entries, self.weight_only = request
            if quantized:
                self.catalog = Catalog({"": catalog.modules[""]}, Recipe(self.entries))

    def setting(self, place: Place, tensor: Tensor, stored: Setting | None) -> Setting | None:
        key, setting, *_ = self.catalog.decide(tensor, self.catalog.users(tensor))
        if key is None or (key == "*" and "*" not in self.entries):
            if self.quantized:
                setting = stored
            elif isinstance(held := local(tensor), FP8Weight):
                setting = held.setting
        if setting and self.weight_only:
            return setting.weight_only()
        return setting

    def describe(self) -> None:
        """Attach a recipe of what the model now holds, so that compiling changes no layer."""
        if not (self.quantized or self.weight_only):
            return
        model, entries = self.catalog.modules[""], dict[str, object]({"*": None})
        for place, weight in Catalog({"": model}).linears():
            setting = getattr(local(weight), "setting", None)
            entries[place.layer] = setting and setting.as_dict()
        attach(model, entries)
        # The names in an enclosing model's recipe mean nothing in this one's terms.
        request = {} if self.prefix else self.entries
        setattr(model, _REQUEST, (vars(model)[ATTACHED][0], request, self.weight_only))
