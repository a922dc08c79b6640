"""Where each counter lies, in int32s. Tickets are at 0, and each kind has its own cache line."""

DONE = 32  # finished groups of rows
TILE_COUNTERS = 64  # finished parts of each tile, with split K
LAZY = 256  # tickets, finished programs, and then the finished groups of each band
BANDS = 128
SIZE = 512
