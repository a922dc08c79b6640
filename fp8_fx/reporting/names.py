"""Turn Dynamo's paths, which start at the traced frame, into the model's own names."""

import itertools

from torch import fx

from fp8_fx.compat.graphs import is_static, path_of, split_path
from fp8_fx.model.records import Graph


def inside(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


class Names:
    """A weight has both a path and a name. What differs at their starts translates the rest."""

    def __init__(self, graph: Graph) -> None:
        inputs = graph.before.graph.find_nodes(op="placeholder")
        self.paths = {node.name: path_of(node) for node in inputs}
        self.layers = {inputs[at].name: name for at, name in graph.layer_names[0].items()}
        self.starts: dict[tuple[str, ...], list[str]] = {}
        for node, layer in self.layers.items():
            path, name = list(self.paths[node]), layer.split(".") if layer else []
            if path[-1:] != name[-1:]:
                path = path[:-1]  # The layer is named after its module, not its attribute.
            while path[1:] and path[-1:] == name[-1:]:
                path, name = path[:-1], name[:-1]
            self.starts.setdefault(tuple(path), name)

    def _translate(self, path: tuple[str, ...]) -> str | None:
        for count in range(len(path), 0, -1):
            if path[:count] in self.starts:
                return ".".join([*self.starts[path[:count]], *path[count:]])
        return None

    def module(self, node: fx.Node) -> str:
        """The innermost of the model's modules that was running, or else the frame's own."""
        stack = node.meta.get("nn_module_stack", {}).values()
        running = (split_path(source) for source, _ in reversed(stack))
        for path in itertools.chain(running, self.starts):
            if (name := self._translate(path)) is not None:
                return name
        return ""

    def _origin(self, node: fx.Node) -> str:
        """The original input after which a pass named an added one, such as its codes."""
        name = node.name
        while name and name not in self.paths:
            name = name.rpartition("_")[0]
        return name

    def layer(self, node: fx.Node) -> str | None:
        shared = node.name.endswith("_input_scale")  # Unrelated layers may have an equal one.
        return None if shared or node.op != "placeholder" else self.layers.get(self._origin(node))

    def value(self, node: fx.Node) -> str:
        """A parameter by its full name, and any other node by its own."""
        if node.op != "placeholder" or not is_static(node):
            return node.name
        origin = self._origin(node)
        name = self._translate(self.paths.get(origin, ()))
        return name + node.name[len(origin) :].replace("_", ".", 1) if name else node.name
