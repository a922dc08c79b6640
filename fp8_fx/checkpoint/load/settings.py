"""Which setting each layer gets: the user's where they ask for one, and else the checkpoint's."""

from torch import Tensor

from fp8_fx.compat.sharding import local
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import ATTACHED, Catalog, Decision, attach
from fp8_fx.model.recipe import Recipe
from fp8_fx.weights.tensor import FP8Weight

# On a loaded model: (the recipe that describes it, the user's recipe, `weight_only`).
# The next load must not mistake the first for the user's wish.
REQUEST = "_fp8_fx_request"


class SettingChooser:
    def __init__(self, catalog: Catalog, is_quantized: bool, weight_only: bool = False) -> None:
        self.catalog, self.is_quantized, self.weight_only = catalog, is_quantized, weight_only
        attributes = vars(catalog.modules[""])
        self.recipe, self.prefix = attributes.get(ATTACHED, ({}, ""))
        attached_by_load, requested, was_weight_only = attributes.get(REQUEST, (None, {}, False))
        if attached_by_load is self.recipe:
            self.recipe, self.weight_only = requested, was_weight_only
            if is_quantized:
                self.catalog = Catalog({"": catalog.modules[""]}, Recipe(self.recipe))

    def choose(self, tensor: Tensor, stored: Setting | None) -> Setting | None:
        """`stored` is the setting in which the checkpoint holds this tensor."""
        decision = self.catalog.decide(tensor, self.catalog.users(tensor))
        setting = decision.setting
        if not self._is_requested(decision):
            if self.is_quantized:
                setting = stored
            elif isinstance(held := local(tensor), FP8Weight):
                setting = held.setting
        if setting and self.weight_only:
            return setting.weight_only()
        return setting

    def covers(self, tensor: Tensor) -> bool:
        """Whether the user's recipe says what becomes of a tensor, if only through "*"."""
        decision = self.catalog.decide(tensor, self.catalog.users(tensor))
        return "*" in self.recipe or self._is_requested(decision)

    def _is_requested(self, decision: Decision) -> bool:
        return decision.key is not None and (decision.key != "*" or "*" in self.recipe)

    def attach_result(self) -> None:
        """Attach a recipe of what the model now holds, so that compiling changes no layer."""
        if not (self.is_quantized or self.weight_only):
            return
        model = self.catalog.modules[""]
        entries: dict[str, object] = {"*": None}
        for place, weight in Catalog({"": model}).linears():
            setting = getattr(local(weight), "setting", None)
            entries[place.layer] = None if setting is None else setting.as_dict()
        attach(model, entries)
        # The names in an enclosing model's recipe mean nothing in this one's terms.
        request = {} if self.prefix else self.recipe
        setattr(model, REQUEST, (vars(model)[ATTACHED][0], request, self.weight_only))
