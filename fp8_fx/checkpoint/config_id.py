"""Tell whether a folder's config and weights come from the same save.

Both carry a digest of the config as it was saved. It is compared and never computed again, so the
config can be edited.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp8_fx.checkpoint import files
from fp8_fx.checkpoint.json_fields import typed
from fp8_fx.checkpoint.quant_config import OURS

CONFIG_ID = "config_id"
# The status while a save moves its files in. compressed-tensors rejects it, and shows it.
INTERRUPTED = "a save by fp8_fx was interrupted"


def digest_of(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def own_section(document: Mapping[str, Any]) -> dict[str, Any]:
    """Our additions to the quantization config of a `config.json` or a header."""
    return typed(typed(document, "quantization_config", dict), OURS, dict)


def is_interrupted(config: Mapping[str, Any]) -> bool:
    return typed(config, "quantization_config", dict).get("quantization_status") == INTERRUPTED


def check(folder: Path, metadata: Mapping[str, str]) -> None:
    """`metadata` is that of the folder's weights. Older and other producers' files have no id."""
    config = files.read_json(folder / files.CONFIG)
    header = files.parse_json(metadata.get(OURS, "{}"), f"The header's {OURS!r}")
    of_config, of_weights = (own_section(document).get(CONFIG_ID) for document in (config, header))
    if of_config and of_config == of_weights:
        return
    if is_interrupted(config):
        raise ValueError(f"A save to {folder} was interrupted. Save the model again.")
    if of_config and of_weights:
        raise ValueError(
            f"The weights and {files.CONFIG} in {folder} come from different saves. "
            "Copy all of one save's files, or save the model again."
        )
