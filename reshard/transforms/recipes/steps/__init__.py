"""The steps of a recipe. Each stands beside its inverse."""
