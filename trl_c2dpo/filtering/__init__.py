"""Filtered DPO (Morimura et al.): before each epoch, drop the pairs whose chosen reply the policy can beat."""
