"""Building preference pairs: what `trl-c2dpo pairs` does."""
