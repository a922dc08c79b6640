"""Let the ranks of a job use the same kernel, so that replicated layers give the same bits."""

import torch.distributed as dist


def agree(key: str, proposal: str) -> str:
    """The first proposal that any rank made for `key`.

    This goes through the job's store, and waits for no one. A collective would hang wherever
    ranks run different layers.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return proposal
    assert dist.group.WORLD is not None
    store = dist.group.WORLD.get_group_store()
    return store.compare_set(f"fp8_fx/{key}", "", proposal).decode()
