"""What `compare` returns."""

import dataclasses
from typing import Any

from fp8_fx.reporting import histogram


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """How far a model's outputs are from a reference's. A figure that does not apply is None.

    It prints as a table. A notebook also draws the distribution of the error.

    Attributes:
        rows: How many were compared, without padding: tokens, or else samples.
        kl: For logits, the mean KL divergence from the reference, in nats a row.
        kl_standard_error: Of `kl`. Results within about twice this of each other may be chance.
        kl_p99: The KL that one row in a hundred exceeds, to within 5%.
        kl_max: The largest KL of any row.
        top1_agreement: The share of rows in which both models rank the same class first.
        perplexity: For a language model, on the batches' own tokens, or on their `labels`.
        reference_perplexity: The same for the reference.
        snr: The reference's output over the error, in dB.
        cosine: The mean cosine between the two outputs' rows.

    Example:
        >>> layer = nn.Linear(64, 8)
        >>> fp8_fx.compare(layer, layer, [torch.randn(4, 64)]).snr
        inf
    """

    rows: int
    kl: float | None = None
    kl_standard_error: float | None = None
    kl_p99: float | None = None
    kl_max: float | None = None
    top1_agreement: float | None = None
    perplexity: float | None = None
    reference_perplexity: float | None = None
    snr: float | None = None
    cosine: float | None = None
    # Of each row's KL, or else of its relative error: the start of each bin, and its count.
    _bins: tuple[tuple[float, int], ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain data.

        Returns:
            A dict with a key for each attribute.

        Example:
            >>> layer = nn.Linear(64, 8)
            >>> fp8_fx.compare(layer, layer, [torch.randn(4, 64)]).to_dict()["rows"]
            4
        """
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _table(self) -> dict[str, str]:
        table = {}
        if self.kl is not None:
            table["KL, nats"] = f"{self.kl:.4g} ± {self.kl_standard_error:.2g}"
            table["KL, 99th percentile"] = f"{self.kl_p99:.3g}"
            table["KL, largest"] = f"{self.kl_max:.3g}"
            table["Top-1 agreement"] = f"{self.top1_agreement:.2%}"
        if self.perplexity is not None:
            table["Perplexity"] = f"{self.perplexity:.3f}"
        if self.reference_perplexity is not None:
            table["Reference's perplexity"] = f"{self.reference_perplexity:.3f}"
        if self.snr is not None:
            table["SNR, dB"] = f"{self.snr:.1f}"
            table["Cosine"] = f"{self.cosine:.5f}"
        return table | {"Rows" if self.perplexity is None else "Tokens": f"{self.rows:,}"}

    def __repr__(self) -> str:
        table = self._table()
        width = max(map(len, table))
        return "\n".join(f"{name:{width}}  {value}" for name, value in table.items())

    def _repr_html_(self) -> str:
        axis = "Relative error of a row" if self.kl is None else "KL of a row, in nats"
        return histogram.as_html(self._table(), self._bins, axis)
