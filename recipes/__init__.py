"""The recipes, installed with the package as `trl_c2dpo.recipes`."""
